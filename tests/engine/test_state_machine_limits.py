"""The same histories, with limits that span two queues, and pauses of one of those."""

import collections
from unittest import mock

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule

from mistral_sched import Limit, SchedulerJob
from mistral_sched.rules.limits import Usage
from tests.engine.test_state_machine import EFFORT, OPTIONS, PICK, explore, job, quick_url  # noqa: F401
from tests.engine.test_state_machine_controls import DELAYS, RETRY, ControlledCluster
from tests.support.manual import ManualEngine

# ruff: noqa: F811

PAUSABLE = "pausable"
ONE = Limit("one", concurrent=1)
RATE = Limit("rate", rate=2, per=8)
BOTH = Limit("both", concurrent=1, rate=2, per=8)
LIMITS = st.sampled_from([ONE, RATE, BOTH, None])


class LimitedCluster(ControlledCluster):
    # Left to the other machines, so that a short history is mostly about limits.
    schedule = schedule_controlled = change_the_schedule = None

    def __init__(self, url):
        super().__init__(url)
        self.limit = {}
        self.queue = {}
        self.start_times = collections.defaultdict(list)
        self.paused = False

    def new_engine(self, kind):
        queues = "default" if kind == "legacy" else f"default,{PAUSABLE}"
        return ManualEngine(self.url, self.clock, scheduler_type=kind, queues=queues, **OPTIONS)

    def run(self, number):
        limit, now = self.limit[number], self.clock.time()
        if self.paused and self.queue[number] == PAUSABLE:
            self.wrongs.append(f"{number} started in a pause")
        if limit and limit.concurrent:
            undisturbed = [self.limit[n] for n in self.in_progress if n not in self.may_repeat]
            if undisturbed.count(limit) >= limit.concurrent:
                self.wrongs.append(f"{number} started with no free slot")
        if limit and limit.rate:
            times = self.start_times[limit.name]
            if sum(now - time < limit.per - 0.001 for time in times) >= limit.rate:
                self.wrongs.append(f"{number} started above the rate")
            times.append(now)
        super().run(number)

    @initialize(limit=LIMITS)
    def first_engine(self, limit):
        """It takes two engines and a backlog to break a limit."""
        self.start("default")
        self.start("default")
        self.schedule_limited(None, [0, 0, 0], "returns", limit, PAUSABLE)

    @rule(
        pick=st.none() | PICK,
        delays=st.lists(DELAYS, min_size=1, max_size=3),
        behaviour=st.sampled_from(["returns", "writes", "raises"]),
        limit=LIMITS,
        queue=st.sampled_from(["default", PAUSABLE]),
    )
    def schedule_limited(self, pick, delays, behaviour, limit, queue):
        controls = {"retry": RETRY, "limit": limit, "queue": queue}
        for number, delay in enumerate(delays, start=len(self.behaviour)):
            self.behaviour[number], self.limit[number], self.queue[number] = behaviour, limit, queue
            self.due[number] = self.clock.time() + delay
            self.attempts[number] = RETRY.attempts if behaviour == "raises" else 1
            new = SchedulerJob(delay, None, job, {"number": number}, key=str(number), **controls)
            self.scheduler(pick).schedule(new)

    @rule(pick=st.none() | PICK)
    def pause_or_resume(self, pick):
        def let_the_engines_run(_seconds):
            """Only for as long as the call waits, or one that did not wait would pass."""
            self.clock.now += 5
            for engine in self.engines:
                engine.stay_alive()

        if self.paused:
            self.scheduler(pick).resume_queue(PAUSABLE)
        else:
            with mock.patch.object(self.clock, "sleep", let_the_engines_run):
                self.scheduler(pick).pause_queue(PAUSABLE)
        self.paused = not self.paused

    def finish(self):
        """A leaked slot, or a pause that outlasts its resume, leaves jobs waiting."""
        if not any(engine.membership for engine in self.engines):
            self.start("default")
        if self.paused:
            self.settle_down()
            self.pause_or_resume(None)
        for _ in self.limit:  # a rate lets only a few start in each round
            self.settle_down()
            if not self.stored("waiting"):
                break
            self.pass_time(10, self.engines)
        super().finish()


@pytest.mark.timeout(600 * EFFORT)
@pytest.mark.slow
def test_limits_and_pauses_hold_in_any_history(quick_url, store_name):
    explore(quick_url, examples=15 if store_name == "sqlite" else 4, machine=LimitedCluster)


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    ("limit", "broken", "complaint"),
    [
        (ONE, (Usage, "room", lambda *_: 9), "no free slot"),
        (RATE, (Usage, "_starts_within", lambda *_: []), "above the rate"),
        (ONE, (Usage, "room", lambda *_: 0), "waiting"),
    ],
)
def test_the_checks_catch_a_broken_limit(quick_url, monkeypatch, limit, broken, complaint):
    monkeypatch.setattr(*broken)
    cluster = LimitedCluster(quick_url)
    cluster.first_engine(limit)
    cluster.advance(1)
    cluster.schedule_limited(1, [0], "returns", limit, "default")
    cluster.long_job(0, 0, frozen=False, eager=True)
    with pytest.raises(AssertionError, match=complaint):
        cluster.teardown()


@pytest.mark.stores("sqlite")
def test_the_checks_catch_a_pause_that_returns_too_soon(quick_url, monkeypatch):
    monkeypatch.setattr("mistral_sched.pauses.wait_until_known", lambda *_: None)
    cluster = LimitedCluster(quick_url)
    cluster.start("default")
    cluster.schedule_limited(0, [0], "returns", None, PAUSABLE)
    cluster.pause_or_resume(None)
    cluster.work(0, "run_job")
    with pytest.raises(AssertionError, match="in a pause"):
        cluster.teardown()
