"""List, inspect and change jobs."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Sequence
from typing import get_args

from mistral_sched.cli.output import (
    CommandError,
    complain,
    escape_lines,
    print_fields,
    print_json,
    print_table,
)
from mistral_sched.cli.parsing import Commands, Parser, add_json, count, seconds
from mistral_sched.cli.submit import add_time_flags
from mistral_sched.cli.target import Target
from mistral_sched.inspection.jobs import cursor, finished, function, summary, to_cursor
from mistral_sched.inspection.limits import describe_limit
from mistral_sched.inspection.words import counted
from mistral_sched.job import State, StoredJob
from mistral_sched.scheduler import Scheduler
from mistral_sched.stores.history import Selection
from mistral_sched.stores.survey import Position, Search

_FINISHED = "finished"


def register(commands: Commands) -> None:
    group = commands.group("jobs", __doc__)
    parser = add_json(group.add("list", list_jobs))
    add = parser.add_argument
    add("--state", choices=(*get_args(State), _FINISHED), help="only jobs in this state")
    add("--function", metavar="FUNC", help="only jobs of this function")
    add("--recurring", metavar="NAME", help="only finished runs of this schedule")
    add("--key", help="only jobs with this key")
    add("--queue", metavar="NAME", help="only jobs in this queue")
    add(
        "--search",
        metavar="TEXT",
        help="only jobs with this in their function, key, arguments, error or result",
    )
    add("--reverse", action="store_true", help="the latest first")
    add("--after", type=cursor, metavar="CURSOR", help="go on from where a listing stopped")
    add_limit(parser)
    add_json(group.add("show", show)).add_argument("id", metavar="ID")
    group.add("retry", retry).add_argument("id", metavar="ID")
    group.add("cancel", cancel).add_argument("id", metavar="ID")
    for name, command in (("retry-all", retry_all), ("cancel-all", cancel_all)):
        add = group.add(name, command).add_argument
        add("--key", help="only jobs with this key")
        add("--queue", metavar="NAME", help="only jobs in this queue")
        add("--function", metavar="FUNC", help="only jobs of this function, by its dotted path")
        add("--dry-run", action="store_true", help="count the jobs, and change none")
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
    """List jobs in due order, or with --state finished the records of jobs, latest first."""
    after = (_list_finished if args.state == _FINISHED else _list_stored)(args, target)
    if after and not args.json:
        complain(f"for the next page, add --after={to_cursor(after)}")


def _list_stored(args: Namespace, target: Target) -> Position | None:
    if args.recurring:
        raise CommandError("the runs of a schedule need --state finished")
    inspector = target.inspector()
    jobs, after = inspector.search(_search(args)._replace(state=args.state), args.limit)
    if args.json:
        now = inspector.now()
        print_json({"jobs": [summary(job, now) for job in jobs], "next": to_cursor(after)})
    else:
        print_jobs(jobs)
    return after


def _list_finished(args: Namespace, target: Target) -> Position | None:
    if args.reverse:
        raise CommandError("finished jobs are always listed latest first; leave out --reverse")
    inspector = target.inspector()
    jobs, after = inspector.search_finished(_search(args), args.limit, recurring=args.recurring)
    if args.json:
        print_json({"jobs": list(map(finished, jobs)), "next": to_cursor(after)})
    else:
        print_table(
            ("ID", "STATE", "FINISHED_AT", "ATTEMPT", "QUEUE", "FUNCTION", "KEY"),
            [
                (j.id, j.outcome, j.finished_at, j.attempt, j.queue, j.func_name, j.key)
                for j in jobs
            ],
        )
    return after


def _search(args: Namespace) -> Search:
    return Search(None, args.key, args.queue, args.search, args.after, args.reverse, args.function)


def show(args: Namespace, target: Target) -> None:
    """Show a job, with why it is waiting, its arguments and its error; or its result."""
    job = target.inspector().job(args.id)
    if job is None:
        raise _no_such_job(args.id)
    if args.json:
        print_json(job)
        return
    if "result" in job:
        print_fields(job | {"result": json.dumps(job["result"], ensure_ascii=False)})
        return
    if job["progress"] is not None:
        job["progress"] = json.dumps(job["progress"], ensure_ascii=False)
    error, arguments = job.pop("error"), job["arguments"]
    job["arguments"] = (
        "(corrupt)" if arguments is None else json.dumps(arguments, ensure_ascii=False)
    )
    job["pod"] = job["pod"] and job["pod"].describe()
    job["limit"] = job["limit"] and describe_limit(job["limit"])
    print_fields(
        {"id": job.pop("id"), "state": job.pop("state"), "why": job.pop("reason").text, **job}
    )
    if error:
        print(escape_lines(f"error:\n{error}"))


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


def retry_all(args: Namespace, target: Target) -> None:
    """Run again the failed jobs that match every filter."""
    selection = _selection(args)
    if args.dry_run:
        print(f"Would retry {_jobs(target.inspector().count(selection, failed=True))}.")
    else:
        print(f"Retried {_jobs(target.scheduler().retry_all(**selection._asdict()))}.")


def cancel_all(args: Namespace, target: Target) -> None:
    """Remove the waiting jobs that match every filter, and tell the running ones to stop."""
    selection = _selection(args)
    if args.dry_run:
        print(f"Would cancel or stop {_jobs(target.inspector().count(selection, failed=False))}.")
    else:
        print(f"Cancelled {_jobs(target.scheduler().cancel_all(**selection._asdict()))}.")


def _selection(args: Namespace) -> Selection:
    if (selection := Selection(args.key, args.queue, args.function)) == Selection():
        raise CommandError("that would change every job; add --key, --queue or --function")
    return selection


def _jobs(number: int) -> str:
    return counted(number, "job")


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


def print_jobs(jobs: Sequence[StoredJob]) -> None:
    print_table(
        ("ID", "STATE", "RUN_AT", "ATTEMPT", "QUEUE", "FUNCTION", "KEY"),
        [(j.id, j.state, j.run_at, j.attempt, j.queue, function(j), j.key) for j in jobs],
    )


def _get(scheduler: Scheduler, job_id: str) -> StoredJob:
    job = scheduler.get(job_id)
    if job is None:
        raise _no_such_job(job_id)
    return job


def _no_such_job(job_id: str) -> CommandError:
    return CommandError(
        f"there is no job {job_id}; a job that has finished is removed, unless it has --keep"
    )
