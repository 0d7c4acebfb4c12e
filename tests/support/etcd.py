"""Throwaway etcd members and clusters."""

import contextlib
import json
import secrets
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from tests.support.proxy import ProxyGroup
from tests.support.servers import PATIENCE, Scratch, Throwaway, _find, _flags, _free_port
from tests.support.waiting import wait_until

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Etcd(Scratch):
    """One member, by itself a cluster of one. Its commits always wait for the disk."""

    url_template = "etcd3://127.0.0.1:{port}/mistral_sched"
    ready_message = "ready to serve client requests"
    package = "etcd-server"

    def __init__(self, **options):
        super().__init__(**options)
        self.name = f"member{self.port}"
        self.peer_url = f"http://127.0.0.1:{_free_port()}"

    def database(self):
        return fresh_prefix(self.url)

    def post(self, path, **request):
        """Call the member's JSON gateway."""
        url = f"http://127.0.0.1:{self.port}/v3/{path}"
        with _DIRECT.open(url, json.dumps(request).encode(), PATIENCE) as reply:
            return json.load(reply)

    def compact(self):
        """Forget every revision but the latest."""
        revision = self.post("maintenance/status")["header"]["revision"]
        with contextlib.suppress(urllib.error.HTTPError):  # nothing has been written since
            self.post("kv/compaction", revision=revision, physical=True)

    def _serve_command(self):
        clients = f"{'https' if 'cert-file' in self.settings else 'http'}://127.0.0.1:{self.port}"
        settings = {
            "name": self.name,
            "data-dir": "data",
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": self.peer_url,
            "initial-advertise-peer-urls": self.peer_url,
            "initial-cluster": f"{self.name}={self.peer_url}",
            **self.settings,
        }
        return [_find("etcd"), *_flags(settings)]


class EtcdCluster(Throwaway):
    """`url` names all the members."""

    package = Etcd.package

    def __init__(self, size=3, **options):
        self.members = [Etcd(**options) for _ in range(size)]
        peers = ",".join(f"{member.name}={member.peer_url}" for member in self.members)
        for member in self.members:
            member.settings["initial-cluster"] = peers
        endpoints = ",".join(f"127.0.0.1:{member.port}" for member in self.members)
        self.url = f"etcd3://{endpoints}/mistral_sched"

    def start(self):
        """Start those that are not running. Together, since none is ready without a quorum."""
        with ThreadPoolExecutor(len(self.members)) as threads:
            list(threads.map(Etcd.start, self.members))

    def close(self):
        for member in self.members:
            member.close()

    def leader(self):
        def elected():
            for member in self.members:
                with contextlib.suppress(OSError):
                    status = member.post("maintenance/status")
                    if status.get("leader") == status["header"]["member_id"]:
                        return member
            return None

        return wait_until(elected, PATIENCE, "a leader")


@contextlib.contextmanager
def fresh_prefix(server_url):
    """Give the URL of a prefix that nothing has used."""
    url, mark, query = server_url.partition("?")
    yield f"{url.rstrip('/')}/test_{secrets.token_hex(6)}{mark}{query}"


class EtcdProxy(ProxyGroup):
    """Stands before each endpoint in a URL."""

    def __init__(self, url):
        endpoints = urlsplit(url).netloc
        super().__init__(f"etcd3://{endpoint}" for endpoint in endpoints.split(","))
        self.url = url.replace(endpoints, ",".join(urlsplit(p.url).netloc for p in self.proxies))
