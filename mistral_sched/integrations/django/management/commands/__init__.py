"""Django finds `manage.py sched` here."""
