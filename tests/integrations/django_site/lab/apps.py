import importlib

from django.apps import AppConfig


class LabConfig(AppConfig):
    name = "lab"

    def ready(self):
        importlib.import_module("shop.tasks")  # as a site's signal receivers do
