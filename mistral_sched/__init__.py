"""A durable job scheduler to embed in Python services."""

from mistral_sched.api import create_scheduler
from mistral_sched.engine.current import CurrentJob, current_job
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
from mistral_sched.scheduler import Scheduler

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
