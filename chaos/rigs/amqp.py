"""Engines that send their jobs to workers, through a RabbitMQ of the run's own."""

from __future__ import annotations

from functools import partial

from chaos.rigs.base import Rig
from chaos.rigs.sql import sql_store
from mistral_sched import create_scheduler
from tests.support.rabbitmq import RabbitMQ
from tests.support.servers import MariaDB

WORKERS = 3


def amqp_workers(rig: Rig) -> None:
    """On MariaDB, so that hints go through the broker too."""
    sql_store(MariaDB, rig)
    broker = rig.enter_context(RabbitMQ())
    rig.services.append(broker)
    rig.options |= {
        "executor": "amqp",
        "transport_url": broker.transport_url,
        "broker_timeout": 2,
        "resend_after": 1,
    }
    rig.routed.append("transport_url")
    rig.helpers += WORKERS * [partial(create_scheduler, role="worker")]
