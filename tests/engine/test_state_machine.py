"""The guarantees, under any order of scheduling, time, crashes, steals, stops and switches."""

import collections
import contextlib
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import sqlalchemy as sa
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from mistral_sched import CaptureLost, SchedulerJob, current_job
from mistral_sched.config.settings import load_settings
from mistral_sched.engine import recorder
from mistral_sched.engine.current import CurrentJob
from mistral_sched.stores import store_class
from mistral_sched.stores.sql import schema
from tests.support.etcd import fresh_prefix
from tests.support.manual import ManualClock, ManualEngine, manual_client

OPTIONS = {
    "fixed_delay": 5,
    "captured_job_timeout": 30,
    "pickup_job_after": 40,
    "heartbeat_interval": 10,
    "engine_timeout": 60,
    "in_memory_workers": 2,
    "max_in_memory_jobs": 3,
    "batch_size": 2,
    "max_deliveries": 1000,
}
KINDS = st.sampled_from(["default", "default", "legacy"])
PICK = st.integers(0, 2)
EFFECTS = sa.Table("effects", sa.MetaData(), sa.Column("number", sa.Integer))

running = []  # the machine under test, for its jobs to call


def job(number):
    running[-1].run(number)


def upgraded(url):
    store_class(url).migrations(url, load_settings()).upgrade()
    return url


class Cluster(RuleBasedStateMachine):
    """On etcd there are no transactions to join, and no legacy engines."""

    def __init__(self, url):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.clock = ManualClock()
        self.db = None
        if url.startswith("etcd"):
            url = upgraded(self.cleanup.enter_context(fresh_prefix(url)))
        else:
            self.db = sa.create_engine(url)
            self.cleanup.callback(self.db.dispose)
            with self.db.begin() as connection:
                EFFECTS.create(connection, checkfirst=True)
                for table in (EFFECTS, *schema.metadata.tables.values()):
                    connection.execute(table.delete())
        self.url = url
        self.client = manual_client(url, self.clock, **OPTIONS)
        self.engines = []
        self.due = {}
        self.behaviour = {}
        self.starts = collections.Counter()
        self.attempts = {}  # of the jobs that may start more than once with no fault
        self.may_repeat = set()
        self.may_vanish = set()
        self.during_job = None
        running.append(self)

    def run(self, number):
        self.starts[number] += 1
        if self.clock.time() < self.due.get(number, float("inf")):
            self.behaviour[number] = "early or rolled back"
        interruption, self.during_job = self.during_job, None
        if interruption:
            interruption()
        if self.behaviour[number] == "raises":
            raise RuntimeError("as planned")
        if self.behaviour[number] == "writes" and self.db:
            with self.db.connect() as connection:
                connection.execute(EFFECTS.insert(), {"number": number})
                try:
                    current_job().complete(connection)
                except CaptureLost:
                    return
                connection.commit()

    def new_engine(self, kind):
        return ManualEngine(self.url, self.clock, scheduler_type=kind, **OPTIONS)

    def engine(self, pick):
        return self.engines[pick % len(self.engines)]

    def stored(self, state=None, key=None):
        """The jobs in the store, by number."""
        jobs = [j for j in self.client.list_jobs(state, key, limit=1000) if j.func_args]
        numbered = {j.func_args["number"]: j for j in jobs}
        assert len(numbered) == len(jobs)
        return numbered

    def note_fault(self):
        """Only a job that is captured when a fault strikes may start again."""
        self.may_repeat |= set(self.stored("running"))

    def pass_time(self, seconds, engines):
        for _ in range(0, seconds, 5):
            self.clock.sleep(min(seconds, 5))
            for engine in engines:
                engine.stay_alive()

    @initialize(kind=KINDS)
    def first_engine(self, kind):
        self.start(kind)

    @precondition(lambda self: len(self.engines) < 3)
    @rule(kind=KINDS)
    def start(self, kind):
        self.engines.append(self.new_engine(kind if self.db else "default"))

    @rule(
        pick=st.none() | PICK,
        delays=st.lists(st.sampled_from([0, 0, 0.5, 7, 100]), min_size=1, max_size=4),
        behaviour=st.sampled_from(["returns", "writes", "writes", "raises"]),
        how=st.sampled_from(["alone", "alone", "alone", "commit", "rollback"]),
    )
    def schedule(self, pick, delays, behaviour, how):
        scheduler = self.client if pick is None or not self.engines else self.engine(pick).scheduler
        how = how if self.db else "alone"
        numbered = dict(enumerate(delays, start=len(self.behaviour)))
        self.behaviour |= dict.fromkeys(numbered, behaviour)
        jobs = [SchedulerJob(d, None, job, {"number": n}, key=str(n)) for n, d in numbered.items()]
        if how != "rollback":
            self.due |= {n: self.clock.time() + delay for n, delay in numbered.items()}
        if how == "alone":
            scheduler.schedule_many(jobs)
            return
        with self.db.connect() as connection:
            # Without its hook the commit goes unnoticed: the hardest case, and one with no thread.
            with mock.patch.object(scheduler.store, "after_commit"):
                scheduler.schedule_many(jobs, session=connection)
            getattr(connection, how)()

    @rule(seconds=st.sampled_from([1, 10, 50]))
    def advance(self, seconds):
        self.pass_time(seconds, self.engines)

    @precondition(lambda self: self.engines)
    @rule(pick=PICK, step=st.sampled_from(["find_work", "run_job", "record", "turn"]))
    def work(self, pick, step):
        getattr(self.engine(pick), step)()

    @precondition(lambda self: self.engines)
    @rule(pick=PICK, seconds=st.sampled_from([35, 70]), frozen=st.booleans(), eager=st.booleans())
    def long_job(self, pick, seconds, frozen, eager):
        """While a job runs, the others get every chance to steal it."""
        engine = self.engine(pick)
        others = [other for other in self.engines if other is not engine]

        def interruption():
            if frozen:
                self.note_fault()
            self.pass_time(seconds, others if frozen else self.engines)
            for other in others * 2:
                other.turn() if eager else other.find_work()

        engine.find_work()
        self.during_job = interruption
        engine.run_job()
        self.during_job = None
        engine.stay_alive()

    @precondition(lambda self: self.engines)
    @rule(pick=PICK)
    def crash(self, pick):
        self.note_fault()
        self.engines.pop(pick % len(self.engines)).crash()

    @precondition(lambda self: self.engines)
    @rule(pick=PICK, restart_as=st.none() | KINDS)
    def stop_or_switch(self, pick, restart_as):
        self.engines.pop(pick % len(self.engines)).stop()
        if restart_as:
            self.start(restart_as)

    @invariant()
    def guarantees_hold(self):
        assert "early or rolled back" not in self.behaviour.values()
        stored = self.stored()
        known = {*stored, *self.starts, *self.may_vanish}
        assert set(self.due) == known, "lost, or back from a rollback"
        repeated = {n for n, count in self.starts.items() if count > self.attempts.get(n, 1)}
        assert repeated <= self.may_repeat
        if self.db:
            with self.db.connect() as connection:
                effects = sorted(connection.scalars(sa.select(EFFECTS)))
            gone = [n for n in self.due if self.behaviour[n] == "writes" and n not in stored]
            assert effects == [n for n in gone if n in effects or n not in self.may_vanish]
        for number in [n for n in stored if not self.starts.get(n)][:2]:
            assert self.client.has_scheduled_jobs(key=stored[number].key)

    def settle_down(self):
        while any([engine.turn() for engine in self.engines * 2]):  # noqa: C419 - all of them
            pass

    def finish(self):
        """Whatever happened, one healthy engine of either kind gets everything done."""
        if not self.engines:
            self.start("default")
        for _ in range(12):
            self.pass_time(30, self.engines)
            if self.db:
                self.client.store.release_hung(OPTIONS["captured_job_timeout"])
            self.settle_down()
            if not self.client.has_scheduled_jobs():
                break
        self.guarantees_hold()
        left = {number: j.state for number, j in self.stored().items()}
        raising = [n for n in self.due if self.behaviour[n] == "raises"]
        assert left == {n: "failed" for n in raising if n in left or n not in self.may_vanish}

    def teardown(self):
        try:
            self.finish()
        finally:
            for engine in self.engines:
                engine.crash()
            self.client.stop()
            self.cleanup.close()
            running.remove(self)


EFFORT = settings.default.max_examples // settings.get_profile("repeatable").max_examples
"""Multiplies the examples. It is 1 unless `--hypothesis-profile=thorough` is given."""


def explore(url, examples, machine=Cluster):
    # pytest keeps each log record, and so the engine in its traceback. Collecting thousands of
    # those at once can stop the process for longer than `store_timeout`.
    def drop_exception(record):
        record.exc_info = None
        return True

    with mock.patch.object(recorder.LOG, "filters", [drop_exception]):
        run_state_machine_as_test(
            lambda: machine(url),
            settings=settings(
                max_examples=examples * EFFORT,
                stateful_step_count=30,
                suppress_health_check=list(HealthCheck),
            ),
        )


@pytest.fixture
def quick_url(url, store_name):
    """SQLite syncs every commit, which only memory makes quick."""
    if store_name != "sqlite" or not Path("/dev/shm").is_dir():
        yield url
        return
    directory = tempfile.mkdtemp(dir="/dev/shm")
    yield upgraded(f"sqlite:///{directory}/jobs.db")
    shutil.rmtree(directory)


@pytest.mark.timeout(600 * EFFORT)  # a busy machine is slow to give it the processor time
@pytest.mark.slow
@pytest.mark.any_store
def test_guarantees_hold_in_any_history(quick_url, store_name):
    explore(quick_url, examples=40 if store_name == "sqlite" else 10)


@pytest.mark.stores("sqlite")
def test_the_checks_catch_a_missing_fence(quick_url, monkeypatch):
    remove_in = CurrentJob._remove_in
    monkeypatch.setattr(CurrentJob, "_remove_in", lambda *args: remove_in(*args) or True)
    cluster = Cluster(quick_url)
    cluster.start("default")
    cluster.start("default")
    cluster.schedule(0, [0], "writes", "alone")
    cluster.long_job(0, 70, frozen=True, eager=True)
    with pytest.raises(AssertionError, match=r"\[0, 0\]"):
        cluster.teardown()
