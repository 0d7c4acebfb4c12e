"""A throwaway Galera cluster of MariaDB nodes."""

import contextlib
import re
import tempfile
from pathlib import Path

import pymysql
import sqlalchemy as sa

from tests.support.balancer import Balancer
from tests.support.servers import (
    PATIENCE,
    MariaDB,
    ServerMissingError,
    Throwaway,
    _free_port,
    connect,
    copy_data,
    fresh_database,
)
from tests.support.waiting import wait_until

PROVIDER = Path("/usr/lib/galera/libgalera_smm.so")
CHECK_TIMEOUT = 3
_STATUS = (
    "wsrep_cluster_size",
    "wsrep_cluster_status",
    "wsrep_last_committed",
    "wsrep_local_state_comment",
)


class GaleraNode(MariaDB):
    """It joins its running peers when it starts. With none, it founds the cluster."""

    package = "galera-4"

    def __init__(self, provider_options, **options):
        super().__init__(**options)
        self.address = ("127.0.0.1", self.port)
        self.group_address = f"127.0.0.1:{_free_port()}"
        self.peers = []
        provider_options = {
            "gmcast.listen_addr": f"tcp://{self.group_address}",
            "ist.recv_addr": f"127.0.0.1:{_free_port()}",
            "ist.recv_bind": "127.0.0.1",
            "gcache.size": "64M",
            "pc.recovery": "false",
            **provider_options,
        }
        self.settings = {
            "wsrep_on": "ON",
            "wsrep_provider": PROVIDER,
            "wsrep_provider_options": ";".join(f"{k}={v}" for k, v in provider_options.items()),
            "wsrep_node_name": f"node{self.port}",
            "wsrep_node_address": self.group_address,
            "wsrep_sst_receive_address": f"127.0.0.1:{_free_port()}",
            "binlog_format": "ROW",
            "innodb_autoinc_lock_mode": 2,
            **self.settings,
        }

    def start(self):
        """Return once the node has caught up with the cluster."""
        if not PROVIDER.exists():
            raise ServerMissingError(f"{PROVIDER} is not installed")
        if not self.running:
            self.wait_until_expelled()
        super().start()
        wait_until(self.is_synced, PATIENCE, self.log)

    def url_of(self, url):
        """The URL of the same database as `url`, on this node alone."""
        return sa.make_url(url).set(port=self.port).render_as_string(hide_password=False)

    def is_synced(self):
        """Whether it answers in time, is in the majority, and has caught up."""
        return self.status().get("wsrep_local_state_comment") == "Synced"

    def status(self):
        """Galera's chief status variables, or none if the node does not answer in time."""
        with contextlib.suppress(pymysql.Error):
            return dict(self.ask("SHOW STATUS WHERE variable_name IN %s", _STATUS))
        return {}

    def ask(self, statement, *values):
        """With the bare driver: an Engine cannot connect to a node that is out of the majority."""
        address = {"host": "127.0.0.1", "port": self.port, "user": "root"}
        limits = {"connect_timeout": CHECK_TIMEOUT, "read_timeout": CHECK_TIMEOUT}
        with pymysql.connect(**address, **limits, ssl_disabled=True, autocommit=None) as connection:
            cursor = connection.cursor()
            cursor.execute(statement, values)
            return cursor.fetchall()

    def wait_until_expelled(self):
        """For a node that is down or frozen. To come back in mid-vote can cost the majority."""
        peers = [peer for peer in self.peers if peer.running]

        def expelled():
            return all(peer.status().get("wsrep_cluster_size") == str(len(peers)) for peer in peers)

        wait_until(expelled, PATIENCE, "the other nodes to expel this one")

    def position(self):
        """The cluster's id, and the number of the last write that this stopped node holds."""
        state = self.directory / "data/grastate.dat"
        saved = re.search(r"uuid: +(\S+)\nseqno: +(\d+)", state.read_text())
        if not saved:  # After a crash only InnoDB knows.
            self.kill()
            recover = ["--wsrep_recover", "--wsrep_cluster_address=gcomm://"]
            self._run([*super()._serve_command(), *recover])
            saved = re.search(r"Recovered position: (\S+):(-?\d+)", self.log())
        return saved[1], int(saved[2])

    def copy_data_from(self, stopped_node):
        self.directory = Path(tempfile.mkdtemp(prefix="mistral-sched-"))
        copy_data(stopped_node.directory / "data", self.directory / "data")

    def _serve_command(self):
        peers = ",".join(peer.group_address for peer in self.peers if peer.running)
        command = [*super()._serve_command(), f"--wsrep_cluster_address=gcomm://{peers}"]
        state = self.directory / "data/grastate.dat"
        if state.exists():
            # Knowing where it stopped, it asks for the missing writes and not for a whole copy.
            command.append("--wsrep_start_position={}:{}".format(*self.position()))
            if not peers:
                state.write_text(state.read_text().replace("bootstrap: 0", "bootstrap: 1"))
        return command

    def _storage_options(self):
        return [*super()._storage_options(), "--innodb_log_file_size=16M"]


class GaleraCluster(Throwaway):
    """Connections to `url` are spread over the healthy nodes; each node has a `url` of its own.

    `provider_options` are Galera's, and the other options those of a `Server`.
    """

    package = GaleraNode.package

    def __init__(self, size=3, provider_options=None, **options):
        self.nodes = [GaleraNode(provider_options or {}, **options) for _ in range(size)]
        for node in self.nodes:
            node.peers = [peer for peer in self.nodes if peer is not node]
        self.url = None
        self._balancer = None

    def start(self):
        """Start the nodes that are not running, and wait until all are in use."""
        first, *others = order = self.nodes
        if first.directory is None:
            first.start()
            first.stop()
            for node in others:
                node.copy_data_from(first)
        elif not any(node.running for node in self.nodes):
            order = sorted(self.nodes, key=GaleraNode.position, reverse=True)
        else:
            for node in self.nodes:
                if not node.running:  # Until then the others' status may be out of date.
                    node.wait_until_expelled()
            self._restore_majority()
        for node in order:
            node.start()
        if self._balancer is None:
            self._balancer = Balancer(self.nodes, spread=True)
            self.url = self._balancer.proxy(first.url).url
        wait_until(self._is_whole, PATIENCE, lambda: [node.status() for node in self.nodes])

    def stop(self):
        for node in self.nodes:
            node.stop()

    def kill(self):
        for node in self.nodes:
            node.kill()

    def restart(self):
        self.stop()
        self.start()

    def freeze(self):
        for node in self.nodes:
            node.freeze()

    def thaw(self):
        for node in self.nodes:
            node.thaw()

    def close(self):
        for node in self.nodes:
            node.close()
        if self._balancer is not None:
            self._balancer.close()
            self._balancer = None

    @contextlib.contextmanager
    def database(self):
        """Give the URL of a fresh database. Afterwards every node is running again."""
        with fresh_database(self.url, before_drop=self._revive) as url:
            self.catch_up()
            yield url

    def catch_up(self):
        """Wait until each running node has applied every write so far."""
        for node in self.nodes:
            if node.running:
                with connect(with_fresh_reads(node.url)) as connection:
                    connection.exec_driver_sql("SELECT count(*) FROM mysql.db")

    def _is_whole(self):
        # A node that has just thawed may not know yet that it was expelled. Its peers do.
        size = len(self.nodes)
        agreed = all(node.status().get("wsrep_cluster_size") == str(size) for node in self.nodes)
        return (
            agreed
            and all(map(GaleraNode.is_synced, self.nodes))
            and len(self._balancer.healthy) == size
        )

    def _restore_majority(self):
        """If the running nodes stay without one, have the most advanced lead, as operators do."""

        def have_majority():
            states = [node.status().get("wsrep_cluster_status") for node in running]
            return 2 * states.count("Primary") > len(running)

        running = [node for node in self.nodes if node.running]
        try:
            wait_until(have_majority, 20)
        except AssertionError:
            best = max(running, key=lambda node: int(node.status()["wsrep_last_committed"]))
            best.ask("SET GLOBAL wsrep_provider_options = 'pc.bootstrap=true'")

    def _revive(self):
        self.thaw()
        self.start()


def with_fresh_reads(url):
    """For a test's own queries: the URL of sessions that see every node's earlier commits."""
    url = sa.make_url(url).update_query_dict({"init_command": "SET wsrep_sync_wait = 7"})
    return url.render_as_string(hide_password=False)


@contextlib.contextmanager
def seeing_every_commit(connection):
    """The same for a while, on any database. Left on, it would do the scheduler's work for it."""
    on_mariadb = getattr(connection.dialect, "is_mariadb", False)
    if on_mariadb:
        connection.exec_driver_sql("SET @before = @@wsrep_sync_wait, wsrep_sync_wait = 7")
    yield
    if on_mariadb:
        connection.exec_driver_sql("SET wsrep_sync_wait = @before")
