"""SQLite's pipes let other green threads run."""

import contextlib
from types import SimpleNamespace

import eventlet
import pytest

from mistral_sched import StoreUnavailable
from mistral_sched.stores.sessions import Hint
from mistral_sched.stores.sql.dialects import dialect_for

pytestmark = pytest.mark.eventlet


def test_no_wait_on_a_pipe_blocks_the_hub(tmp_path):
    (tmp_path / "jobs.db").touch()
    dialect = dialect_for(f"sqlite:///{tmp_path}/jobs.db", 60)
    notifier = dialect.notifier(None)
    sessions = notifier.listen(), dialect.session_locks(), dialect.session_locks()
    listener, holder, watcher = sessions
    with contextlib.ExitStack() as stack:
        for session in sessions:
            stack.callback(session.close)
        listener.receive()
        holder.take("a")
        receiving = eventlet.spawn(listener.receive)
        keeping = eventlet.spawn(pytest.raises, StoreUnavailable, holder.keep)
        watching = eventlet.spawn(watcher.wait_for_release, "a")
        eventlet.sleep(0)

        notifier.send(Hint.JOBS)
        assert receiving.wait() == {Hint.JOBS}
        for _ in range(100):  # more than the pipe holds
            notifier.send(SimpleNamespace(value="x" * 2000))
        holder.interrupt()
        keeping.wait()
        holder.close()
        assert watching.wait()
