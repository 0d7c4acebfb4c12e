"""What the engines run on. Each entry adds its servers, options and helpers to an empty rig."""

from collections.abc import Callable
from functools import partial

from chaos.rigs.amqp import amqp_workers
from chaos.rigs.base import Rig
from chaos.rigs.etcd import etcd_store
from chaos.rigs.galera import galera_store
from chaos.rigs.kubernetes import kubernetes_pods
from chaos.rigs.sql import sql_store, with_executor
from chaos.rigs.standby import standby_store
from tests.support.servers import MariaDB, PostgreSQL

RIGS: dict[str, Callable[[Rig], None]] = {
    "postgresql": partial(sql_store, PostgreSQL),
    "mariadb": partial(sql_store, MariaDB),
    "etcd": etcd_store,
    "amqp": amqp_workers,
    "process": partial(with_executor, "process"),
    "asyncio": partial(with_executor, "asyncio"),
    "galera-one-node": partial(galera_store, spread=False),
    "galera-spread": partial(galera_store, spread=True),
    "standby": standby_store,
    "kubernetes": kubernetes_pods,
}
