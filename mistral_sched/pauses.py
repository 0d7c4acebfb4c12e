"""Pauses a queue, and waits until the whole cluster knows."""

from __future__ import annotations

import contextlib
import json

from mistral_sched.config.settings import Settings
from mistral_sched.errors import SchedulerError
from mistral_sched.records import Node, PausedQueue, new_ids
from mistral_sched.stores.base import Changes, Store, View

_FIRST_WAIT, _MAX_WAIT = 0.005, 0.1
_MAX_NAMED = 5


def set_paused(store: Store, queue: str, *, paused: bool) -> None:
    """A queue that is paused already keeps its `pause_id`, which nodes may have confirmed."""

    def plan(view: View) -> Changes:
        stored = view.read(PausedQueue, [queue])
        if not paused:
            return Changes(delete=[*stored])
        return Changes() if stored else Changes(put=[PausedQueue(queue, new_ids(1)[0])])

    store.decide([f"queue/{queue}"], plan)


def wait_until_known(store: Store, settings: Settings, queue: str, me: str | None) -> None:
    """Each node reports the pauses that it obeys.

    One that has been silent for `engine_timeout` starts no job before it has read them.
    """
    clock, wait = store.clock, _FIRST_WAIT
    # Long enough for a node that dies just after its next heartbeat to count as silent.
    patience = settings.engine_timeout + 2 * settings.heartbeat_interval
    give_up_at = clock.local.monotonic() + patience
    # Once somebody has resumed the queue, no node will ever report this pause.
    while stored := store.read(PausedQueue, [queue]):
        is_last_look = clock.local.monotonic() >= give_up_at
        nodes = store.nodes()
        clock.sync(settings.engine_timeout)
        since = clock.earliest() - settings.engine_timeout
        live = [node for node in nodes if node.heartbeat_at > since and node.id != me]
        unaware = [node.name for node in live if _may_start_jobs(node, *stored)]
        if not unaware:
            return
        if is_last_look:
            raise SchedulerError(
                f"the pause of {queue} is stored, but after {patience:g} s these nodes have not "
                f"confirmed it, and may still start its jobs: {', '.join(unaware[:_MAX_NAMED])}. "
                "Stop or upgrade them, then pause the queue again"
            )
        clock.local.sleep(wait)
        wait = min(2 * wait, _MAX_WAIT)


def _may_start_jobs(node: Node, pause: PausedQueue) -> bool:
    # Celery's workers run the jobs of any queue.
    if node.stopping or not (pause.name in node.queues or node.role == "worker"):
        return False
    with contextlib.suppress(ValueError, TypeError, KeyError):  # it has yet to report
        return pause.pause_id not in json.loads(node.report or "")["pauses"]
    return True
