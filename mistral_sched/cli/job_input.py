"""A job as the shell describes it: by flags, or by the lines of a file. Both give its fields."""

from __future__ import annotations

import dataclasses
import json
import reprlib
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Mapping
from datetime import datetime
from typing import Any, get_args

from mistral_sched.cli.output import CommandError
from mistral_sched.cli.parsing import Parser, moment, seconds
from mistral_sched.cli.text_files import place, read_lines
from mistral_sched.config.spelling import nearest
from mistral_sched.job import IfWaiting, Retry, SchedulerJob

FUNC_HELP = "a function's dotted path, such as app.greet"

_ESCAPE_LENGTH = len(r"\u0000")  # the most characters that JSON spends on a byte
_OTHER_FIELDS = 2**16


def add_time_flags(parser: Parser, *, required: bool = False) -> None:
    when = parser.add_mutually_exclusive_group(required=required)
    when.add_argument("--run-after", type=seconds, metavar="SECONDS", help="a delay")
    when.add_argument(
        "--run-at", type=moment, metavar="TIME", help="such as 2030-01-31T09:00:00+01:00"
    )


def add_job_flags(parser: Parser) -> None:
    """Each flag's destination is the field of SchedulerJob or Retry that it sets."""
    add = parser.add_argument
    add("--args", dest="func_args", type=_arguments, metavar="JSON", help="keyword arguments")
    add("--key", help="a label to find the job by")

    add = parser.add_argument_group("controls").add_argument
    add("--if-waiting", choices=get_args(IfWaiting), help="if a job with this key is waiting")
    add("--serial", action="store_true", default=None, help="run this key's jobs one at a time")
    add("--priority", type=int, metavar="N", help="from 0 to 100; the highest starts first")
    add("--timeout", type=seconds, metavar="SECONDS", help="an attempt that takes longer fails")
    add("--queue", metavar="NAME", help="leave the job to the engines that serve this queue")

    add = parser.add_argument_group("retries (any of these turns them on)").add_argument
    add("--retry-attempts", dest="attempts", type=int, metavar="N", help="in all (default: 3)")
    add("--retry-delay", dest="delay", type=seconds, metavar="SECONDS", help="default: 1")
    add("--retry-backoff", dest="backoff", type=float, metavar="FACTOR", help="default: 2")
    add("--retry-max-delay", dest="max_delay", type=seconds, metavar="SECONDS", help="the cap")


def job_from_flags(args: Namespace) -> SchedulerJob:
    def given(kind: type) -> dict[str, Any]:
        return {n: value for n in _fields(kind) if (value := getattr(args, n, None)) is not None}

    retry = given(Retry)
    return SchedulerJob(**given(SchedulerJob), retry=Retry(**retry) if retry else None)


def read_jobs(path: str, defaults: SchedulerJob, max_job_size: int) -> dict[str, SchedulerJob]:
    """Parse JSON Lines. Each job is under the place that it came from, for error messages."""
    jobs = {}
    longest = min(_ESCAPE_LENGTH * max_job_size + _OTHER_FIELDS, sys.maxsize - 1)
    remedy = "put one job on each line, or raise max_job_size"
    for number, line in enumerate(read_lines(path, longest=longest, remedy=remedy), 1):
        try:
            if line:
                jobs[place(path, number)] = _job_from_line(line.lstrip(), defaults)
        except ArgumentTypeError as error:
            raise CommandError(f"{place(path, number)}: {error}") from None
    return jobs


def _job_from_line(text: str, defaults: SchedulerJob) -> SchedulerJob:
    if text.startswith("["):
        raise ArgumentTypeError("should be a JSON object, not an array; put one job on each line")
    given = _known(_json_object(text, '{"func_name": "app.greet"}'), SchedulerJob)
    if "run_after" in given or "run_at" in given:
        given = {"run_after": 0, "run_at": None} | given
    if given.get("run_at") is not None:
        given["run_at"] = _run_at(given["run_at"])
    if (retry := given.get("retry")) is not None:
        if not isinstance(retry, dict):
            raise ArgumentTypeError('retry should be an object, such as {"attempts": 3}')
        given["retry"] = Retry(**_known(retry, Retry))
    return dataclasses.replace(defaults, **given)


def _run_at(value: object) -> datetime:
    try:
        return moment(str(value))
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"run_at {error}") from None


def _known(given: Mapping[str, Any], kind: type) -> dict[str, Any]:
    known = _fields(kind)
    if unknown := sorted(given.keys() - known):
        meant = nearest(unknown[0], known)
        hint = f"did you mean {meant}?" if meant else f"use {', '.join(known)}"
        raise ArgumentTypeError(f"has no use for {reprlib.repr(unknown[0])}; {hint}")
    return dict(given)


def _fields(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _arguments(text: str) -> dict[str, Any]:
    return _json_object(text, '{"name": "Ada"}')


def _json_object(text: str, example: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise ArgumentTypeError(f"is not JSON: {error.msg}, at column {error.colno}") from None
    except (ValueError, RecursionError):
        raise ArgumentTypeError("is nested too deeply, or holds too long a number") from None
    if not isinstance(value, dict):
        raise ArgumentTypeError(f"should be a JSON object, such as {example}")
    return value
