"""Scheduling a job from the shell."""

from __future__ import annotations

import json
import math
from argparse import ArgumentTypeError, Namespace
from datetime import datetime
from typing import Any

from mistral_sched.cli.parsing import CommandError, Commands, seconds
from mistral_sched.cli.target import Target
from mistral_sched.errors import JobFailed
from mistral_sched.job import SchedulerJob


def register(commands: Commands) -> None:
    parser = commands.add("submit", submit)
    parser.add_argument("func", metavar="FUNC", help="a function's dotted path, such as app.greet")
    parser.add_argument(
        "--args", type=_json_object, metavar="JSON", help="keyword arguments, as a JSON object"
    )
    when = parser.add_mutually_exclusive_group()
    when.add_argument("--run-after", type=seconds, default=0, metavar="SECONDS", help="a delay")
    when.add_argument(
        "--run-at", type=_moment, metavar="TIME", help="such as 2030-01-31T09:00:00+01:00"
    )
    parser.add_argument("--key", help="a label to find the job by")
    parser.add_argument(
        "--wait",
        type=seconds,
        nargs="?",
        const=math.inf,
        metavar="SECONDS",
        help="wait until the job is done, at most so long",
    )


def submit(args: Namespace, target: Target) -> None:
    """Schedule a job, and print its id."""
    scheduler = target.scheduler(create=True)
    job = scheduler.schedule(
        SchedulerJob(
            run_after=args.run_after,
            run_at=args.run_at,
            func_name=args.func,
            func_args=args.args,
            key=args.key,
        )
    )
    print(job.id, flush=True)
    if args.wait is None:
        return
    try:
        scheduler.wait(job.id, args.wait)
    except JobFailed as failure:
        reason = failure.error.rpartition("\n")[2]
        raise CommandError(
            f"the job failed: {reason} (see `mistral-sched jobs show {job.id}`)"
        ) from None
    except TimeoutError as error:
        raise CommandError(f"{error}; it stays scheduled") from None


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ArgumentTypeError('should be a JSON object, such as {"name": "Ada"}')
    return value


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text.replace("Z", "+00:00"))  # Python 3.10 knows no Z
    except ValueError:
        moment = None
    if moment is None or moment.tzinfo is None:
        raise ArgumentTypeError("should be a time with a zone, such as 2030-01-31T09:00:00Z")
    return moment
