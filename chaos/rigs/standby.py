"""A PostgreSQL primary and a synchronous standby, both named in the URL."""

from __future__ import annotations

import math
import time

from chaos import checker, history
from chaos.rigs.base import Rig
from mistral_sched.stores.sql.migrate import upgrade
from tests.support.standby import MultiHostProxy, ReplicatedPostgreSQL


class Primary:
    def __init__(self, servers: ReplicatedPostgreSQL, rig: Rig) -> None:
        self._servers = servers
        self._rig = rig

    def kill(self) -> None:
        self._servers.primary.kill()

    def freeze(self) -> None:
        self._servers.primary.freeze()

    def fail_over(self) -> None:
        """Promote the standby, and in the end rebuild the old primary as its standby."""
        recent = history.Recent(self._rig.directory)
        engines = [pid for member in self._rig.engines if (pid := member.serving)]
        history.record("promotion", pids=engines)
        give_up_at = time.monotonic() + checker.RESUME_WITHIN + 1
        self._servers.promote()
        # To end a frozen primary any sooner would rescue an engine that is stuck on it.
        while time.monotonic() < give_up_at:
            if all(pause.seconds < math.inf for pause in checker.pauses(recent.read())):
                break
            time.sleep(0.5)
        self._servers.rebuild_standby()


def standby_store(rig: Rig) -> None:
    servers = rig.enter_context(ReplicatedPostgreSQL())
    rig.url = rig.inspection_url = rig.enter_context(servers.database())
    upgrade(rig.url)
    rig.store_proxy = MultiHostProxy
    rig.services.append(Primary(servers, rig))
    rig.offers |= {"sql", "standby"}
    rig.spared |= {"crash", "restart"}  # Here a primary that goes is replaced.
