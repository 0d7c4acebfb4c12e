"""A SQL server of the run's own as the store."""

from __future__ import annotations

from chaos.rigs.base import Rig
from mistral_sched.stores.sql.migrate import upgrade
from tests.support.servers import Server


def sql_store(server_type: type[Server], rig: Rig) -> None:
    server = rig.enter_context(server_type())
    rig.url = rig.inspection_url = rig.enter_context(server.database())
    upgrade(rig.url)
    rig.services.append(server)
    rig.offers.add("sql")
