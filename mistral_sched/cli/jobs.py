"""List, inspect and change jobs."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Sequence
from typing import get_args

from mistral_sched.cli.job_input import add_time_flags
from mistral_sched.cli.output import complain, escape_lines, print_fields, print_table
from mistral_sched.cli.parsing import CommandError, Commands, Parser, count, seconds
from mistral_sched.cli.target import Target
from mistral_sched.job import State, StoredJob
from mistral_sched.schedulers.base import Scheduler


def register(commands: Commands) -> None:
    group = commands.group("jobs", __doc__)
    parser = group.add("list", list_jobs)
    parser.add_argument("--state", choices=get_args(State), help="only jobs in this state")
    parser.add_argument("--key", help="only jobs with this key")
    add_limit(parser)
    group.add("show", show).add_argument("id", metavar="ID")
    group.add("retry", retry).add_argument("id", metavar="ID")
    group.add("cancel", cancel).add_argument("id", metavar="ID")
    parser = group.add("reschedule", reschedule)
    parser.add_argument("id", metavar="ID")
    add_time_flags(parser, required=True)
    group.add("purge", purge).add_argument(
        "--older-than",
        type=seconds,
        default=0,
        metavar="SECONDS",
        help="only those that failed at least so long ago",
    )


def list_jobs(args: Namespace, target: Target) -> None:
    """List jobs in due order."""
    print_jobs(target.scheduler().list_jobs(args.state, args.key, args.limit + 1), args.limit)


def show(args: Namespace, target: Target) -> None:
    """Show a job, with its arguments and its error."""
    job = _get(target.scheduler(), args.id)
    print_fields(
        {
            "id": job.id,
            "state": job.state,
            "function": _function(job),
            "arguments": _arguments(job),
            "key": job.key,
            "run_at": job.run_at,
            "queue": job.queue,
            "priority": job.priority,
            "serial": "waiting for its turn" if job.serial and job.blocked else job.serial,
            "attempt": job.attempt,
            "failures": job.failures,
            "owner": job.owner,
            "captured_at": job.captured_at,
            "failed_at": job.failed_at,
        }
    )
    if job.error:
        print(escape_lines(f"error:\n{job.error}"))


def retry(args: Namespace, target: Target) -> None:
    """Run a failed job again, now."""
    scheduler = target.scheduler()
    if not scheduler.retry(args.id):
        job = _get(scheduler, args.id)
        raise CommandError(f"job {job.id} is {job.state}; only a failed job can be retried")
    print("The job will run again.")


def cancel(args: Namespace, target: Target) -> None:
    """Remove a waiting job, or tell a running one to stop."""
    scheduler = target.scheduler()
    if scheduler.cancel(args.id):
        print("The job is cancelled.")
        return
    job = _get(scheduler, args.id)
    if job.state == "failed":
        raise CommandError(f"job {job.id} has failed already; `jobs purge` removes failed jobs")
    if job.owner is None:
        raise CommandError(f"job {job.id} has started, and the legacy scheduler cannot stop it")
    raise CommandError(f"job {job.id} has started; it is told to stop, and will not run again")


def reschedule(args: Namespace, target: Target) -> None:
    """Move a waiting job to another time."""
    scheduler = target.scheduler()
    if not scheduler.reschedule(args.id, args.run_after, args.run_at):
        job = _get(scheduler, args.id)
        raise CommandError(f"job {job.id} is {job.state}; only a waiting job can be rescheduled")
    print("The job is rescheduled.")


def purge(args: Namespace, target: Target) -> None:
    """Remove the failed jobs."""
    removed = target.scheduler().purge(args.older_than)
    print(f"Removed {removed} failed {'job' if removed == 1 else 'jobs'}.")


def add_limit(parser: Parser) -> None:
    parser.add_argument(
        "--limit", type=count, default=100, metavar="N", help="at most so many (default: 100)"
    )


def print_jobs(jobs: Sequence[StoredJob], limit: int) -> None:
    """Print up to `limit` jobs, and say so if there are more."""
    print_table(
        ("ID", "STATE", "RUN_AT", "ATTEMPT", "FUNCTION", "KEY"),
        [(j.id, j.state, j.run_at, j.attempt, _function(j), j.key) for j in jobs[:limit]],
    )
    if len(jobs) > limit:
        complain(f"these are the first {limit}; raise --limit to see more")


def _get(scheduler: Scheduler, job_id: str) -> StoredJob:
    job = scheduler.get(job_id)
    if job is None:
        raise CommandError(f"there is no job {job_id}; a job that has finished is removed")
    return job


def _function(job: StoredJob) -> str:
    factory = job.target_factory_func_name
    return f"{factory}().{job.func_name}" if factory else job.func_name


def _arguments(job: StoredJob) -> str:
    try:
        return json.dumps(job.func_args, ensure_ascii=False)
    except (ValueError, TypeError, RecursionError):
        return "(corrupt)"  # the rest of such a job is still worth seeing
