"""Three Galera nodes behind a load balancer. Faults strike the node that has served longest."""

from __future__ import annotations

import time

from chaos.rigs.base import Rig
from mistral_sched.stores.sql.migrate import upgrade
from tests.support.balancer import Balancer
from tests.support.galera import GaleraCluster, GaleraNode, with_fresh_reads
from tests.support.servers import PATIENCE
from tests.support.waiting import wait_until

# Short, so that some frozen nodes are expelled, and others come back in time.
_TIMEOUTS = {"evs.suspect_timeout": "PT3S"}
_BRIEF = 1.5


class OldestNode:
    """When one node has all the connections, it is this one."""

    def __init__(self, cluster: GaleraCluster, balancer: Balancer) -> None:
        self._cluster = cluster
        self._balancer = balancer

    def start(self) -> None:
        self._cluster.start()

    def stop(self) -> None:
        self._node().stop()

    def kill(self) -> None:
        self._node().kill()

    def hang(self, seconds: float) -> None:
        """A long freeze lasts until the node is expelled, so that it never ends in mid-vote."""
        node = self._node()
        node.freeze()
        time.sleep(seconds)
        if seconds > _BRIEF:
            node.wait_until_expelled()
        node.thaw()
        self._cluster.start()

    def _node(self) -> GaleraNode:
        nodes = self._cluster.nodes
        wait_until(lambda: len(self._balancer.healthy) == len(nodes), PATIENCE, "all nodes")
        return self._balancer.healthy[0]


def galera_store(rig: Rig, spread: bool) -> None:
    cluster = rig.enter_context(GaleraCluster(provider_options=_TIMEOUTS))
    rig.url = rig.enter_context(cluster.database())
    rig.inspection_url = with_fresh_reads(rig.url)
    upgrade(rig.url)
    balancer = rig.enter_context(Balancer(cluster.nodes, spread=spread))
    rig.store_proxy = balancer.proxy
    rig.services.append(OldestNode(cluster, balancer))
    rig.offers |= {"sql", "galera"}
