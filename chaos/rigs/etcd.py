"""A cluster of three etcd members as the store. Faults strike whichever one leads."""

from __future__ import annotations

from base64 import b64decode

from chaos.rigs.base import Rig
from tests.support.etcd import Etcd, EtcdCluster, EtcdProxy


class Leader:
    def __init__(self, cluster: EtcdCluster) -> None:
        self._cluster = cluster

    def start(self) -> None:
        self._cluster.start()

    def stop(self) -> None:
        self._cluster.leader().stop()

    def kill(self) -> None:
        self._cluster.leader().kill()


def all_keys(member: Etcd) -> list[str]:
    everything = {"key": "AA==", "range_end": "AA=="}  # a zero byte, in base64
    found = member.post("kv/range", keys_only=True, **everything).get("kvs", ())
    return [b64decode(item["key"]).decode() for item in found]


def etcd_store(rig: Rig) -> None:
    # Compactions come often, so that some fall in the middle of a read.
    compaction = {"auto-compaction-mode": "periodic", "auto-compaction-retention": "5s"}
    cluster = rig.enter_context(EtcdCluster(settings=compaction))
    rig.url = cluster.url
    rig.etcd_keys = lambda: all_keys(cluster.leader())
    rig.store_proxy = EtcdProxy
    rig.services.append(Leader(cluster))
    rig.spared.add("skew")  # etcd has no clock, so the hosts' must agree
