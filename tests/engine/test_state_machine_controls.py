"""The same histories, with retries, cancels, moves, merges, serial jobs and a schedule as well."""

import collections

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule

from mistral_sched import Retry, SchedulerJob, current_job
from mistral_sched.rules import keys
from tests.engine.test_state_machine import EFFORT, PICK, Cluster, explore, job, quick_url, running  # noqa: F401

# ruff: noqa: F811

DELAYS = st.sampled_from([0, 0, 7, 100])
RETRY = Retry(attempts=2, delay=7)


def tick():
    machine, job_id = running[-1], current_job().id
    if stored := machine.client.get(job_id):
        machine.ticks[round(stored.run_at.timestamp(), 3)].add(job_id)


class ControlledCluster(Cluster):
    def __init__(self, url):
        super().__init__(url)
        self.serial_key = {}
        self.in_progress = []
        self.retry_at = {}
        self.last_attempt = {}
        self.started_attempts = set()
        self.ticks = collections.defaultdict(set)
        self.wrongs = []

    def run(self, number):
        key, now = self.serial_key.get(number), self.clock.time()
        undisturbed = [n for n in self.in_progress if n not in self.may_repeat]
        if key and key in map(self.serial_key.get, undisturbed):
            self.wrongs.append(f"{number} ran beside a job with its key")
        if now < self.retry_at.get(number, 0) and number not in self.may_repeat:
            self.wrongs.append(f"{number} was retried early")
        if current_job().attempt > self.last_attempt.get(number, float("inf")):
            self.wrongs.append(f"{number} started again after a cancel")
        self.retry_at[number] = now + RETRY.delay
        self.started_attempts.add((number, current_job().attempt))
        self.in_progress.append(number)
        try:
            super().run(number)
        finally:
            self.in_progress.pop()

    def scheduler(self, pick):
        """A client, or else an engine that takes controls."""
        able = [engine.scheduler for engine in self.engines if engine.membership]
        return able[pick % len(able)] if able and pick is not None else self.client

    def drop(self, number):
        self.due[number] = float("inf")
        self.may_vanish.add(number)

    @rule(
        pick=st.none() | PICK,
        delays=st.lists(DELAYS, min_size=1, max_size=3),
        behaviour=st.sampled_from(["returns", "writes", "raises"]),
        key=st.sampled_from("aab"),
        if_waiting=st.sampled_from(["add", "add", "skip", "replace"]),
        serial=st.booleans(),
        priority=st.sampled_from([0, 9]),
    )
    def schedule_controlled(self, pick, delays, behaviour, key, if_waiting, serial, priority):
        controls = {"if_waiting": if_waiting, "serial": serial, "priority": priority}
        for delay in delays:
            number, waiting = len(self.behaviour), self.stored("waiting", key)
            self.behaviour[number] = behaviour
            new = SchedulerJob(
                delay, None, job, {"number": number}, key=key, retry=RETRY, **controls
            )
            self.scheduler(pick).schedule(new)
            if if_waiting == "skip" and waiting.keys() - self.last_attempt.keys():
                continue
            for replaced in waiting if if_waiting == "replace" else ():
                self.drop(replaced)
            self.due[number] = self.clock.time() + delay
            self.attempts[number] = RETRY.attempts if behaviour == "raises" else 1
            self.serial_key[number] = serial and key

    @rule(pick=st.none() | PICK, which=st.integers(0, 9), delay=st.none() | DELAYS)
    def cancel_or_move(self, pick, which, delay):
        if not (stored := list(self.stored().items())):
            return
        number, chosen = stored[which % len(stored)]
        waits = chosen.state == "waiting"
        if delay is None:
            scheduler = self.scheduler(pick)
            cancelled = scheduler.cancel(chosen.id)
            if cancelled != waits:  # an engine may cancel a capture that it has not started
                assert chosen.state == "running"
                assert scheduler is not self.client
                assert (number, chosen.attempt) not in self.started_attempts
            if cancelled:
                self.drop(number)
            elif chosen.owner:  # the legacy scheduler's run on
                self.last_attempt[number] = chosen.attempt
                self.may_vanish.add(number)
        elif self.scheduler(pick).reschedule(chosen.id, delay):
            assert waits
            self.due[number] = self.clock.time() + delay
            self.retry_at.pop(number, None)
        else:
            assert not waits or number in self.last_attempt

    @rule(pick=st.none() | PICK, every=st.sampled_from([None, 8, 8, 45]))
    def change_the_schedule(self, pick, every):
        if every is None:
            self.scheduler(pick).remove_recurring("n")
        else:
            self.scheduler(pick).add_recurring("n", SchedulerJob(func_name=tick), every=every)

    @invariant()
    def controls_hold(self):
        assert self.wrongs == []
        assert all(len(runs) == 1 for runs in self.ticks.values())
        stored = self.stored()
        assert [n for n in stored if self.due[n] == float("inf")] == []
        turns = [
            j.key for j in stored.values() if j.serial and j.state != "failed" and not j.blocked
        ]
        assert len(turns) == len(set(turns)), "two jobs have the turn of one key"

    def finish(self):
        if not any(engine.membership for engine in self.engines):
            self.start("default")
        if self.client.list_recurring():
            self.pass_time(120, self.engines)
            self.settle_down()
            (schedule,) = self.client.list_recurring()
            assert schedule.next_run_at.timestamp() > self.clock.time() - 10, "it has stopped"
            self.client.remove_recurring("n")
        super().finish()
        self.controls_hold()
        for number, failed in self.stored().items():
            if number in self.attempts and number not in self.may_vanish:
                assert failed.failures == RETRY.attempts


@pytest.mark.timeout(600 * EFFORT)
@pytest.mark.slow
@pytest.mark.any_store
def test_controls_hold_in_any_history(quick_url, store_name):
    explore(quick_url, examples=20 if store_name == "sqlite" else 5, machine=ControlledCluster)


@pytest.mark.stores("sqlite")
def test_the_checks_catch_a_turn_that_is_never_passed_on(quick_url, monkeypatch):
    cluster = ControlledCluster(quick_url)
    cluster.schedule_controlled(None, [0, 0], "returns", "a", "add", serial=True, priority=0)
    monkeypatch.setattr(keys, "settle", lambda *_: keys.Verdict({}, {}))
    with pytest.raises(AssertionError, match="waiting"):
        cluster.teardown()


@pytest.mark.stores("sqlite")
def test_the_checks_let_an_engine_cancel_a_job_that_it_has_not_started(quick_url):
    cluster = ControlledCluster(quick_url)
    cluster.start("default")
    cluster.schedule_controlled(0, [0], "returns", "a", "add", serial=False, priority=0)
    cluster.work(0, "find_work")
    assert list(cluster.stored("running")) == [0]
    cluster.cancel_or_move(0, 0, None)
    assert not cluster.stored()
    cluster.teardown()
