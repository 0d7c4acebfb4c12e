"""A durable job scheduler to embed in Python services."""

from mistral_sched.api import create_scheduler
from mistral_sched.defaults import job_defaults
from mistral_sched.engine.current import CurrentJob, current_job
from mistral_sched.engine.log_filter import JobLogFilter
from mistral_sched.errors import (
    CaptureLost,
    ConfigError,
    GiveUp,
    InvalidJob,
    JobCancelled,
    JobCrashed,
    JobExpired,
    JobFailed,
    JobNotFound,
    JobUnloadable,
    RetryAfter,
    SchedulerError,
    SchemaError,
    StoreUnavailable,
)
from mistral_sched.job import (
    FailedAttempt,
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
    "FailedAttempt",
    "FinishedJob",
    "GiveUp",
    "Health",
    "InvalidJob",
    "JobCancelled",
    "JobContext",
    "JobCrashed",
    "JobExpired",
    "JobFailed",
    "JobLogFilter",
    "JobNotFound",
    "JobUnloadable",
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
    "job_defaults",
]
