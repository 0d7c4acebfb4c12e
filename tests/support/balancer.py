"""A load balancer before a Galera cluster, as sites set HAProxy up."""

import itertools
import threading

from tests.support.proxy import Proxy

CHECK_INTERVAL = 0.25


class Balancer:
    """Sends connections to the nodes that answer its checks, and drops those to one that fails.

    With `spread`, nodes take turns. Without, one has every connection until it fails.
    """

    def __init__(self, nodes, *, spread):
        self._nodes = nodes
        self._turns = itertools.count() if spread else itertools.repeat(0)
        self._healthy = [node for node in nodes if node.is_synced()]
        self._proxies = []
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._checkers = [
            threading.Thread(target=self._check, args=[node], name="balancer", daemon=True)
            for node in nodes
        ]
        for checker in self._checkers:
            checker.start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    @property
    def healthy(self):
        """The nodes in use, the longest-serving first."""
        with self._lock:
            return list(self._healthy)

    def proxy(self, url):
        """Return a `Proxy` whose `url` leads through the balancer to the database in `url`."""
        proxy = Proxy(url, self._route)
        self._proxies.append(proxy)
        return proxy

    def close(self):
        self._closing.set()
        for checker in self._checkers:
            checker.join()
        for proxy in self._proxies:
            proxy.close()

    def _route(self):
        # With none healthy it tries them anyway, so that a node serves as soon as it is back.
        nodes = [node for node in self.healthy if node.running] or self._nodes
        return nodes[next(self._turns) % len(nodes)].address

    def _check(self, node):
        while not self._closing.wait(CHECK_INTERVAL):
            synced = node.is_synced()
            with self._lock:
                if synced and node not in self._healthy:
                    self._healthy.append(node)
                elif not synced and node in self._healthy:
                    self._healthy.remove(node)
                    for proxy in self._proxies:
                        proxy.cut(node.address)
