"""Tries all that an engine depends on."""

from __future__ import annotations

import contextlib
import sys
import time
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from mistral_sched import importing
from mistral_sched.calls.loading import Loader, import_modules
from mistral_sched.cli.output import CommandError, hide_passwords, print_json, print_table
from mistral_sched.cli.parsing import Commands, add_json
from mistral_sched.cli.target import Target
from mistral_sched.config.options import IN_ENGINE
from mistral_sched.controls import QUEUE_NAME, QUEUE_RULE
from mistral_sched.coordination import open_coordinator
from mistral_sched.engine.drivers import Driver
from mistral_sched.errors import SchedulerError, SchemaError
from mistral_sched.executors import Drivers
from mistral_sched.inspection.deploys import Misfit, Survey
from mistral_sched.inspection.display import counted, duration
from mistral_sched.inspection.members import describe_stall
from mistral_sched.inspection.reasons import ClusterView
from mistral_sched.records import Schedule
from mistral_sched.recurrence import is_ambiguous

_MAX_SKEW = 2.0
_STARTS_ON_IMPORT = (
    "check changes nothing, and this module schedules or changes jobs as it is imported; move "
    "that to a function, or under `if __name__ == '__main__':`"
)

Result = Literal["ok", "warning", "failed"]
Verdict = tuple[Result, str]

_UP_TO_DATE: Verdict = "ok", "up to date"


@dataclass(frozen=True)
class Finding:
    check: str
    result: Result
    detail: str


def register(commands: Commands) -> None:
    parser = commands.add("check", check)
    parser.add_argument(
        "--node",
        nargs="?",
        const="",
        metavar="NAME",
        help="also require a recent heartbeat from a node of this name (default: node_name)",
    )
    parser.add_argument(
        "--jobs",
        action="store_true",
        help="also require that this code can load every stored job and schedule; none is run",
    )
    parser.add_argument(
        "--queue",
        type=_queue,
        action="append",
        metavar="NAME",
        help="as --jobs, for one queue; may be repeated",
    )
    parser.add_argument("--strict", action="store_true", help="fail on a warning too")
    add_json(parser)


def _queue(name: str) -> str:
    if not QUEUE_NAME.fullmatch(name):
        raise ArgumentTypeError(f"the name of one queue is {QUEUE_RULE}")
    return name


def check(args: Namespace, target: Target) -> None:
    """Check that an engine could start and write to the store. Suits a liveness probe."""
    # The application's modules may print as they are imported.
    guard = importing.guarded(_STARTS_ON_IMPORT, skip=("start", *importing.SCHEDULES))
    with contextlib.redirect_stdout(sys.stderr), guard:
        verdicts = [*_examine(target, args.node)]
        misfits: list[Misfit] = []
        if (args.jobs or args.queue) and ("schema", _UP_TO_DATE) in verdicts:
            survey = _survey(target, args.queue or ())
            misfits = [replace(m, reason=hide_passwords(m.reason)) for m in survey.misfits]
            verdicts += (("jobs", verdict) for verdict in _describe(survey))
    findings = [Finding(name, result, hide_passwords(text)) for name, (result, text) in verdicts]
    bad = {"failed", "warning"} if args.strict else {"failed"}
    failed = dict.fromkeys(finding.check for finding in findings if finding.result in bad)
    if args.json:
        print_json({"ok": not failed, "checks": findings, "functions": misfits})
    else:
        print_table(
            ("CHECK", "RESULT", "DETAIL"), [(f.check, f.result, f.detail) for f in findings]
        )
    if failed:
        raise CommandError(f"there is trouble with: {', '.join(failed)}")


def _examine(target: Target, node: str | None) -> Iterator[tuple[str, Verdict]]:
    """A check that depends on one that failed is left out."""
    try:
        settings = target.settings
    except (SchedulerError, CommandError) as error:
        yield "options", ("failed", str(error))
        return
    doubts = target.misspelt()
    if settings.engine_timeout <= 2 * settings.heartbeat_interval:
        doubts.append(
            "one lost heartbeat gets an engine evicted; raise engine_timeout to three times "
            "heartbeat_interval"
        )
    yield from (("options", ("warning", doubt)) for doubt in doubts)
    if not doubts:
        yield "options", ("ok", f"{settings.scheduler_type} scheduler")
    yield from _examine_store(target, node)


def _examine_store(target: Target, node: str | None) -> Iterator[tuple[str, Verdict]]:
    began = time.monotonic()
    try:
        with contextlib.closing(target.store()) as store:
            view = ClusterView(store, target.store_settings)
            answered_in = time.monotonic() - began
            diagnosis, schedules = store.check(writable=True), store.read(Schedule)
    except SchemaError as error:
        yield "connection", ("ok", "the store answers")
        yield "schema", ("failed", str(error))
    except SchedulerError as error:
        yield "connection", ("failed", str(error))
    else:
        yield "connection", ("ok", f"the store answered in {duration(answered_in)}")
        yield "schema", _UP_TO_DATE
        if diagnosis.version:
            yield "version", ("ok", diagnosis.version)
        yield from (("store", ("warning", warning)) for warning in diagnosis.warnings)
        yield "clock", _clock(view)
        yield from (executors := _executors(view))
        if all(result != "failed" for _, (result, _) in executors):
            yield from (("engine", verdict) for verdict in _engine_troubles(target, view))
        yield from (("schedules", verdict) for verdict in _ambiguous(schedules))
        if node is not None:
            yield "node", _node(view, node or target.settings.node_name)


def _engine_troubles(target: Target, view: ClusterView) -> list[Verdict]:
    """Put together all that an engine is made of, and start none of it."""
    settings = view.settings
    found: list[Verdict] = []
    try:
        import_modules(settings.imports)
        target.scheduler().stop()
        if settings.scheduler_type != "legacy":
            open_coordinator(view.store, settings, lambda text: found.append(("warning", text)))
    except SchedulerError as error:
        found.append(("failed", str(error)))
    if settings.role == "worker" and any(
        {settings.executor, settings.executor_of(queue)} <= set(IN_ENGINE)
        for queue in settings.workers_by_queue
    ):
        found.append(("failed", "role = worker needs a broker; set executor = amqp"))
    return found


def _survey(target: Target, queues: Sequence[str]) -> Survey:
    with contextlib.closing(target.store()) as store:
        return Survey(store, Loader(target.store_settings.allowed_modules), queues)


def _describe(survey: Survey) -> Iterator[Verdict]:
    for misfit in survey.misfits:
        parts = [f"the schedule {name}" for name in misfit.schedules]
        if misfit.jobs:
            failed = f", {misfit.failed:,} failed already" if misfit.failed else ""
            parts.insert(0, f"{counted(misfit.jobs, 'job')} (first {misfit.first_job}{failed})")
        text = f"{misfit.function}: {', '.join(parts)}: {misfit.reason}"
        yield "failed" if misfit.certain else "warning", text
    if not survey.misfits:
        jobs, schedules = counted(survey.jobs, "job"), counted(survey.schedules, "schedule")
        yield "ok", f"this code can run {jobs} and {schedules}"


def _ambiguous(schedules: Iterable[Schedule]) -> Iterator[Verdict]:
    for schedule in sorted(schedules):
        if schedule.cron and is_ambiguous(schedule.cron):
            text = (
                f"the cron of {schedule.name}, {schedule.cron!r}, has six fields, and the first is "
                "read as seconds; add the schedule again with five fields, or with every"
            )
            yield "warning", text


def _clock(view: ClusterView) -> Verdict:
    """Only the store's clock decides what is due, so a difference is no failure."""
    clock = view.store.clock
    ours = clock.local.time()
    ahead, behind = ours - clock.latest(), clock.earliest() - ours
    if (skew := max(ahead, behind)) <= _MAX_SKEW:
        return "ok", f"within {duration(_MAX_SKEW)} of the store's"
    return "warning", (
        f"this machine is {duration(skew)} {'ahead of' if ahead > 0 else 'behind'} the store, "
        "whose clock decides when a run_at has come; check NTP on both"
    )


def _executors(view: ClusterView) -> list[tuple[str, Verdict]]:
    try:
        drivers = Drivers(view.store, view.settings)
    except SchedulerError as error:
        return [("broker", ("failed", str(error)))]
    settings, queues = view.settings, view.settings.workers_by_queue
    driver_of = drivers.sender_of if settings.role == "worker" else drivers.of
    return [
        (
            name if name == "kubernetes" else "broker",
            _executor(driver, [queue for queue in queues if driver_of(queue) is driver]),
        )
        for name, driver in drivers.by_name.items()
        if name not in IN_ENGINE
    ]


def _executor(driver: Driver, queues: list[str]) -> Verdict:
    if driver.settings.executor == "celery" and not driver.settings.celery_app:
        return "warning", "not tried, because celery_app is not set"
    try:
        return "ok", driver.check(queues)
    except SchedulerError as error:
        return "failed", str(error)


def _node(view: ClusterView, name: str) -> Verdict:
    if view.settings.scheduler_type == "legacy":
        return "failed", "legacy engines have no heartbeat; leave out --node"
    named = [member for member in view.members if member.name == name]
    if not named:
        return "failed", f"no engine or worker is called {name}"
    latest = min(named, key=lambda member: member.heartbeat_age)
    if latest.stalled:
        return "failed", describe_stall(latest)
    detail = f"the last heartbeat of {name} was {duration(latest.heartbeat_age)} ago"
    return "failed" if latest.state == "silent" else "ok", detail
