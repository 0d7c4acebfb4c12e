"""A SQL server of the run's own as the store."""

from __future__ import annotations

from chaos.rigs.base import Rig
from mistral_sched.stores.sql.migrate import upgrade
from tests.support.servers import PostgreSQL, Server


def with_executor(executor: str, rig: Rig) -> None:
    sql_store(PostgreSQL, rig)
    rig.options |= {"executor": executor, "kill_grace": 1}
    rig.offers.add(executor)
    if executor == "process":
        rig.options["in_memory_workers"] = 3  # each takes a second of CPU to start


def sql_store(server_type: type[Server], rig: Rig) -> None:
    server = rig.enter_context(server_type())
    rig.url = rig.inspection_url = rig.enter_context(server.database())
    upgrade(rig.url)
    rig.services.append(server)
    rig.offers.add("sql")
