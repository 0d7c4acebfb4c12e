"""A `gather`, as its job sees it: making the children, and reading what they returned."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from mistral_sched import typed
from mistral_sched.controls import readable
from mistral_sched.engine.journal import Journal
from mistral_sched.errors import InvalidJob, JobCancelled, JobExpired, JobFailed, SchedulerError
from mistral_sched.job import SchedulerJob
from mistral_sched.records import Job, Step
from mistral_sched.rules import workflows
from mistral_sched.rules.workflows import ID_PREFIX, Awaited, Wait
from mistral_sched.typed.steps import needs_type
from mistral_sched.typed.values import from_text, to_text

if TYPE_CHECKING:
    from mistral_sched.scheduler import Scheduler

MAX_CHILDREN = 250_000
MAX_NESTING = 50


def gather(
    journal: Journal,
    scheduler: Scheduler,
    name: str,
    jobs: Iterable[SchedulerJob],
    *,
    return_exceptions: bool,
) -> list[Any]:
    """A child that has left neither a result nor an error is made again, under a new prefix."""
    if found := journal.steps.get(name):
        record = json.loads(found.value or "")
        count, prefixes = record["children"], record["id_prefixes"]
        endings = [ending for prefix in prefixes for ending in journal.endings.get(prefix, ())]
        by_place = {int(ending.name[ID_PREFIX:], 16): ending for ending in endings}
        if len(by_place) == count:
            results = [_result(journal, scheduler, by_place[place]) for place in range(count)]
            for error in () if return_exceptions else results:
                if isinstance(error, SchedulerError):
                    raise error
            return results
    else:
        count, prefixes, by_place = None, [], {}

    given = _listed(jobs)
    if count not in (None, len(given)):
        journal.fail(
            f"the gather {name!r} must make a child again, and has {len(given):,} jobs where it "
            f"had {count:,}; build the list from the results of steps"
        )
    places = [place for place in range(len(given)) if place not in by_place]
    children = journal.patiently(lambda: scheduler._encode([given[place] for place in places]))
    if children:
        _check(children, list(_lineage(journal, scheduler)))
        prefixes.append(workflows.adopt(journal.job, children, places))
    step = journal.new_step(
        "gather", name, to_text({"children": len(given), "id_prefixes": prefixes})
    )
    if not children:
        journal.record(step)
        return []
    awaited = Awaited("children", name, prefixes[-1], bool(return_exceptions))
    return journal.suspend(Wait(awaited, None, step, children=children))


def _listed(jobs: Iterable[SchedulerJob]) -> list[SchedulerJob]:
    if not isinstance(jobs, Iterable):
        raise InvalidJob(f"gather takes a list of SchedulerJob, not {type(jobs).__name__}")
    if len(given := list(itertools.islice(jobs, MAX_CHILDREN + 1))) > MAX_CHILDREN:
        raise InvalidJob(
            f"a gather has at most {MAX_CHILDREN:,} children; give each more to do, or let each "
            "gather children of its own"
        )
    return given


def _lineage(journal: Journal, scheduler: Scheduler) -> Iterator[Job]:
    """The job and its ancestors."""
    jobs = [journal.job]
    while jobs:
        yield jobs[0]
        ids = [jobs[0].parent] if jobs[0].parent else []
        jobs = journal.patiently(functools.partial(scheduler.store.get, ids)) if ids else []


def _check(children: Sequence[Job], lineage: Sequence[Job]) -> None:
    if len(lineage) > MAX_NESTING:
        raise InvalidJob(f"children nest at most {MAX_NESTING} deep; schedule a job instead")
    turns = {job.key for job in lineage if job.serial}
    for child in (child for child in children if child.key is not None):
        if readable(child.options).if_waiting != "add":
            raise InvalidJob("a child cannot have if_waiting, since its parent needs its result")
        if child.serial and child.key in turns:
            raise InvalidJob(
                f"a serial child with the key {child.key!r} would wait for ever, since a job above "
                "it has that key's turn; give it another key"
            )


def _result(journal: Journal, scheduler: Scheduler, ending: Step) -> Any:
    stored = ending.value and from_text(ending.value)
    if ending.kind == "child_error":
        return error_in(ending)
    if not needs_type(stored):
        return typed.shown_result(stored)
    try:
        return scheduler.invoker.convert_result(ending.func_name or "", stored)
    except InvalidJob as reason:
        journal.fail(f"the result of its child {ending.name} cannot be read back: {reason}")


def error_in(ending: Step) -> SchedulerError:
    stored = json.loads(ending.value or "")
    if stored["outcome"] == "cancelled":
        return JobCancelled(f"job {ending.name} was cancelled")
    if stored["outcome"] == "expired":
        return JobExpired(f"job {ending.name} has expired")
    return JobFailed(ending.name, stored["error"])
