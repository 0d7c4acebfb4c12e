"""A stream of hints costs few statements, and its last jobs are heard of all the same."""

import contextlib

import pytest

from mistral_sched.records import Node
from mistral_sched.stores.sessions import Hint
from mistral_sched.stores.sql.dialects import postgresql_sessions
from tests.support.manual import ManualClock
from tests.support.rows import statements

pytestmark = pytest.mark.stores("postgresql")


@pytest.fixture
def session(store, monkeypatch):
    monkeypatch.setattr(postgresql_sessions, "time", ManualClock())
    store.nodes()  # so that it is connected
    with contextlib.closing(store.notifier.listen()) as session:
        session.receive()
        yield session


def send_stream(store, count, gap):
    """Return the notifier that was given the hints, and how many statements it sent."""
    notifier = store._dialect.notifier(store._db.for_caller)
    with statements() as seen:
        for _ in range(count):
            postgresql_sessions.time.sleep(gap)
            notifier.send(Hint.ARRIVED)
    return notifier, len(seen)


def test_a_lone_hint_is_reported_once(store, session):
    for hint in (Hint.ARRIVED, Hint.CANCEL):
        store.notifier.send(hint)
        assert session.receive() == {hint}


def test_a_streams_hint_is_reported_again_for_those_that_were_not_sent(store, session):
    store.notifier.send(Hint.ARRIVED)
    session.receive()
    with statements() as seen:
        for _ in range(100):
            store.notifier.send(Hint.ARRIVED)

    assert len(seen) == 1
    assert [session.receive(), session.receive()] == [{Hint.ARRIVED}] * 2


def test_a_dense_stream_has_longer_gaps_and_its_end_is_still_reported(store, session):
    notifier, sent = send_stream(store, 2000, gap=0.0005)
    assert 100 < sent < 150

    notifier.send(Hint.CANCEL)
    reported_at, has_ended = [], False
    while not has_ended or session._again:  # the stream may arrive in several parts
        hints = session.receive()
        has_ended |= Hint.CANCEL in hints
        reported_at += [postgresql_sessions.time.monotonic()] * (Hint.ARRIVED in hints)
    assert reported_at[-1] - reported_at[-2] > 0.007


def test_a_stream_that_is_not_dense_keeps_its_short_gaps(store, session):
    _, sent = send_stream(store, 500, gap=0.0021)
    assert sent > 450


def test_a_heartbeat_says_how_long_the_server_searched(store):
    store.register(node := Node("me", "host"))

    assert 0 < store.heartbeat(node, 10).search_took < store._db.timeout
