"""The errors that the scheduler raises."""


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
