"""A durable job scheduler to embed in Python services."""

from typing import TYPE_CHECKING

from mistral_sched.api import create_scheduler
from mistral_sched.attempts.current import CurrentJob, current_job
from mistral_sched.errors import (
    CaptureLost,
    ConfigError,
    GiveUp,
    InvalidJob,
    JobCancelled,
    JobFailed,
    JobNotFound,
    RetryAfter,
    SchedulerError,
    SchemaError,
    StoreUnavailable,
)
from mistral_sched.job import (
    FinishedJob,
    Health,
    JobContext,
    Limit,
    RecurringJob,
    Retry,
    SchedulerJob,
    StoredJob,
)
from mistral_sched.listeners import Attempt, Listener

if TYPE_CHECKING:
    from mistral_sched.scheduler import Scheduler
else:  # the class with the code, so that `Scheduler.stop(s)`, or a patch of a method, has effect
    from mistral_sched.schedulers.base import BaseScheduler as Scheduler

__all__ = [
    "Attempt",
    "CaptureLost",
    "ConfigError",
    "CurrentJob",
    "FinishedJob",
    "GiveUp",
    "Health",
    "InvalidJob",
    "JobCancelled",
    "JobContext",
    "JobFailed",
    "JobNotFound",
    "Limit",
    "Listener",
    "RecurringJob",
    "Retry",
    "RetryAfter",
    "Scheduler",
    "SchedulerError",
    "SchedulerJob",
    "SchemaError",
    "StoreUnavailable",
    "StoredJob",
    "create_scheduler",
    "current_job",
]
