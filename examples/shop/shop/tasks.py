import time
from datetime import timedelta

import django
from django.core.mail import send_mail
from django.db import connection, transaction
from django.utils import timezone

from mistral_sched import Retry, current_job, job_defaults
from shop.models import Order, Payment

if django.VERSION >= (6, 0):
    from django.tasks import task
else:
    from django_tasks import task


def call_the_bank(order):
    time.sleep(0.05)


@task(priority=10)
@job_defaults(retry=Retry(attempts=5, delay=30), timeout=60)
def charge(order_id):
    order = Order.objects.get(id=order_id)
    call_the_bank(order)
    with transaction.atomic():  # all of this happens exactly once, even if the engine is killed
        Payment.objects.create(order=order)
        write_to.enqueue(order.email, "Your receipt")
        later = write_to.using(run_after=timezone.now() + timedelta(days=3), priority=-10)
        later.enqueue(order.email, "How did we do?")
        current_job().complete(connection)


@task(queue_name="mail")
def write_to(email, subject):
    send_mail(subject, "Thank you for your order.", "shop@example.org", [email])
