"""Scheduling jobs from the shell, which describes them by flags or by the lines of a file."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import reprlib
import sys
import time
from argparse import ArgumentTypeError, Namespace
from collections.abc import Mapping
from typing import Any, get_args

from mistral_sched.calls.tracebacks import headline
from mistral_sched.cli.files import place, read_lines
from mistral_sched.cli.output import CommandError
from mistral_sched.cli.parsing import Commands, Parser, moment, seconds
from mistral_sched.cli.target import Target
from mistral_sched.config.spelling import nearest
from mistral_sched.errors import InvalidJob, JobFailed
from mistral_sched.job import IfWaiting, Limit, Retry, SchedulerJob
from mistral_sched.scheduler import Scheduler

FUNC_HELP = "a function's dotted path, such as app.greet"

_ESCAPE_LENGTH = len(r"\u0000")  # the most characters that JSON spends on a byte
_OTHER_FIELDS = 2**16


def register(commands: Commands) -> None:
    parser = commands.add("submit", submit)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("func_name", nargs="?", metavar="FUNC", help=FUNC_HELP)
    what.add_argument(
        "--file", metavar="PATH", help="JSON Lines, a job on each; - is standard input"
    )
    add_time_flags(parser)
    add_job_flags(parser)
    parser.add_argument(
        "--wait",
        type=seconds,
        nargs="?",
        const=math.inf,
        metavar="SECONDS",
        help="wait until the job is done, at most so long",
    )


def submit(args: Namespace, target: Target) -> None:
    """Schedule a job, or all of those in a file, and print each id."""
    flags = fields_from_flags(args)
    max_size = target.settings.max_job_size
    lines = None if args.file is None else read_jobs(args.file, flags, max_size)
    scheduler = target.scheduler(create=True)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a function's module may print as it loads
            stored = scheduler.schedule_many(
                [SchedulerJob(**flags)] if lines is None else lines.values()
            )
    except InvalidJob as error:
        if lines is None or error.index is None:
            raise
        raise CommandError(f"{list(lines)[error.index]}: {error}") from None
    print("".join(f"{job.id}\n" for job in stored), end="", flush=True)
    if args.wait is not None:
        _wait(scheduler, [job.id for job in stored], args.wait)


def _wait(scheduler: Scheduler, ids: list[str], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for job_id in ids:
        try:
            scheduler.wait(job_id, deadline - time.monotonic())
        except JobFailed as failure:
            reason = headline(failure.error)
            raise CommandError(
                f"the job failed: {reason} (see `mistral-sched jobs show {job_id}`)"
            ) from None
        except TimeoutError:
            if job := scheduler.get(job_id):
                raise CommandError(
                    f"job {job_id} is still {job.state} after {timeout:g} s; it stays scheduled"
                ) from None
            scheduler.wait(job_id, 0)  # it has just ended, perhaps by being cancelled


def add_time_flags(parser: Parser, *, required: bool = False) -> None:
    when = parser.add_mutually_exclusive_group(required=required)
    when.add_argument("--run-after", type=seconds, metavar="SECONDS", help="a delay")
    when.add_argument(
        "--run-at", type=moment, metavar="TIME", help="such as 2030-01-31T09:00:00+01:00"
    )


def add_job_flags(parser: Parser) -> None:
    """Each flag's destination is the field of SchedulerJob or Retry that it sets, if any."""
    add = parser.add_argument
    add("--args", dest="func_args", type=_json_object, metavar="JSON", help="keyword arguments")
    add("--key", help="a label to find the job by")

    add = parser.add_argument_group("controls").add_argument
    add("--if-waiting", choices=get_args(IfWaiting), help="if a job with this key is waiting")
    add("--serial", action="store_true", default=None, help="run this key's jobs one at a time")
    add("--priority", type=int, metavar="N", help="-100 to 100; the highest starts first")
    add("--timeout", type=seconds, metavar="SECONDS", help="an attempt that takes longer fails")
    add("--queue", metavar="NAME", help="leave the job to the engines that serve this queue")
    add("--keep", type=seconds, metavar="SECONDS", help="keep a record of it, with its result")
    add("--expire-after", type=seconds, metavar="SECONDS", help="do not start it later than this")

    add = parser.add_argument_group("a limit, across the cluster").add_argument
    add("--limit", dest="limit_name", metavar="NAME", help="what is limited, such as a customer")
    add("--limit-concurrent", type=int, metavar="N", help="at most so many run at once")
    add("--limit-rate", type=int, metavar="N", help="at most so many start in any --limit-per")
    add("--limit-per", type=seconds, metavar="SECONDS", help="default: 1")

    add = parser.add_argument_group("retries (any of these turns them on)").add_argument
    add("--retry-attempts", dest="attempts", type=int, metavar="N", help="in all (default: 3)")
    add("--retry-delay", dest="delay", type=seconds, metavar="SECONDS", help="default: 1")
    add("--retry-backoff", dest="backoff", type=float, metavar="FACTOR", help="default: 2")
    add("--retry-max-delay", dest="max_delay", type=seconds, metavar="SECONDS", help="the cap")


def fields_from_flags(args: Namespace) -> dict[str, Any]:
    """Only those that are given, since the function may declare the others."""

    def given(kind: type) -> dict[str, Any]:
        return {n: value for n in _fields(kind) if (value := getattr(args, n, None)) is not None}

    retry = Retry(**fields) if (fields := given(Retry)) else None
    controls = {"retry": retry, "limit": _limit_from_flags(args)}
    return given(SchedulerJob) | {name: value for name, value in controls.items() if value}


def _limit_from_flags(args: Namespace) -> Limit | None:
    concurrent, rate, per = args.limit_concurrent, args.limit_rate, args.limit_per
    if args.limit_name is None:
        if (concurrent, rate, per) != (None, None, None):
            raise CommandError("a limit needs a name, such as a customer's; add --limit NAME")
        return None
    if per is not None and rate is None:
        raise CommandError("--limit-per is the span of a rate; add --limit-rate N")
    if concurrent is None and rate is None:
        raise CommandError("--limit only names a limit; add --limit-concurrent N or --limit-rate N")
    return Limit(args.limit_name, concurrent, rate, 1 if per is None else per)


def read_jobs(path: str, flags: dict[str, Any], max_job_size: int) -> dict[str, SchedulerJob]:
    """Parse JSON Lines. Each job is under the place that it came from, for error messages."""
    jobs = {}
    longest = min(_ESCAPE_LENGTH * max_job_size + _OTHER_FIELDS, sys.maxsize - 1)
    remedy = "put one job on each line, or raise max_job_size"
    for number, line in enumerate(read_lines(path, longest=longest, remedy=remedy), 1):
        try:
            if line:
                jobs[place(path, number)] = _job_from_line(line.lstrip(), flags)
        except ArgumentTypeError as error:
            raise CommandError(f"{place(path, number)}: {error}") from None
    return jobs


def _job_from_line(text: str, flags: dict[str, Any]) -> SchedulerJob:
    if text.startswith("["):
        raise ArgumentTypeError("should be a JSON object, not an array; put one job on each line")
    given = _known(_json_object(text, '{"func_name": "app.greet"}'), SchedulerJob)
    if "run_after" in given or "run_at" in given:
        given = {"run_after": 0, "run_at": None} | given
    if given.get("run_at") is not None:
        try:
            given["run_at"] = moment(str(given["run_at"]))
        except ArgumentTypeError as error:
            raise ArgumentTypeError(f"run_at {error}") from None
    if (retry := given.get("retry")) is not None:
        if not isinstance(retry, dict):
            raise ArgumentTypeError('retry should be an object, such as {"attempts": 3}')
        given["retry"] = Retry(**_known(retry, Retry))
    if (limit := given.get("limit")) is not None:
        if not (isinstance(limit, dict) and "name" in _known(limit, Limit)):
            raise ArgumentTypeError(
                'limit should be an object with a name, such as {"name": "acme", "concurrent": 3}'
            )
        given["limit"] = Limit(**limit)
    return SchedulerJob(**flags | given)


def _known(given: Mapping[str, Any], kind: type) -> dict[str, Any]:
    known = _fields(kind)
    if unknown := sorted(given.keys() - known):
        meant = nearest(unknown[0], known)
        hint = f"did you mean {meant}?" if meant else f"use {', '.join(known)}"
        raise ArgumentTypeError(f"has no use for {reprlib.repr(unknown[0])}; {hint}")
    return dict(given)


def _fields(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ArgumentTypeError(f"is not JSON: {error.msg}, at column {error.colno}") from None
    except (ValueError, RecursionError):
        raise ArgumentTypeError("is nested too deeply, or holds too long a number") from None


def _json_object(text: str, example: str = '{"name": "Ada"}') -> dict[str, Any]:
    if not isinstance(value := json_value(text), dict):
        raise ArgumentTypeError(f"should be a JSON object, such as {example}")
    return value
