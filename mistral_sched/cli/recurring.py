"""List, add and remove recurring jobs."""

from __future__ import annotations

from argparse import Namespace

from mistral_sched.cli import job_input
from mistral_sched.cli.output import CommandError, complain, print_json, print_table
from mistral_sched.cli.parsing import Commands, add_json, seconds
from mistral_sched.cli.target import Target
from mistral_sched.job import RecurringJob


def register(commands: Commands) -> None:
    group = commands.group("recurring", __doc__)
    add_json(group.add("list", list_schedules))

    parser = group.add("add", add)
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("func_name", metavar="FUNC", help=job_input.FUNC_HELP)
    times = parser.add_mutually_exclusive_group(required=True)
    times.add_argument("--cron", metavar="EXPRESSION", help="such as '30 2 * * mon-fri'")
    times.add_argument("--every", type=seconds, metavar="SECONDS", help="a fixed interval")
    parser.add_argument("--timezone", default="UTC", metavar="ZONE", help="such as Europe/Oslo")
    parser.add_argument(
        "--no-catch-up", dest="catch_up", action="store_false", help="drop the ticks it misses"
    )
    job_input.add_job_flags(parser)

    group.add("remove", remove).add_argument("name", metavar="NAME")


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
    scheduler.add_recurring(
        args.name,
        job_input.job_from_flags(args),
        cron=args.cron,
        every=args.every,
        timezone=args.timezone,
        catch_up=args.catch_up,
    )
    _print([schedule for schedule in scheduler.list_recurring() if schedule.name == args.name])


def remove(args: Namespace, target: Target) -> None:
    """Remove a schedule. The runs that it has made already are left."""
    if not target.scheduler().remove_recurring(args.name):
        raise CommandError(f"there is no schedule {args.name}; see `mistral-sched recurring list`")
    print("The schedule is removed.")


def _print(schedules: list[RecurringJob]) -> None:
    print_table(
        ("NAME", "NEXT_RUN_AT", "FUNCTION", "QUEUE", "TIMES"),
        [
            (s.name, None if s.error else s.next_run_at, s.func_name, s.queue, _times(s))
            for s in schedules
        ],
    )


def _times(schedule: RecurringJob) -> str | None:
    if schedule.every is not None:
        return f"every {schedule.every:.15g} s"
    return schedule.cron and f"{schedule.cron} ({schedule.timezone})"
