"""The shop's settings, with another app. LAB_SETTINGS is Python, which is run last."""

import os
import sys

from config.settings import *  # noqa: F403
from config.settings import INSTALLED_APPS, TASKS

if os.environ.get("LAB_PSYCOPG2"):
    sys.modules["psycopg"] = None

DEBUG = False
ALLOWED_HOSTS = ["testserver", "jobs.example.org"]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
INSTALLED_APPS += ["django_tasks_db", "lab"]
TASKS["peer"] = {"BACKEND": "django_tasks_db.DatabaseBackend", "QUEUES": ["default", "mail"]}
exec(os.environ.get("LAB_SETTINGS", ""))
