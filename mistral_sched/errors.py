"""The errors that the scheduler raises, and those by which a job decides its retries."""

import math
import reprlib
from datetime import timedelta

MAX_SECONDS = 100 * 365.25 * 86400


class SchedulerError(Exception):
    """Base of every error that this package raises."""


class InvalidJob(SchedulerError, ValueError):
    """A job, or a question about jobs, cannot be accepted. Nothing was stored."""

    index: int | None = None
    """From `schedule_many`, the position of the job at fault."""


class ConfigError(SchedulerError):
    """An option is unknown, out of range, or contradicts another."""


class SchemaError(SchedulerError):
    """The store's schema is missing, or is not the one this version needs."""


class StoreUnavailable(SchedulerError):
    """The store did not answer in time. A write that raised this may still have landed."""


class CaptureLost(SchedulerError):
    """The job now belongs to another engine. Roll the transaction back."""


class JobFailed(SchedulerError):
    """The job that was waited for is kept as failed."""

    def __init__(self, job_id: str, error: str) -> None:
        super().__init__(job_id, error)
        self.job_id = job_id
        self.error = error

    def __str__(self) -> str:
        return f"job {self.job_id} failed: {self.error}"


class JobCancelled(SchedulerError):
    """The job that was waited for was cancelled."""


class JobExpired(SchedulerError):
    """The job that was waited for did not start within its `expire_after`."""


class JobCrashed(SchedulerError):
    """For `Listener.failed`: what the job ran in has died under it."""


class JobUnloadable(SchedulerError):
    """For `Listener.failed`: the job's code is missing, is not allowed, or no longer fits it."""


class JobNotFound(SchedulerError, LookupError):
    """There is neither such a job nor a record of one."""


class RetryAfter(SchedulerError):
    """Raise it in a job, to run again after so long. That uses none of the job's retries."""

    def __init__(self, seconds: float | timedelta) -> None:
        super().__init__(seconds)
        number = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        is_number = isinstance(number, int | float) and type(number) is not bool
        if not (is_number and -math.inf < number <= MAX_SECONDS):
            raise InvalidJob(
                "RetryAfter takes a number of seconds or a timedelta, up to 100 years, not "
                f"{reprlib.repr(seconds)}"
            )
        self.seconds = max(float(number), 0.0)


class GiveUp(SchedulerError):
    """Raise it in a job, to be kept as failed at once, whatever retries are left."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
