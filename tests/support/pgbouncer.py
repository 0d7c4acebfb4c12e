"""A pooler, behind which a session's locks mean nothing."""

import signal
import tempfile
from pathlib import Path

import sqlalchemy as sa

from tests.support.servers import Server, _find


class PgBouncer(Server):
    """In transaction mode, with fewer connections to the database at `url` than an engine opens."""

    package = "pgbouncer"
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
