"""A job's opt-in controls: checked, and in the form that is stored."""

from __future__ import annotations

import json
import math
import random
import re
import reprlib
from datetime import timedelta
from typing import NamedTuple, get_args

from mistral_sched.errors import InvalidJob
from mistral_sched.job import DEFAULT_QUEUE, IfWaiting, Retry, SchedulerJob
from mistral_sched.recurrence import Recurrence

MAX_PRIORITY = 100
MIN_EVERY = 0.1
MAX_SECONDS = 100 * 365.25 * 86400
QUEUE_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")
QUEUE_RULE = "1 to 64 lower-case letters, digits, dots, dashes and underscores"
_MAX_ATTEMPTS = 10**9
_DEFAULT_MAX_DELAY = 3600.0
_JITTER = 0.25


class Backoff(NamedTuple):
    """A checked `Retry`."""

    attempts: int
    delay: float
    factor: float
    max_delay: float

    def wait_after(self, failures: int) -> float | None:
        """None when the attempts are used up."""
        if failures >= self.attempts:
            return None
        growth = math.exp(min((failures - 1) * math.log(self.factor), 100))  # ** would overflow
        return min(self.delay * growth * random.uniform(1, 1 + _JITTER), self.max_delay)


class Controls(NamedTuple):
    """A plain job has None instead. With `recurrence`, these are the controls of each run."""

    retry: Backoff | None = None
    if_waiting: IfWaiting = "add"
    serial: bool = False
    priority: int = 0
    timeout: float | None = None
    queue: str = DEFAULT_QUEUE
    key: str | None = None
    recurrence: Recurrence | None = None

    def in_use(self) -> list[str]:
        pairs = zip(self._fields, self, PLAIN, strict=True)
        return [name for name, value, default in pairs if value != default and name != "key"]

    @property
    def keyed(self) -> bool:
        """Whether the job's fate depends on the other jobs with its key."""
        return (self.serial or self.if_waiting != "add") and self.recurrence is None

    def to_json(self) -> str:
        used = {name: getattr(self, name) for name in (*self.in_use(), "key")}
        return json.dumps(used, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Controls:
        """Raises InvalidJob if the text is corrupt, or from a version that knows more controls."""
        try:
            stored = cls(**json.loads(text))
            controls = stored._replace(
                retry=stored.retry and _backoff(Retry(*stored.retry)),
                key=None if stored.key is None else str.__str__(stored.key),
                recurrence=stored.recurrence and _recurrence(Recurrence(*stored.recurrence)),
            )
            return controls._checked()
        except (TypeError, ValueError, RecursionError):
            raise InvalidJob("the job's controls are corrupt, or need a newer version") from None

    def _checked(self) -> Controls:
        if self.if_waiting not in get_args(IfWaiting):
            raise _refuse("if_waiting", self.if_waiting, "'add', 'skip' or 'replace'")
        if type(self.serial) is not bool:
            raise _refuse("serial", self.serial, "True or False")
        if type(self.priority) is not int or not 0 <= self.priority <= MAX_PRIORITY:
            raise _refuse("priority", self.priority, f"a whole number from 0 to {MAX_PRIORITY}")
        if not isinstance(self.queue, str) or not QUEUE_NAME.fullmatch(self.queue):
            raise _refuse("queue", self.queue, QUEUE_RULE)
        if self.key is None and (self.serial or self.if_waiting != "add"):
            field = "serial" if self.serial else "if_waiting"
            raise InvalidJob(f"{field} works among the jobs that share a key; give the job a key")
        timeout = None if self.timeout is None else seconds("timeout", self.timeout, least=0.001)
        return self._replace(timeout=timeout, queue=str.__str__(self.queue))


PLAIN = Controls()
_UNSET = PLAIN[:6]


def controls_of(job: SchedulerJob, key: str | None) -> Controls | None:
    if (job.retry, job.if_waiting, job.serial, job.priority, job.timeout, job.queue) == _UNSET:
        return None
    return Controls(
        None if job.retry is None else _backoff(job.retry),
        job.if_waiting,
        job.serial,
        job.priority,
        None if job.timeout is None else seconds("timeout", job.timeout),
        job.queue,
        key,
    )._checked()


def seconds(field: str, value: object, least: float = 0) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if type(number) is bool or not isinstance(number, int | float):
        raise _refuse(field, value, "seconds or a timedelta")
    if not least <= number <= MAX_SECONDS:
        raise _refuse(field, value, f"from {least:g} seconds to 100 years")
    return float(number)


def _backoff(retry: object) -> Backoff:
    if not isinstance(retry, Retry):
        raise _refuse("retry", retry, "a Retry, such as Retry(attempts=3)")
    if type(retry.attempts) is not int or not 1 <= retry.attempts <= _MAX_ATTEMPTS:
        raise _refuse("retry.attempts", retry.attempts, "a whole number from 1 to a billion")
    if type(retry.backoff) not in (int, float) or not 1 <= retry.backoff <= 1000:
        raise _refuse("retry.backoff", retry.backoff, "a number from 1 to 1000")
    delay = seconds("retry.delay", retry.delay)
    most = max(delay, _DEFAULT_MAX_DELAY) if retry.max_delay is None else retry.max_delay
    return Backoff(retry.attempts, delay, retry.backoff, seconds("retry.max_delay", most))


def _recurrence(stored: Recurrence) -> Recurrence:
    every = None if stored.every is None else seconds("every", stored.every, least=MIN_EVERY)
    return stored._replace(name=str.__str__(stored.name), every=every)


def _refuse(field: str, value: object, wanted: str) -> InvalidJob:
    return InvalidJob(f"{field} must be {wanted}, not {reprlib.repr(value)}")
