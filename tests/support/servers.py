"""Throwaway database servers, started from the installed binaries, and throwaway databases."""

import contextlib
import fcntl
import functools
import glob
import importlib.util
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import sqlalchemy as sa

from tests.support.guard import signal_descendants
from tests.support.waiting import wait_until

GUARD = Path(__file__).with_name("guard.py")
PATIENCE = 90  # Seconds for a start or a stop on a loaded machine.
PREFIX = "MISTRAL_SCHED_TEST_PREFIX"
"""Names an installation whose programs are preferred to the system's."""


class ServerMissingError(Exception):
    """The server's binaries are not installed."""


class Throwaway:
    """As a context manager, it is started on entry and removed on exit."""

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info):
        self.close()


class Server(Throwaway):
    """A server on a loopback port, with its data in a temporary directory.

    `durable` makes commits wait for the disk; without it they survive `kill()`, though not a power
    cut. `settings` are passed to the server under its own names. `templates` is a directory in
    which the first server of a kind leaves its new data, for later ones to copy.
    """

    package: str
    url_template: str
    ready_message: str
    stop_signal: signal.Signals
    kill_signal: signal.Signals

    def __init__(self, *, durable=False, settings=None, templates=None):
        self.durable = durable
        self.templates = templates
        self.settings = dict(settings or {})
        self.port = _free_port()
        self.url = self.url_template.format(port=self.port)
        self.directory = None
        self._guard = None

    @property
    def running(self):
        return self._guard is not None and self._guard.poll() is None

    def start(self):
        """Return once the server accepts connections. Port and data are the same each time."""
        if self.running:
            return
        self.kill()  # Clears up after a server that ended by itself.
        if self.directory is None:
            self._initialize()
        self._spawn(self._serve_command())
        wait_until(lambda: self.ready_message in self.log() or not self.running, PATIENCE, self.log)
        if not self.running:
            raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log()}")

    def stop(self):
        """Shut down cleanly, without waiting for clients to leave."""
        self._end(self.stop_signal)

    def kill(self):
        """End as in a crash: the next start has to recover."""
        self._end(self.kill_signal)

    def restart(self):
        self.stop()
        self.start()

    def freeze(self):
        """Stop all its processes. The kernel goes on accepting connections, and nothing answers."""
        signal_descendants(self._guard.pid, signal.SIGSTOP)

    def thaw(self):
        if self.running:
            signal_descendants(self._guard.pid, signal.SIGCONT)

    def close(self):
        """Kill the server and delete its data."""
        self.kill()
        if self.directory is not None:
            shutil.rmtree(self.directory, ignore_errors=True)
            self.directory = None

    def database(self):
        """Return a context manager giving the URL of a fresh, empty database."""
        return fresh_database(self.url, before_drop=self._revive)

    def log(self):
        """Return what the server has written since it last started."""
        return (self.directory / "log").read_text(errors="replace")

    def _revive(self):
        self.thaw()
        self.start()

    def _initialize(self):
        self.directory = Path(tempfile.mkdtemp(prefix="mistral-sched-"))
        if self.templates is None:
            self._run(self._initialize_command())
            return
        template = Path(self.templates, type(self).__name__)
        with template.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if template.exists():
                copy_data(template, self.directory / "data")
            else:
                self._run(self._initialize_command())
                unfinished = Path(tempfile.mkdtemp(dir=self.templates), "data")
                copy_data(self.directory / "data", unfinished)
                unfinished.rename(template)

    def _run(self, command):
        """Run a command to its end, under the server's account and in its directory."""
        self._spawn(command)
        if self._guard.wait(PATIENCE) != 0:
            raise RuntimeError(f"{type(self).__name__} could not be set up:\n{self.log()}")
        self.kill()

    def _spawn(self, command):
        guard = [sys.executable, "-IS", GUARD, os.getpid(), self.directory, int(self.kill_signal)]
        with (self.directory / "log").open("wb") as log:
            self._guard = subprocess.Popen(
                [str(word) for word in (*guard, *command)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Survives a signal to our process group, to clean up.
            )

    def _end(self, signal_number):
        if self._guard is not None:
            if self.running:  # eventlet's write would retry a broken pipe for ever
                with contextlib.suppress(BrokenPipeError):
                    os.write(self._guard.stdin.fileno(), bytes([signal_number]))
            self._guard.wait(PATIENCE)
            self._guard.stdin.close()
            self._guard = None


class Scratch(Server):
    """A server that needs no setting up."""

    stop_signal = signal.SIGTERM
    kill_signal = signal.SIGKILL

    def _initialize(self):
        self.directory = Path(tempfile.mkdtemp(prefix="mistral-sched-"))


class PostgreSQL(Server):
    package = "postgresql"
    url_template = "postgresql://postgres@127.0.0.1:{port}/postgres"
    ready_message = "ready to accept connections"
    stop_signal = signal.SIGINT
    kill_signal = signal.SIGQUIT  # Unlike SIGKILL, this takes the backends down too.

    def _initialize_command(self):
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C"]
        return [self._binary("initdb"), "--pgdata=data", "--no-sync", *options]

    def _serve_command(self):
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 200,
            "fsync": "on" if self.durable else "off",
            **self.settings,
        }
        return [self._binary("postgres"), "-D", "data", *_flags(settings)]

    @staticmethod
    def _binary(name):
        # Debian keeps these off PATH, in a directory for each major version.
        return _find(name, sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True))


class MariaDB(Server):
    package = "mariadb-server"
    # Unless told not to, PyMySQL spends 80 ms on a TLS context for each connection.
    url_template = "mysql+pymysql://root@127.0.0.1:{port}/mysql?ssl_disabled=true"
    ready_message = "ready for connections"
    stop_signal = signal.SIGTERM
    kill_signal = signal.SIGKILL

    def _initialize_command(self):
        return [
            _find("mariadb-install-db"),
            *self._storage_options(),
            "--auth-root-authentication-method=normal",
            "--skip-test-db",
        ]

    def _serve_command(self):
        settings = {
            "bind_address": "127.0.0.1",
            "port": self.port,
            "socket": self.directory / "socket",
            "max_connections": 200,
            "innodb_flush_log_at_trx_commit": 1 if self.durable else 2,
            **self.settings,
        }
        return [self._daemon(), *self._storage_options(), *_flags(settings)]

    @staticmethod
    def _daemon():
        return _find("mariadbd", ["/usr/sbin"])

    def _storage_options(self):
        # A starting server deletes the temporary tables it finds, so each needs its own tmpdir.
        return ["--no-defaults", f"--datadir={self.directory}/data", f"--tmpdir={self.directory}"]


class MySQL(MariaDB):
    """Oracle's server, which Debian does not package. See `--server` in conftest.py."""

    package = "mysql-server"
    ready_message = "ready for connections. Version"

    def _initialize_command(self):
        return [self._daemon(), *self._storage_options(), "--initialize-insecure"]

    def _serve_command(self):
        # The X protocol would listen on every interface, and the binary log wait for the disk.
        extra = {"mysqlx": "OFF", "sync_binlog": int(self.durable)}
        return [*super()._serve_command(), *_flags(extra)]

    @staticmethod
    def _daemon():
        path = _find("mysqld", ["/usr/sbin"])
        if b"MariaDB" in subprocess.check_output([path, "--version"]):
            raise ServerMissingError(f"MySQL is not installed: {path} is MariaDB; set {PREFIX}")
        return path


@contextlib.contextmanager
def started(server):
    """For a fixture: the server running, or else a loud skip, which under CI is a failure."""
    import pytest  # the benchmarks use this module without it

    try:
        with server:
            yield server
    except ServerMissingError as error:
        reason = f"NOT TESTED: {error} (package: {server.package})"
        if os.environ.get("CI"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


@contextlib.contextmanager
def fresh_database(server_url, before_drop=lambda: None, like=None):
    """Give the URL of a new database on a server; drop it afterwards, even if it is in use.

    `like` names a database on that server whose tables and rows it starts with.
    """
    url = sa.make_url(server_url)
    name = f"mistral_sched_test_{secrets.token_hex(6)}"
    with connect(url) as admin:
        _create_database(admin, name, like)
    try:
        yield url.set(database=name).render_as_string(hide_password=False)
    finally:
        before_drop()
        with connect(url) as admin:
            _drop_database(admin, name)


def connect(url):
    """Open an unpooled connection in autocommit mode, with whichever driver is installed."""
    url = _with_driver(url)
    return sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT").connect()


def host_engine(url, idle_in_transaction):
    """An application's engine, whose transactions the server ends after so many idle seconds."""
    url = _with_driver(url)
    if url.get_backend_name() == "postgresql":
        args = {"options": f"-c idle_in_transaction_session_timeout={idle_in_transaction}s"}
    else:
        # Each server reads only its own comment. MySQL can only time out any idle connection.
        variable = "/*M! idle_transaction_timeout */ /*!80000 wait_timeout */"
        args = {"init_command": f"SET {variable} = {idle_in_transaction}"}
    return sa.create_engine(url, connect_args=args)


def copy_data(source, target):
    # Not shutil, which would lose the owner and fill in the sparse files.
    subprocess.run(["cp", "-a", source, target], check=True)


def _with_driver(url):
    url = sa.make_url(url)
    if url.drivername == "postgresql":
        driver = "psycopg2" if importlib.util.find_spec("psycopg2") else "psycopg"
        url = url.set(drivername=f"postgresql+{driver}")
    return url


def _create_database(admin, name, like):
    run = admin.exec_driver_sql
    if like is None:
        run(f"CREATE DATABASE {name}")
    elif admin.dialect.name == "postgresql":
        run(f"CREATE DATABASE {name} TEMPLATE {like}")
    else:
        run(f"CREATE DATABASE {name}")
        for table, kind in sorted(run(f"SHOW FULL TABLES FROM {like}"), key=lambda row: row[1]):
            if kind == "VIEW":
                definition = run(f"SHOW CREATE VIEW {like}.{table}").one()[1]
                run(definition.replace(like, name).replace("%", "%%"))
                continue
            run(f"CREATE TABLE {name}.{table} LIKE {like}.{table}")
            run(f"INSERT INTO {name}.{table} SELECT * FROM {like}.{table}")


def _drop_database(admin, name):
    if admin.dialect.name == "postgresql":
        admin.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
        return
    users = sa.text("SELECT id FROM information_schema.processlist WHERE db = :name")
    for connection_id in admin.scalars(users, {"name": name}).all():
        with contextlib.suppress(sa.exc.DBAPIError):  # It may have left by now.
            admin.exec_driver_sql(f"KILL {connection_id}")
    admin.exec_driver_sql(f"DROP DATABASE {name}")


def _flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def _find(name, directories=()):
    path = shutil.which(
        name, path=os.pathsep.join([*_preferred(), *os.get_exec_path(), *directories])
    )
    if path is None:
        raise ServerMissingError(f"{name} is not installed")
    return path


def _preferred():
    prefix = os.environ.get(PREFIX)
    return [os.path.abspath(f"{prefix}/{name}") for name in ("bin", "sbin")] if prefix else []


def _free_port():
    """Reserved until this process ends, since its server may not bind it for a while."""
    ledger, ours = _port_ledger()
    while True:
        # Below the ephemeral range, so that no client socket takes it while the server restarts.
        port = 15_000 + secrets.randbelow(15_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            fcntl.lockf(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            probe.bind(("127.0.0.1", port))
            if port not in ours:
                ours.add(port)
                return port


@functools.cache
def _port_ledger():
    """A file in which each process locks a byte for each of its ports, and this process's ports."""
    path = Path(tempfile.gettempdir(), f"mistral-sched-ports-{os.getuid()}")
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600), set()
