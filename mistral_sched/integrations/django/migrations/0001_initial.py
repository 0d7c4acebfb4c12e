"""Runs the scheduler's own migrations. Reversing it leaves the tables and their jobs."""

from typing import Any

from django.db import migrations, models

from mistral_sched.integrations.django.apps import upgrade


def _upgrade(_: object, schema_editor: Any) -> None:
    upgrade(schema_editor.connection.alias)


class Migration(migrations.Migration):
    initial = True
    atomic = False  # they run on a connection of their own
    operations = (
        migrations.CreateModel(
            "Job",
            [("id", models.CharField(primary_key=True, max_length=36, serialize=False))],
            {"managed": False, "base_manager_name": "objects", "default_permissions": ("change",)},
        ),
        migrations.RunPython(_upgrade, migrations.RunPython.noop),
    )
