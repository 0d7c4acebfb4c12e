"""Waits until the whole cluster knows that a queue is paused."""

from __future__ import annotations

import contextlib
import json

from mistral_sched.config.settings import Settings
from mistral_sched.controls import QUEUE_NAME, QUEUE_RULE
from mistral_sched.errors import InvalidJob
from mistral_sched.records import Node, Note
from mistral_sched.stores.base import Store

_FIRST_WAIT, _MAX_WAIT = 0.005, 0.1


def check_queue(name: object) -> str:
    if not (isinstance(name, str) and QUEUE_NAME.fullmatch(name)):
        raise InvalidJob(f"the name of a queue is {QUEUE_RULE}")
    return str.__str__(name)


def wait_until_known(store: Store, settings: Settings, queue: str, pause: Note, me: str) -> None:
    """Each process reports the pauses that it obeys.

    One that has been silent for `engine_timeout` starts no job before it has read them.
    """
    clock, wait = store.clock, _FIRST_WAIT
    give_up_at = clock.local.monotonic() + settings.engine_timeout
    while clock.local.monotonic() < give_up_at:
        nodes = store.registry.nodes()
        clock.sync(settings.engine_timeout)
        since = clock.earliest() - settings.engine_timeout
        live = [node for node in nodes if node.heartbeat_at > since and node.id != me]
        # Celery's workers run the jobs of any queue.
        concerned = [
            n for n in live if not n.stopping and (queue in n.queues or n.role == "worker")
        ]
        if all(_obeys(node, pause) for node in concerned):
            return
        clock.local.sleep(wait)
        wait = min(2 * wait, _MAX_WAIT)


def _obeys(node: Node, pause: Note) -> bool:
    """Also true of a version that knows no pauses, since waiting would not help."""
    if node.report is None:  # it has only just registered
        return False
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return pause.version in json.loads(node.report)["pauses"]
    return True
