"""Options that are declared once, on a job's function."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from mistral_sched.controls import columns_of
from mistral_sched.errors import InvalidJob
from mistral_sched.job import DECLARED, Defaults, SchedulerJob, declared_on

if TYPE_CHECKING:
    from typing_extensions import Unpack

F = TypeVar("F")


def job_defaults(**defaults: Unpack[Defaults]) -> Callable[[F], F]:
    """Give these options to every job of a function that does not set them itself.

    The decorator returns the function itself.

    Raises:
        InvalidJob: An option is unknown, or its value is bad.
    """
    if unknown := sorted(defaults.keys() - Defaults.__annotations__):
        known = ", ".join(Defaults.__annotations__)
        raise InvalidJob(f"job_defaults has no option {unknown[0]}; use {known}")
    columns_of(SchedulerJob(**defaults))

    def declare(function: F) -> F:
        target: Any = function
        if isinstance(target, classmethod | staticmethod):
            target = target.__func__
        elif hasattr(target, "enqueue"):  # a task of Django's, which is frozen
            target = getattr(target, "func", target)
        try:
            setattr(target, DECLARED, {**declared_on(target), **defaults})
        except (AttributeError, TypeError):
            raise InvalidJob(
                f"job_defaults cannot mark a {type(target).__name__}; put it on a def"
            ) from None
        return function

    return declare
