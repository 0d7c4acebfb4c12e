"""Alembic scripts. They ship in the wheel as `mistral_sched.migrations`."""
