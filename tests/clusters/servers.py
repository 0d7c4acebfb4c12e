"""Deployments on which a session's locks mean nothing."""

import signal
import tempfile
from pathlib import Path

import sqlalchemy as sa

from tests.support.servers import MariaDB, Server, ServerMissingError, _find, _free_port
from tests.support.waiting import wait_until

GALERA = Path("/usr/lib/galera/libgalera_smm.so")


class PgBouncer(Server):
    """In transaction mode, with fewer connections to the database at `url` than an engine opens."""

    url_template = ""
    ready_message = "process up"
    stop_signal = kill_signal = signal.SIGKILL

    def __init__(self, url):
        super().__init__()
        self._target = target = sa.make_url(url)
        self.url = target.set(host="127.0.0.1", port=self.port).render_as_string(False)

    def _initialize(self):
        self.directory = Path(tempfile.mkdtemp(prefix="mistral-sched-"))
        target = self._target
        password = f"password={target.password}" if target.password else ""
        lines = [
            "[databases]",
            f"* = host={target.host} port={target.port or 5432} user={target.username} {password}",
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            f"listen_port = {self.port}",
            "unix_socket_dir =",
            "auth_type = any",
            "pool_mode = transaction",
            "default_pool_size = 3",
            "server_round_robin = 1",
        ]
        (self.directory / "pgbouncer.ini").write_text("\n".join(lines))

    def _serve_command(self):
        return [_find("pgbouncer", ["/usr/sbin"]), "pgbouncer.ini"]


class Galera(MariaDB):
    """A cluster of one node."""

    ready_message = "Synchronized with group"

    def __init__(self):
        if not GALERA.exists():
            raise ServerMissingError(f"{GALERA} is not installed")
        address = f"127.0.0.1:{_free_port()}"
        settings = {
            "wsrep_on": "ON",
            "wsrep_provider": GALERA,
            "wsrep_provider_options": f"gmcast.listen_addr=tcp://{address};gcache.size=8M",
            "wsrep_cluster_address": "gcomm://",
            "wsrep_node_address": address,
            "binlog_format": "ROW",
        }
        super().__init__(settings=settings)

    def start(self):
        super().start()
        wait_until(lambda: MariaDB.ready_message + "." in self.log(), message=self.log)
