"""Django ties each permission to a model. The tables themselves are not the ORM's."""

from __future__ import annotations

from typing import Any

from django.db import models


class _NoRows(models.Manager):
    def get_queryset(self) -> Any:
        return super().get_queryset().none()  # for `dumpdata`


class Job(models.Model):
    id = models.CharField(primary_key=True, max_length=36)
    objects = _NoRows()

    class Meta:
        managed = False
        base_manager_name = "objects"
        default_permissions = ("change",)
