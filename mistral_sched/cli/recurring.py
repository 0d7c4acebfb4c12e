"""List, add, pause, run and remove recurring jobs."""

from __future__ import annotations

import contextlib
import sys
from argparse import Namespace
from datetime import datetime

from mistral_sched.cli.output import CommandError, complain, print_json, print_table
from mistral_sched.cli.parsing import Commands, add_json, seconds
from mistral_sched.cli.submit import FUNC_HELP, add_job_flags, fields_from_flags
from mistral_sched.cli.target import Target
from mistral_sched.job import RecurringJob, SchedulerJob


def register(commands: Commands) -> None:
    group = commands.group("recurring", __doc__)
    add_json(group.add("list", list_schedules))

    parser = group.add("add", add)
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("func_name", metavar="FUNC", help=FUNC_HELP)
    times = parser.add_mutually_exclusive_group(required=True)
    times.add_argument("--cron", metavar="EXPRESSION", help="such as '30 2 * * mon-fri'")
    times.add_argument("--every", type=seconds, metavar="SECONDS", help="a fixed interval")
    parser.add_argument("--timezone", default="UTC", metavar="ZONE", help="such as Europe/Oslo")
    parser.add_argument(
        "--no-catch-up", dest="catch_up", action="store_false", help="drop the ticks it misses"
    )
    add_job_flags(parser)

    for command in (remove, pause, resume, run):
        group.add(command.__name__, command).add_argument("name", metavar="NAME")


def list_schedules(args: Namespace, target: Target) -> None:
    """List the schedules by name."""
    schedules = target.scheduler().list_recurring()
    if args.json:
        print_json({"recurring": schedules})
        return
    _print(schedules)
    for schedule in schedules:
        if schedule.error:
            complain(f"{schedule.name} has stopped: {schedule.error}")


def add(args: Namespace, target: Target) -> None:
    """Add a schedule, or change the one with that name."""
    scheduler = target.scheduler(create=True)
    with contextlib.redirect_stdout(sys.stderr):  # a function's module may print as it loads
        scheduler.add_recurring(
            args.name,
            SchedulerJob(**fields_from_flags(args)),
            cron=args.cron,
            every=args.every,
            timezone=args.timezone,
            catch_up=args.catch_up,
        )
    _print([schedule for schedule in scheduler.list_recurring() if schedule.name == args.name])


def remove(args: Namespace, target: Target) -> None:
    """Remove a schedule. The runs that it has made already are left."""
    if not target.scheduler().remove_recurring(args.name):
        raise _no_such_schedule(args.name)
    print("The schedule is removed.")


def pause(args: Namespace, target: Target) -> None:
    """Drop a schedule's ticks until it is resumed. The runs that it has made already are left."""
    if not target.scheduler().pause_recurring(args.name):
        raise _no_such_schedule(args.name)
    print("The schedule is paused.")


def resume(args: Namespace, target: Target) -> None:
    """Let a paused schedule go on from its next tick."""
    if not target.scheduler().resume_recurring(args.name):
        raise _no_such_schedule(args.name)
    print("The schedule is resumed.")


def run(args: Namespace, target: Target) -> None:
    """Make one run of a schedule now, even if it is paused, and print the job's id."""
    job = target.scheduler().run_recurring(args.name)
    if job is None:
        raise _no_such_schedule(args.name)
    print(job.id)


def _no_such_schedule(name: str) -> CommandError:
    return CommandError(f"there is no schedule {name}; see `mistral-sched recurring list`")


def _print(schedules: list[RecurringJob]) -> None:
    print_table(
        ("NAME", "NEXT_RUN_AT", "FUNCTION", "QUEUE", "TIMES", "LAST_RUN"),
        [(s.name, _next_run(s), s.func_name, s.queue, _times(s), _last_run(s)) for s in schedules],
    )


def _next_run(schedule: RecurringJob) -> datetime | str | None:
    if schedule.error:
        return None
    return "paused" if schedule.paused else schedule.next_run_at


def _last_run(schedule: RecurringJob) -> str | None:
    run = schedule.last_run
    return f"{run.outcome} at {run.finished_at.isoformat(timespec='seconds')}" if run else None


def _times(schedule: RecurringJob) -> str | None:
    if schedule.every is not None:
        return f"every {schedule.every:.15g} s"
    return schedule.cron and f"{schedule.cron} ({schedule.timezone})"
