"""`executor = amqp`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import kombu

from mistral_sched.config.settings import Settings
from mistral_sched.executors.amqp.consumer import JSON, Consumer
from mistral_sched.executors.amqp.hints import HintRelay
from mistral_sched.executors.amqp.outlet import KombuOutlet
from mistral_sched.executors.amqp.transport import connector_for
from mistral_sched.executors.broker import Outlet
from mistral_sched.executors.intake import Intake
from mistral_sched.executors.remote import RemoteDriver
from mistral_sched.loop import Loop
from mistral_sched.stores.base import Store


class AmqpDriver(RemoteDriver):
    def __init__(self, store: Store, settings: Settings) -> None:
        super().__init__(store, settings)
        self._connector = connector_for(settings)
        self._relay = HintRelay(self._connector, settings.broker_prefix)
        store.route_hints(self._relay.line, self._relay.announce)

    def outlet(self, queue: str) -> Outlet:
        declared = self._queue(queue)

        def publish(channel: Any, ids: Sequence[str]) -> None:
            # Not persistent: the store is, and a lost message is sent again.
            for job_id in ids:
                body = json.dumps({"job": job_id}).encode()
                message = channel.prepare_message(body, content_type=JSON)
                channel.basic_publish(message, "", declared.name, mandatory=True)

        return KombuOutlet(self._connector, declared, publish)

    def consumer(self, queue: str, intake: Intake) -> Loop:
        return Consumer(self._connector, self._queue(queue), intake)

    def close(self) -> None:
        self._relay.close()

    def _queue(self, queue: str) -> Any:
        kind = {"x-queue-type": "quorum"} if self.settings.quorum_queues else None
        return kombu.Queue(f"{self.settings.broker_prefix}.{queue}", queue_arguments=kind)
