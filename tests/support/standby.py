"""A throwaway PostgreSQL primary with a synchronous standby, and failover between them."""

import contextlib

import sqlalchemy as sa

from tests.support.proxy import Proxy, ProxyGroup
from tests.support.servers import PATIENCE, PostgreSQL, Throwaway, connect, fresh_database
from tests.support.waiting import wait_until


class Replica(PostgreSQL):
    """A server that can be either the primary or the standby."""

    def __init__(self, **options):
        super().__init__(**options)
        self.settings.setdefault("wal_keep_size", "128MB")
        self._source = None

    def follow(self, primary):
        """Discard this server's data, and start it as a standby of `primary`."""
        self.close()
        self._source = primary
        self.ready_message = "ready to accept read"
        self.start()

    def promote(self):
        self.wait_for_standby(False)  # The backup brought the primary's setting along.
        assert self.ask(f"SELECT pg_promote(true, {PATIENCE})"), self.log()
        self.ready_message = PostgreSQL.ready_message

    def wait_for_standby(self, waits):
        """Set whether a commit is acknowledged only once a standby has it."""
        names = "*" if waits else ""
        self.ask(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
        self.ask("SELECT pg_reload_conf()")
        wait_until(lambda: self.ask("SHOW synchronous_standby_names") == names, PATIENCE, self.log)

    def ask(self, statement):
        with connect(self.url) as connection:
            result = connection.exec_driver_sql(statement)
            return result.scalar() if result.returns_rows else None

    def url_of(self, url):
        """The URL of the same database as `url`, on this server alone."""
        return sa.make_url(self.url).set(database=sa.make_url(url).database).render_as_string()

    def _initialize_command(self):
        if self._source is None:
            return super()._initialize_command()
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        return [self._binary("pg_basebackup"), "-D", "data", "-d", self._source.url, *options]


class ReplicatedPostgreSQL(Throwaway):
    """`url` names both servers, the first primary first, and leads to whichever takes writes."""

    package = PostgreSQL.package

    def __init__(self, **options):
        self.primary, self.standby = Replica(**options), Replica(**options)
        hosts = "&".join(f"host=127.0.0.1:{server.port}" for server in (self.primary, self.standby))
        self.url = f"postgresql://postgres@/postgres?{hosts}&target_session_attrs=read-write"

    def start(self):
        self.primary.start()
        if not self.standby.running:
            self.rebuild_standby()

    def promote(self):
        """Make the standby the primary. Kill or freeze the old one first.

        The two attributes swap. Commits wait for no standby until `rebuild_standby()`.
        """
        self.standby.promote()
        self.primary, self.standby = self.standby, self.primary

    def rebuild_standby(self):
        """Replace the standby, or the old primary, with a copy that has every commit."""
        self.standby.follow(self.primary)
        self.primary.wait_for_standby(True)
        written = self.primary.ask("SELECT pg_current_wal_flush_lsn()")
        caught_up = (
            "SELECT count(*) FROM pg_stat_replication"
            f" WHERE sync_state = 'sync' AND flush_lsn >= '{written}'"
        )
        wait_until(lambda: self.primary.ask(caught_up), PATIENCE, self.standby.log)

    def close(self):
        self.standby.close()
        self.primary.close()

    @contextlib.contextmanager
    def database(self):
        """Give the URL of a fresh database. Afterwards there is a primary and a standby again."""
        with fresh_database(self.url, before_drop=self._revive) as url:
            yield url

    def _revive(self):
        self.primary.thaw()
        self.primary.start()
        self.rebuild_standby()


class _HostProxy(Proxy):
    def _turn_away(self, client):
        # libpq tries the next host if one refuses, but not if one accepts and hangs up. It is too
        # late to refuse, so send the one error that it treats alike: "cannot connect now".
        client.recv(65536)
        fields = b"SFATAL\0C57P03\0Mconnection refused\0\0"
        client.sendall(b"E" + (4 + len(fields)).to_bytes(4, "big") + fields)


class MultiHostProxy(ProxyGroup):
    """Stands before each host in a URL like `ReplicatedPostgreSQL.url`."""

    def __init__(self, url):
        url = sa.make_url(url)
        super().__init__([f"postgresql://{host}" for host in url.query["host"]], _HostProxy)
        hosts = [f"127.0.0.1:{sa.make_url(proxy.url).port}" for proxy in self.proxies]
        query = {"host": hosts, "sslmode": "disable"}
        self.url = url.update_query_dict(query).render_as_string(hide_password=False)
