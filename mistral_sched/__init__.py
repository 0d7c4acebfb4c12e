"""A durable job scheduler to embed in Python services."""

from mistral_sched.api import create_scheduler
from mistral_sched.attempts.current import CurrentJob, current_job
from mistral_sched.errors import (
    CaptureLost,
    ConfigError,
    InvalidJob,
    JobFailed,
    SchedulerError,
    SchemaError,
    StoreUnavailable,
)
from mistral_sched.job import Health, JobContext, RecurringJob, Retry, SchedulerJob, StoredJob
from mistral_sched.listeners import Attempt, Listener
from mistral_sched.scheduler import Scheduler

__all__ = [
    "Attempt",
    "CaptureLost",
    "ConfigError",
    "CurrentJob",
    "Health",
    "InvalidJob",
    "JobContext",
    "JobFailed",
    "Listener",
    "RecurringJob",
    "Retry",
    "Scheduler",
    "SchedulerError",
    "SchedulerJob",
    "SchemaError",
    "StoreUnavailable",
    "StoredJob",
    "create_scheduler",
    "current_job",
]
