"""Enqueues tasks. It prints when it began, and when each transaction began to commit."""

import importlib
import random
import sys
import time

import django
from django.db import transaction

django.setup()
tasks = importlib.import_module("benchmarks.django_site.tasks")

for line in sys.stdin:
    name, count, together, gap = line.split()
    enqueue, times = getattr(getattr(tasks, name), tasks.ENQUEUE), [time.time()]
    for first in range(0, int(count), int(together)):
        with transaction.atomic():
            for number in range(first, min(first + int(together), int(count))):
                enqueue(number=number)
            times.append(time.time())
        if float(gap):
            time.sleep(random.uniform(0.5, 1.5) * float(gap))
    print(*times, flush=True)
