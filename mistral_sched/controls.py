"""A job's opt-in controls: checked, and in the form that is stored."""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import json
import math
import random
import re
import reprlib
from datetime import timedelta
from typing import NamedTuple, get_args

from mistral_sched.errors import MAX_SECONDS as MAX_SECONDS
from mistral_sched.errors import InvalidJob
from mistral_sched.job import DEFAULT_QUEUE, IfWaiting, Limit, Retry, SchedulerJob
from mistral_sched.recurrence import Recurrence

MAX_PRIORITY = 100
MIN_EVERY = 0.1
QUEUE_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")
QUEUE_RULE = "1 to 64 lower-case letters, digits, dots, dashes and underscores"
LIMITED = "~"
"""Begins the name of a limit's line: the queue, served by no engine, in which its jobs are kept."""
_MAX_LIMITED_QUEUE = 50  # with the limit's id, it must fit where a queue's name does
_MAX_LIMIT_NAME = 250
_MAX_CONCURRENT = 10_000
_MAX_ATTEMPTS = 10**9
_DEFAULT_MAX_DELAY = 3600.0
_JITTER = 0.25
_KEY = '"key":'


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


class Quota(NamedTuple):
    """A checked `Limit`."""

    name: str
    concurrent: int | None
    rate: int | None
    per: float


def line_of(limit: Quota | Limit, queue: str = "") -> str:
    """The line of a limit's jobs in one queue. With no queue, what all its lines begin with."""
    return f"{LIMITED}{_limit_id(limit.name)}{LIMITED}{queue}"


def queue_of(line: str) -> str:
    """The queue that a line belongs to. A queue's own name is returned as it is."""
    return line.rpartition(LIMITED)[2]


@functools.lru_cache(1024)
def _limit_id(name: str) -> str:
    return base64.b32encode(hashlib.sha256(name.encode()).digest())[:12].decode()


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
    limit: Quota | None = None
    keep: float | None = None
    typed: bool = False

    def in_use(self) -> list[str]:
        pairs = zip(self._fields, self, PLAIN, strict=True)
        return [name for name, value, default in pairs if value != default and name != "key"]

    @property
    def keyed(self) -> bool:
        """Whether the job's fate depends on the other jobs with its key."""
        return (self.serial or self.if_waiting != "add") and self.recurrence is None

    @property
    def exclusive(self) -> bool:
        """Whether other jobs may be waiting for this one to end."""
        return self.serial or (self.limit is not None and self.limit.concurrent is not None)

    @property
    def line(self) -> str:
        """The queue that the job is stored in."""
        return line_of(self.limit, self.queue) if self.limit and not self.recurrence else self.queue

    def to_json(self) -> str:
        shared = _shared_json(self._replace(key=None))
        return f"{shared}{',' if len(shared) > 1 else ''}{_KEY}{json.dumps(self.key)}}}"

    @classmethod
    def from_json(cls, text: str) -> Controls:
        """Raises InvalidJob if the text is corrupt, or from a version that knows more controls."""
        try:
            # Jobs that differ only in their keys share the work of checking the rest.
            shared, found, key = text.rpartition(f',{_KEY}"')
            if found and "\\" not in key and key.find('"') == len(key) - 2 and key.endswith("}"):
                return _parse(f'{shared},{_KEY}""}}')._replace(key=key[:-2])
            return _parse(text)
        except (TypeError, ValueError, AttributeError, RecursionError):
            raise InvalidJob("the job's controls are corrupt, or need a newer version") from None

    def _checked(self) -> Controls:
        if self.if_waiting not in get_args(IfWaiting):
            raise _refuse("if_waiting", self.if_waiting, "'add', 'skip' or 'replace'")
        for field in ("serial", "typed"):
            if type(getattr(self, field)) is not bool:
                raise _refuse(field, getattr(self, field), "True or False")
        if type(self.priority) is not int or not 0 <= self.priority <= MAX_PRIORITY:
            raise _refuse("priority", self.priority, f"a whole number from 0 to {MAX_PRIORITY}")
        if not isinstance(self.queue, str) or not QUEUE_NAME.fullmatch(self.queue):
            raise _refuse("queue", self.queue, QUEUE_RULE)
        if self.limit and len(self.queue) > _MAX_LIMITED_QUEUE:
            raise _refuse(
                "with a limit, queue", self.queue, f"{_MAX_LIMITED_QUEUE} characters at most"
            )
        if self.key is None and (self.serial or self.if_waiting != "add"):
            field = "serial" if self.serial else "if_waiting"
            raise InvalidJob(f"{field} works among the jobs that share a key; give the job a key")
        timeout = None if self.timeout is None else seconds("timeout", self.timeout, least=0.001)
        keep = None if self.keep is None else seconds("keep", self.keep)
        return self._replace(timeout=timeout, keep=keep, queue=str.__str__(self.queue))


PLAIN = Controls()
_UNSET = PLAIN[:6]  # `retry` to `queue`, which a job is compared with in one step


@functools.lru_cache(1024)
def _shared_json(controls: Controls) -> str:
    """The JSON of all but the key, which comes last. It lacks the closing brace."""
    used = {name: getattr(controls, name) for name in controls.in_use()}
    return json.dumps(used, separators=(",", ":"))[:-1]


@functools.lru_cache(1024)
def _parse(text: str) -> Controls:
    stored = Controls(**json.loads(text))
    controls = stored._replace(
        retry=stored.retry and _backoff(Retry(*stored.retry)),
        key=None if stored.key is None else str.__str__(stored.key),
        recurrence=stored.recurrence and _recurrence(Recurrence(*stored.recurrence)),
        limit=stored.limit and _quota(Limit(*stored.limit)),
    )
    return controls._checked()


def controls_of(job: SchedulerJob, key: str | None) -> Controls | None:
    first = (job.retry, job.if_waiting, job.serial, job.priority, job.timeout, job.queue)
    if first == _UNSET and job.limit is None and job.keep is None and job.typed is False:
        return None
    return Controls(
        None if job.retry is None else _backoff(job.retry),
        job.if_waiting,
        job.serial,
        job.priority,
        None if job.timeout is None else seconds("timeout", job.timeout),
        job.queue,
        key,
        limit=None if job.limit is None else _quota(job.limit),
        keep=None if job.keep is None else seconds("keep", job.keep),
        typed=job.typed,
    )._checked()


def readable(controls: str | None) -> Controls:
    """A stored job's controls, or those of a plain job if it has none or they are corrupt."""
    with contextlib.suppress(InvalidJob):
        return Controls.from_json(controls) if controls else PLAIN
    return PLAIN


def limit_in(controls: str | None) -> Limit | None:
    quota = readable(controls).limit
    return quota and Limit(*quota)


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


def _quota(limit: object) -> Quota:
    if not isinstance(limit, Limit):
        raise _refuse("limit", limit, "a Limit, such as Limit('acme', concurrent=3)")
    name = limit.name
    if not (isinstance(name, str) and 0 < len(name) <= _MAX_LIMIT_NAME and name.isprintable()):
        raise _refuse("limit.name", name, f"1 to {_MAX_LIMIT_NAME} printable characters")
    if limit.concurrent is None and limit.rate is None:
        raise InvalidJob("a Limit needs concurrent, rate or both")
    for field, most in (("concurrent", _MAX_CONCURRENT), ("rate", _MAX_ATTEMPTS)):
        number = getattr(limit, field)
        if number is not None and not (type(number) is int and 1 <= number <= most):
            raise _refuse(f"limit.{field}", number, f"a whole number from 1 to {most:,}")
    per = seconds("limit.per", limit.per, least=0.001)
    return Quota(str.__str__(name), limit.concurrent, limit.rate, per)


def _recurrence(stored: Recurrence) -> Recurrence:
    every = None if stored.every is None else seconds("every", stored.every, least=MIN_EVERY)
    return stored._replace(name=str.__str__(stored.name), every=every)


def _refuse(field: str, value: object, wanted: str) -> InvalidJob:
    return InvalidJob(f"{field} must be {wanted}, not {reprlib.repr(value)}")
