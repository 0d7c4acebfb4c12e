"""A cluster of three etcd members as the store. Faults strike whichever one leads."""

from __future__ import annotations

from chaos.rigs.base import Rig
from tests.support.etcd import EtcdCluster, EtcdProxy


class Leader:
    def __init__(self, cluster: EtcdCluster) -> None:
        self._cluster = cluster

    def start(self) -> None:
        self._cluster.start()

    def stop(self) -> None:
        self._cluster.leader().stop()

    def kill(self) -> None:
        self._cluster.leader().kill()


def etcd_store(rig: Rig) -> None:
    # Compactions come often, so that some fall in the middle of a read.
    compaction = {"auto-compaction-mode": "periodic", "auto-compaction-retention": "5s"}
    cluster = rig.enter_context(EtcdCluster(settings=compaction))
    rig.url = cluster.url
    rig.store_proxy = EtcdProxy
    rig.services.append(Leader(cluster))
    rig.spared.add("skew")  # etcd has no clock, so the hosts' must agree
