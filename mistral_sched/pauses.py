"""Waits until the whole cluster knows that a queue is paused."""

from __future__ import annotations

import contextlib
import json

from mistral_sched.config.settings import Settings
from mistral_sched.controls import QUEUE_NAME, QUEUE_RULE
from mistral_sched.errors import InvalidJob, SchedulerError
from mistral_sched.records import Node, Note
from mistral_sched.stores.base import Store

_FIRST_WAIT, _MAX_WAIT = 0.005, 0.1
_MAX_NAMED = 5


def check_queue(name: object) -> str:
    if not (isinstance(name, str) and QUEUE_NAME.fullmatch(name)):
        raise InvalidJob(f"the name of a queue is {QUEUE_RULE}")
    return str.__str__(name)


def wait_until_known(store: Store, settings: Settings, queue: str, pause: Note, me: str) -> None:
    """Each process reports the pauses that it obeys.

    One that has been silent for `engine_timeout` starts no job before it has read them.
    """
    clock, wait = store.clock, _FIRST_WAIT
    # Long enough for a node that dies just after its next heartbeat to count as silent.
    patience = settings.engine_timeout + 2 * settings.heartbeat_interval
    give_up_at = clock.local.monotonic() + patience
    while True:
        is_last_look = clock.local.monotonic() >= give_up_at
        nodes = store.registry.nodes()
        clock.sync(settings.engine_timeout)
        since = clock.earliest() - settings.engine_timeout
        live = [node for node in nodes if node.heartbeat_at > since and node.id != me]
        # Celery's workers run the jobs of any queue.
        concerned = [
            n for n in live if not n.stopping and (queue in n.queues or n.role == "worker")
        ]
        unaware = [node.name for node in concerned if not _obeys(node, pause)]
        # Once somebody has resumed the queue, no node will ever report this pause.
        if not unaware or (stored := store._require_admission().note(pause.name)) is None:
            return
        pause = stored
        if is_last_look:
            raise SchedulerError(
                f"the pause of {queue} is stored, but after {patience:g} s these nodes have not "
                f"confirmed it, and may still start its jobs: {', '.join(unaware[:_MAX_NAMED])}. "
                "Stop or upgrade them, then pause the queue again"
            )
        clock.local.sleep(wait)
        wait = min(2 * wait, _MAX_WAIT)


def _obeys(node: Node, pause: Note) -> bool:
    """False for a node that has yet to report, and for a version that knows no pauses."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return pause.version in json.loads(node.report or "")["pauses"]
    return False
