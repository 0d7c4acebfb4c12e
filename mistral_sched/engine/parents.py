"""Judges the jobs that wait for their children: each goes on, fails, waits again or is removed.

It takes no lock, and counts nothing. Whoever has committed a change to a child looks afterwards, so
the last to commit sees all that the others did. A sweep makes up for a look that a crash has lost.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from mistral_sched import views
from mistral_sched.calls import contexts
from mistral_sched.calls.exceptions import class_name
from mistral_sched.calls.tracebacks import headline
from mistral_sched.config.settings import Settings
from mistral_sched.engine import failures
from mistral_sched.engine.children import error_in
from mistral_sched.errors import JobCancelled, JobFailed
from mistral_sched.records import FAILED, NOT_FAILED, Edit, Job, State, Step, StepKey
from mistral_sched.rules import changes, outcomes, workflows
from mistral_sched.rules.workflows import Awaited
from mistral_sched.stores import editing
from mistral_sched.stores.base import Store
from mistral_sched.stores.queries import Filter, Position

if TYPE_CHECKING:
    from mistral_sched.engine.engine import Engine

_PAGE = 1000


def to_judge(edits: Iterable[Edit]) -> set[str]:
    """The ids of the parents that these edits concern."""
    ids = set()
    for edit in edits:
        ids.add(edit.job.parent)
        if edit.changes and edit.changes.get("state") in (State.HELD_CHILDREN, State.HELD_KEY):
            ids.add(edit.job.id if workflows.gather_of(edit.job) else None)
    return set(filter(None, ids))


def pages_of_children(store: Store, gather: Awaited, where: Filter) -> Iterator[list[Job]]:
    after: Position | None = Position("", "")
    while after:
        where = where._replace(id_prefix=gather.id_prefix)
        jobs, after = store.find(where, _PAGE, order="id", after=after)
        yield jobs


def with_failed_children(store: Store, jobs: Iterable[Job]) -> Iterator[Job]:
    """What a retry of these jobs retries, each child before its parent."""
    for job in jobs:
        if job.state is State.CHILD_FAILED and (gather := workflows.gather_of(job)):
            for page in pages_of_children(store, gather, Filter(states=FAILED)):
                yield from with_failed_children(store, page)
        yield job


def lacking_code(store: Store, job: Job) -> Job | None:
    """The job or a failed one below it, if a deploy may yet revive that."""
    family = with_failed_children(store, [job])
    return next((each for each in family if each.state is State.UNLOADABLE), None)


def errors_of_gone_children(store: Store, job: Job) -> list[StepKey]:
    """A retry of the parent drops these, so that its `gather` makes those children again."""
    gather = workflows.gather_of(job)
    if not gather or gather.return_exceptions:
        return []
    errors = store.steps(job.id, "child_error", gather.id_prefix or "")
    kept = {child.id for child in store.get([error.name for error in errors])}
    return [error.key for error in errors if error.name not in kept]


class ParentStep:
    """Takes each of some parents one step on.

    Only an `engine` fails a parent: a client may lack the listeners, and the hook that redacts the
    parent's context.
    """

    def __init__(self, store: Store, settings: Settings, engine: Engine | None = None) -> None:
        self.left_to_engine = False
        self.missed: set[str] = set()
        """The parents for which an edit found its job locked, or changed."""
        self._store = store
        self._settings = settings
        self._engine = engine
        self._causes: dict[str, Exception] = {}

    def run(self, ids: Collection[str]) -> list[Edit]:
        """Return the edits made. All who are concerned have yet to be told."""
        self._now = self._store.clock.earliest()
        planned = {
            edit.job.id: (edit, job.id)
            for job in self._store.get(ids)
            if (gather := workflows.gather_of(job))
            for edit in self._judge(job, gather)
        }
        edits = [edit for edit, _ in planned.values()]
        made = editing.write(self._store, edits) if edits else set()
        self.missed = {parent for edit, parent in planned.values() if edit.job.id not in made}
        for edit in edits:
            cause = self._causes.pop(edit.job.id, None)
            if cause and self._engine and edit.job.id in made and edit.changes:
                failures.report_parent(self._engine, edit.job_after, cause)
        return [edit for edit in edits if edit.job.id in made]

    def _judge(self, job: Job, gather: Awaited) -> Sequence[Edit]:
        if job.cancelled:
            return self._wind_up(job, gather)
        if job.state not in (State.HELD_CHILDREN, State.CHILD_FAILED, State.HELD_KEY):
            return []
        prefix, errors = gather.id_prefix or "", list[Step]()
        # The last child is the likeliest to be left, so this passes over few that have ended.
        alive = Filter(states=NOT_FAILED if gather.return_exceptions else (), id_prefix=prefix)
        left = self._store.find(alive, 1, order="id", reverse=True).jobs
        if not gather.return_exceptions:
            errors = self._store.steps(job.id, "child_error", prefix, 1)
        elif not left:
            left = self._store.find(Filter(id_prefix=prefix), _PAGE, order="id").jobs
            purges = (workflows.purge(c) for c in left if not lacking_code(self._store, c))
            if discarded := [*filter(None, purges)]:
                return discarded
            if left and left[0].state in FAILED:
                errors = self._store.steps(job.id, "child_error", left[0].id, 1)
        if errors:
            is_told = job.state is State.CHILD_FAILED and gather.blames == errors[0].name
            return [] if is_told else self._fail(job, gather, errors[0])
        if job.state is State.CHILD_FAILED:
            return [workflows.wait_again(job, self._now)]
        if left or job.state is State.HELD_KEY:
            return []
        return [Edit(job, workflows.resume(job, self._now))]

    def _wind_up(self, job: Job, gather: Awaited) -> Sequence[Edit]:
        now, settings, has_children = self._now, self._settings, False
        for page in pages_of_children(self._store, gather, Filter()):
            has_children |= bool(page)
            edits = (workflows.purge(c) or changes.cancel(c, now, settings) for c in page)
            if found := [*filter(None, edits)]:
                return found
        if has_children:  # they have been told to stop
            return []
        if job.failed_at is not None:
            return [Edit(job, None)]
        record = outcomes.record_of(job, "cancelled", now, settings)
        return [workflows.removed(job, "cancelled", record, now)]

    def _fail(self, parent: Job, gather: Awaited, ending: Step) -> Sequence[Edit]:
        """If it has failed already, its error comes to name this child."""
        if (engine := self._engine) is None:
            self.left_to_engine = True
            return []
        cause, child = error_in(ending), f"its child {ending.name} ({ending.func_name})"
        if isinstance(cause, JobFailed):
            error = f"{child} failed: {headline(cause.error)}"
        else:
            error = (
                f"{child} {'was cancelled' if isinstance(cause, JobCancelled) else 'has expired'}"
            )
        found = {job.id: job for job in self._store.get([parent.id, ending.name], whole=True)}
        if (job := found.get(parent.id)) is None or not Edit(parent, {}).applies(job):
            return []
        awaits = replace(gather, blames=ending.name).text()
        failed = {"state": State.CHILD_FAILED, "error": error, "awaits": awaits}
        failed["failed_at"] = job.failed_at or self._now
        unloadable = lacking_code(self._store, found[ending.name]) if ending.name in found else None
        if job.state is not State.CHILD_FAILED and _is_news(job, unloadable):
            kind, node = class_name(type(cause)), self._settings.node_name
            failed["errors"] = outcomes.errors_with(job, error, kind, self._now, node)
            self._causes[job.id] = cause
        if job.context and not unloadable:
            redacted = contexts.redacted(job.context, engine.invoker.context)
            failed |= {"context": redacted} if redacted else {}
        return [workflows.tell_parent(Edit(job, failed), self._now)]


def _is_news(parent: Job, unloadable: Job | None) -> bool:
    """Every engine tries a job that cannot be loaded, and each try fails its parent again."""
    if unloadable is None or unloadable.failed_at is None:
        return True
    errors = views.stored_job(parent).errors
    return not errors or errors[-1].failed_at < views.utc(unloadable.failed_at)
