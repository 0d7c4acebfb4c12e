"""For a site whose jobs have a database to themselves."""

from django.test import TransactionTestCase

from lab import tasks
from mistral_sched.integrations.django import scheduler


class OnlyJobs:
    def allow_migrate(self, db, app_label, **_):
        return (db == "jobs") == (app_label == "mistral_sched")


class JobsAreRemoved(TransactionTestCase):
    databases = "__all__"

    def test_once(self):
        tasks.echo.enqueue()
        assert len(scheduler.list_jobs()) == 1

    test_again = test_once
