"""SQLite's pipes let other green threads run."""

import contextlib

import eventlet
import pytest

from mistral_sched import StoreUnavailable
from mistral_sched.stores.lines import Hint
from mistral_sched.stores.sql.dialects import dialect_for

pytestmark = pytest.mark.eventlet


def test_no_wait_on_a_pipe_blocks_the_hub(tmp_path):
    (tmp_path / "jobs.db").touch()
    dialect = dialect_for(f"sqlite:///{tmp_path}/jobs.db", 60)
    lines = dialect.hint_line(dialect), dialect.lock_line(dialect), dialect.lock_line(dialect)
    listener, holder, watcher = lines
    with contextlib.ExitStack() as stack:
        for line in lines:
            stack.callback(line.close)
        listener.receive()
        holder.take("a")
        receiving = eventlet.spawn(listener.receive)
        keeping = eventlet.spawn(pytest.raises, StoreUnavailable, holder.keep)
        watching = eventlet.spawn(watcher.wait_for_release, "a")
        eventlet.sleep(0)

        dialect.announce(Hint.JOBS.value, None)
        assert receiving.wait() == {Hint.JOBS}
        for _ in range(100):  # more than the pipe holds
            dialect.announce("x" * 2000, None)
        holder.interrupt()
        keeping.wait()
        holder.close()
        assert watching.wait()
