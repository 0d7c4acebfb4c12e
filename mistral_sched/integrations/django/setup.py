"""Sets Django up in a child process, which imports this as one of the option `imports`."""

import django
from django.apps import apps

if not apps.ready:
    django.setup()
