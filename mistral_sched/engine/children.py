"""A `gather`, as its job sees it: making the children, and reading what they returned."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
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

    @functools.cache
    def encoded() -> list[Job]:
        return journal.patiently(functools.partial(scheduler._encode, _listed(jobs)))

    if found := journal.steps.get(name):
        record = json.loads(found.value or "")
        count, prefixes = record["children"], record["id_prefixes"]
        endings = [ending for prefix in prefixes for ending in journal.endings.get(prefix, ())]
        by_place = {int(ending.name[ID_PREFIX:], 16): ending for ending in endings}
        if len(by_place) == count:
            ordered = [by_place[place] for place in range(count)]
            results = [*_results(journal, scheduler, ordered, encoded)]
            for error in () if return_exceptions else results:
                if isinstance(error, SchedulerError):
                    raise error
            return results
    else:
        record, prefixes, by_place = None, [], {}

    given = encoded()
    digest = _digest(given)
    if record and record["digest"] != digest:
        journal.fail(
            f"the gather {name!r} must make a child again, and its jobs have other arguments or "
            "another order than they had; build the list from the results of steps"
        )
    places = [place for place in range(len(given)) if place not in by_place]
    if children := [given[place] for place in places]:
        _check(children, list(_lineage(journal, scheduler)))
        prefixes.append(workflows.adopt(journal.job, children, places))
    record = {"children": len(given), "id_prefixes": prefixes, "digest": digest}
    step = journal.new_step("gather", name, to_text(record))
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


def _digest(jobs: Sequence[Job]) -> str:
    """Of the arguments alone, since a deploy may rename a function or change its options."""
    text = "".join([f"{job.arguments}\n" for job in jobs])
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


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


def _results(
    journal: Journal,
    scheduler: Scheduler,
    endings: Sequence[Step],
    given: Callable[[], list[Job]],
) -> Iterator[Any]:
    convert = scheduler.invoker.convert_result
    for place, ending in enumerate(endings):
        stored = ending.value and from_text(ending.value)
        if ending.kind == "child_error":
            yield error_in(ending)
        elif not needs_type(stored):
            yield typed.shown_result(stored)
        else:
            try:
                yield convert(ending.func_name or "", stored)
            except InvalidJob as reason:
                try:  # a deploy may have renamed the function
                    yield convert(given()[place].func_name, stored)
                except (InvalidJob, IndexError):
                    journal.fail(
                        f"the result of its child {ending.name} cannot be read back: {reason}"
                    )


def error_in(ending: Step) -> SchedulerError:
    stored = json.loads(ending.value or "")
    if stored["outcome"] == "cancelled":
        return JobCancelled(f"job {ending.name} was cancelled")
    if stored["outcome"] == "expired":
        return JobExpired(f"job {ending.name} has expired")
    return JobFailed(ending.name, stored["error"])
