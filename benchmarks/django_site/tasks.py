from django.conf import settings
from django.contrib.auth.models import User

from benchmarks.worker_job import work

if "procrastinate.contrib.django" in settings.INSTALLED_APPS:
    from procrastinate.contrib.django import app

    task, ENQUEUE = app.task, "defer"
else:
    from django.tasks import task

    ENQUEUE = "enqueue"


@task
def nothing(number):
    work(number, 0)


@task
def query(number):
    User.objects.filter(pk=number).first()
    work(number, 0)


@task
async def async_query(number):
    await User.objects.filter(pk=number).afirst()
    work(number, 0)
