"""Creates a pod for each due job of one queue.

The job stays waiting, and its engine's, until the pod claims it. The pod's name follows from the
job's next attempt, so an engine that takes the job over finds the pod that is already there.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

from mistral_sched.engine.drivers import Driver, Executor
from mistral_sched.engine.queue import Queue
from mistral_sched.errors import ConfigError
from mistral_sched.executors.in_flight import InFlight
from mistral_sched.executors.kubernetes.api import Api, ApiError
from mistral_sched.executors.kubernetes.keeper import Keeper
from mistral_sched.executors.kubernetes.listing import Listing
from mistral_sched.executors.kubernetes.pods import Marks, Pod, store_mark
from mistral_sched.executors.kubernetes.template import Template
from mistral_sched.job import StoredJob
from mistral_sched.loop import Backoff
from mistral_sched.records import Failure, Note, Roster, Timer, new_ids

LOG = logging.getLogger(__name__)

_TICK = 0.5
_MAX_REPORTED = 100
_IDENTITY = "identity"
_NEVER_DUE = 1e12
_VERBS = ("create", "delete", "list", "watch")


class KubernetesDriver(Driver):
    def executor(self, queue: Queue) -> Executor:
        template = Template(self.settings)
        marks = Marks(self._deployment(), queue.name, store_mark(*self.store._identity()))
        api = Api(self.settings, self.store.clock.local.monotonic)
        return PodExecutor(queue, api, template, marks)

    def _deployment(self) -> str:
        """The store keeps a random id."""
        admission = self.store.admission
        if admission is None:
            raise ConfigError("this store cannot serve executor = kubernetes; use SQL, or etcd")
        while (note := admission.note(_IDENTITY)) is None:
            admission.swap(None, Note(_IDENTITY, new_ids(1)[0], _NEVER_DUE))
        text = f"{note.version} {self.settings.broker_prefix}"
        return hashlib.sha256(text.encode()).hexdigest()[:20]

    def check(self, queues: Sequence[str]) -> str:
        """The API server judges a pod, and does not create it."""
        template, marks = Template(self.settings), Marks("check", "check")
        with contextlib.closing(Api(self.settings)) as api:
            if missing := [verb for verb in _VERBS if not api.may(verb)]:
                raise ConfigError(
                    f"this account may not {', '.join(missing)} pods in the namespace "
                    f"{api.namespace}; give it a Role that allows {', '.join(_VERBS)}"
                )
            pod = template.manifest(marks.pod_name(new_ids(1)[0], 1), marks.labels, {}, ["pod"])
            try:
                api.create(pod, dry_run=True)
            except ApiError as error:
                if error.permanent:
                    template.refuse(str(error))
                if error.code != 403:
                    raise
                return f"pods wait for the quota: {error}"
            return f"pods can be created in the namespace {api.namespace}"


class _Step:
    """Each kind of call backs off by itself: a full quota must not hold up the deletes."""

    def __init__(self, first: float = 0.2, longest: float = 5.0) -> None:
        self.error: ApiError | None = None
        self.retry_at = -math.inf
        self._backoff = Backoff(first, longest)

    @property
    def troubled(self) -> bool:
        return self.error is not None and (self.error.permanent or self._backoff.at_longest)

    def fail(self, error: ApiError, now: float, at_least: float = 0) -> None:
        """Failures that come together double the wait only once."""
        self.error = error
        if now >= self.retry_at:
            self.retry_at = now + self._backoff.fail(at_least)

    def succeed(self) -> None:
        self.error = None
        self._backoff.reset()


class PodExecutor(Executor):
    contains_crashes = True

    def __init__(self, queue: Queue, api: Api, template: Template, marks: Marks) -> None:
        super().__init__(queue, "pods")
        engine = queue.engine
        self._store = engine.store
        self._max_deliveries = engine.settings.max_deliveries
        self._keep_failed_pods = engine.settings.keep_failed_pods
        self._size = engine.settings.workers_by_queue[marks.queue]
        self._now = engine.store.clock.local.monotonic
        self._api = api
        self._template = template
        self._marks = marks
        self._listing = Listing(api, marks, self._now, self.wake)
        self._keeper = Keeper(engine, api, self._listing, marks, self._me, self._on_no_start)
        self._awaited = InFlight(math.inf, math.inf)
        self._mine: list[Pod] = []
        self._looked_at = -math.inf
        self._steps = {name: _Step() for name in ("listed", "deleted", "created")}
        self._steps["started"] = _Step(1.0, 30.0)  # for pods that are created and never run
        self._started: set[str] = set()

    def _me(self) -> str:
        return self.queue.engine.node_id

    # For the engine.

    def room(self) -> int:
        others = sum(pod.job_id not in self._awaited for pod in self._mine)
        return max(self._size - len(self._awaited) - others, 0)

    def dispatch(self, timers: Sequence[Timer]) -> list[Timer]:
        missed = self._awaited.add(timers)
        self.wake()
        return missed

    def holds(self, job_id: str) -> bool:
        return job_id in self._awaited

    def on_heartbeat(self, roster: Roster) -> None:
        self._keeper.see(roster)
        self.wake()

    def wants_overdue(self) -> bool:
        # A job whose pod is slow to start is no better off with us.
        pending = any(pod.phase == "Pending" for pod in list(self._listing.pods.values()))
        return not (pending or self._awaited)

    def trouble(self, patience: float) -> str | None:
        return self._api_trouble() or super().trouble(patience)

    def _api_trouble(self) -> str | None:
        for done, step in self._steps.items():
            if (error := step.error) and step.troubled:
                remedy = "; see `mistral-sched check`" if error.permanent else ""
                return f"pods of {self._marks.queue} cannot be {done}: {error}{remedy}"
        return None

    def report(self) -> dict[str, list[Any]]:
        pods = [[pod.job_id, pod.name, pod.phase, pod.reason] for pod in self._mine]
        errors = (self._steps[done].error for done in ("listed", "created", "started"))
        if error := next(filter(None, errors), None):
            ids = {job.timer.id for job in self._awaited.jobs()} - {row[0] for row in pods}
            pods += [[job_id, None, "Uncreated", str(error)] for job_id in sorted(ids)]
        pods.sort(key=lambda row: row[3] is None)
        return {"pods": pods[:_MAX_REPORTED], "troubles": list(filter(None, [self._api_trouble()]))}

    # On its own thread.

    def run_once(self) -> float:
        listing, awaited, room = self._listing, self._awaited, self.room()
        listing.apply_news()
        if self._now() >= self._list_at():
            with self._step("listed"):
                listing.list()
        if self._now() >= self._looked_at + _TICK:
            self._look()
        if not (awaited or self._mine):  # nothing waits, so the failure is no longer news
            self._steps["started"].error = None
        self._note_starts()
        self._keeper.follow(awaited)
        knows_pods = listing.listed_at > -math.inf and self._keeper.engines
        if knows_pods and self._now() >= self._retry_at("POST", "created", "started"):
            with self._step("created"):
                self._launch_all()
        if self._now() >= self._retry_at("DELETE", "deleted"):
            with self._step("deleted"):
                self._keeper.delete_settled(awaited)
                self._keeper.delete_abandoned()
        self._mine = self._keeper.mine(awaited)
        if self.room() > room:
            self.queue.wake()
        return min(self._list_at() - self._now(), _TICK if awaited or self._mine else math.inf)

    def finish(self) -> None:
        self._listing.close()
        self._api.close()

    def _list_at(self) -> float:
        return max(self._listing.list_at(busy=bool(self._mine)), self._retry_at("GET", "listed"))

    def _retry_at(self, method: str, *steps: str) -> float:
        return max(self._api.retry_at(method), *(self._steps[done].retry_at for done in steps))

    def _on_no_start(self, pod: Pod, fate: str) -> None:
        """Hold back the whole queue, because all its pods come from one template."""
        LOG.warning("Job %s waits for another pod, at no cost: %s %s", pod.job_id, pod.name, fate)
        error = ApiError(f"the last pod never ran its job, and {fate}")
        waited = self._store.clock.earliest() - pod.created_at
        self._steps["started"].fail(error, self._now(), at_least=waited)

    def _note_starts(self) -> None:
        """A pod that starts shows that the template and the cluster can serve."""
        started = {pod.uid for pod in self._listing.pods.values() if not pod.hindered}
        if started - self._started:
            self._steps["started"].succeed()
        self._started = started

    @contextlib.contextmanager
    def _step(self, done: str) -> Iterator[None]:
        step = self._steps[done]
        try:
            yield
        except ApiError as error:
            if step.error is None or step.error.code != error.code:
                level = logging.ERROR if error.permanent else logging.WARNING
                LOG.log(level, "Pods cannot be %s, which will be tried again: %s", done, error)
            step.fail(error, self._now())
        else:
            step.succeed()
        self.note_progress()

    def _look(self) -> None:
        """Learn from the store which jobs have been claimed, cancelled or moved."""
        if jobs := self._awaited.jobs():
            ours = {t.id: t for t in self._store.owned(self._me(), [job.timer.id for job in jobs])}
            gone = [job for job in jobs if not job.is_for(ours.get(job.timer.id))]
            self._awaited.remove(gone, self._now())
            self._keeper.check_soon({job.timer.id for job in gone})
        self._looked_at = self._now()

    def _launch_all(self) -> None:
        free = self._size - len(self._keeper.mine(self._awaited))
        # A job has one pod at a time, so that the fate of the last is recorded before the next.
        ours = filter(self._keeper.is_of_this_store, self._listing.pods.values())
        served = {pod.job_id for pod in ours if not self._keeper.is_settled(pod)}
        taken = None
        for job_id in [sent.timer.id for sent in self._awaited.jobs()]:
            try:
                if free > 0 and job_id not in served and not self.stopping:
                    free -= self._launch(job_id)
            except ApiError as error:
                if error.reason == "AlreadyExists" or not error.code:  # it is there, or may be
                    self._listing.close()
                if error.reason != "AlreadyExists":
                    raise
                taken, free = error, free - 1  # that holds up no other job
            self.note_progress()
        if taken:
            raise taken

    def _launch(self, job_id: str) -> bool:
        """Return whether a pod was created."""
        job, me = self._store.get(job_id), self._me()
        if job is None or job.owner != me or self.queue.engine.captures.holds(job.id):
            return False
        if job.state == "running":  # a capture of `losses`, which an error cut short
            self._store.release(self._store.capture(me, [job.id], 0), started=False)
            return False
        if any(timer.crashes > self._max_deliveries for timer in self._store.owned(me, [job.id])):
            self._give_up_on(job)
            return False
        marks, delivery = self._marks, job.attempt + 1
        name = marks.pod_name(job.id, delivery)
        if earlier := self._listing.pods.get(name):  # its attempt did not count
            self._keeper.discard(earlier)
            return False
        now = self._store.clock.latest()
        annotations = marks.annotations(job.id, delivery, me, now, self._keep_failed_pods)
        args = ["pod", f"--job={job.id}", f"--delivery={delivery}", f"--queue={marks.queue}"]
        pod = self._api.create(self._template.manifest(name, marks.labels, annotations, args))
        self._listing.add_created(pod)
        return True

    def _give_up_on(self, job: StoredJob) -> None:
        """Here and not in a pod, which might never start."""
        reason = f"it has had its last delivery (max_deliveries is {self._max_deliveries})"
        failure = Failure(f"{job.error}; {reason}" if job.error else reason, started=False)
        self.queue.fail([job.id], failure)
