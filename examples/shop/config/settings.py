import importlib.util
import os
from pathlib import Path
from urllib.parse import unquote, urlsplit

# What the scheduler needs.

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "mistral_sched.integrations.django",
    "shop",
]
TASKS = {
    "default": {
        "BACKEND": "mistral_sched.integrations.django.Backend",
        "QUEUES": ["default", "mail"],
    }
}

# The database: SQLite, or else the one that SHOP_DATABASE names.

url = urlsplit(os.environ.get("SHOP_DATABASE", f"sqlite:///{Path(__file__).parents[1]}/shop.db"))
vendor = url.scheme.partition("+")[0]
DATABASES = {
    "default": {
        "ENGINE": f"django.db.backends.{'sqlite3' if vendor == 'sqlite' else vendor}",
        "NAME": unquote(url.path[1:]),
        "USER": unquote(url.username or ""),
        "PASSWORD": unquote(url.password or ""),
        "HOST": url.hostname or "",
        "PORT": url.port or "",
        "ATOMIC_REQUESTS": True,
    }
}
if vendor == "mysql" and not importlib.util.find_spec("MySQLdb"):
    importlib.import_module("pymysql").install_as_MySQLdb()

# The rest is as in any site.

DEBUG = "SHOP_SECRET_KEY" not in os.environ
SECRET_KEY = os.environ.get("SHOP_SECRET_KEY", "only for trying it out")
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "config.urls"
STATIC_URL = "static/"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
