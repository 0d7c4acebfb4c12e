from lab import tasks
from mistral_sched import SchedulerJob
from mistral_sched.integrations.django import scheduler

scheduler.add_recurring("at import", SchedulerJob(func_name=tasks.echo), every=60)
