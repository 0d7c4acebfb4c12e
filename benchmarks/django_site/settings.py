import os
from urllib.parse import urlsplit

BACKENDS = {
    "mistral_sched": ("mistral_sched.integrations.django", "Backend"),
    "django-ox": ("django_ox", "backend.OxBackend"),
    "django-tasks-db": ("django_tasks_db", "DatabaseBackend"),
    "procrastinate": ("procrastinate.contrib.django", None),
}
app, backend = BACKENDS[os.environ["BENCHMARK_BACKEND"]]
url = urlsplit(os.environ["BENCHMARK_DATABASE"])
vendor = url.scheme.partition("+")[0]

SECRET_KEY = "unused"
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", app, __package__]
DATABASES = {
    "default": {
        "ENGINE": f"django.db.backends.{'sqlite3' if vendor == 'sqlite' else vendor}",
        "NAME": url.path[1:],
        "USER": url.username or "",
        "HOST": url.hostname or "",
        "PORT": url.port or "",
        "CONN_MAX_AGE": None,  # or the peers would connect again for each task
    }
}
if vendor == "sqlite":
    DATABASES["default"]["OPTIONS"] = {
        "transaction_mode": "IMMEDIATE",
        "timeout": 60,
        "init_command": "PRAGMA journal_mode = WAL",
    }
if backend:
    TASKS = {"default": {"BACKEND": f"{app}.{backend}"}}
# No contender writes a line for each task.
quiet = ("django", "django.tasks", "django_ox", "django_tasks_db", "procrastinate")
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "loggers": {name: {"level": "WARNING"} for name in quiet},
}
