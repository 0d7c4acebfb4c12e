"""Settling keys in steps, as a store with small transactions must, against a model."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mistral_sched.controls import Options, to_json
from mistral_sched.engine import holds
from mistral_sched.records import Call, Edit, Job, State, new_ids
from mistral_sched.stores.queries import Filter
from tests.support.manual import ManualClock, manual_client

CALL = Call("time.time", None, None, None, None)
ARRIVAL = st.tuples(st.sampled_from("abcde"), st.sampled_from(["add"] * 6 + ["skip", "replace"]))
BATCHES = st.lists(st.tuples(st.lists(ARRIVAL, min_size=1, max_size=12), st.booleans()), max_size=5)


def survivors(jobs, rules):
    waiting = {}
    for job, if_waiting in zip(jobs, rules, strict=True):
        if if_waiting == "replace":
            waiting[job.key] = []
        if if_waiting != "skip" or not waiting.get(job.key):
            waiting.setdefault(job.key, []).append(job)
    return [
        [job.id for job in sorted(kept, key=lambda job: job.timer)] for kept in waiting.values()
    ]


@pytest.mark.any_store
@pytest.mark.parametrize("max_edits", [16, 1000])
@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(batches=BATCHES)
def test_keys_end_the_same_in_steps_of_any_size(url, max_edits, batches):
    store, jobs, rules = manual_client(url, ManualClock()).store, [], []
    store.max_edits = min(store.max_edits, max_edits)
    store.change([Edit(job, None) for job in store.find(Filter(), None).jobs])
    for arrivals, in_a_transaction in batches:
        new = [
            Job(
                job_id, 1000 - len(jobs), *CALL, key, to_json(Options(if_waiting=rule)), serial=True
            )
            for job_id, (key, rule) in zip(new_ids(len(arrivals)), arrivals, strict=True)
        ]
        new = [job.changed({"state": State.HELD_NEW}) for job in new]
        if in_a_transaction:
            store.insert(new)
        else:
            holds.insert_keyed(store, new)
        jobs += new
        rules += [rule for _, rule in arrivals]
    holds.release_after(store, jobs)

    stored = {job.id: job.state for job in store.find(Filter(), None).jobs}
    store.close()
    assert stored == {
        job_id: State.HELD_KEY if place else State.READY
        for ids in survivors(jobs, rules)
        for place, job_id in enumerate(ids)
    }
