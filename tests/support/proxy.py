"""A loopback TCP proxy that puts network faults between a client and its database."""

import contextlib
import selectors
import socket
import threading

import sqlalchemy as sa

DEFAULT_PORTS = {"postgresql": 5432, "mysql": 3306, "mariadb": 3306}


class Proxy:
    """Forwards connections made to `self.url` to the database at `url`, until closed.

    `route`, if given, returns the address for each new connection in place of the URL's.
    """

    def __init__(self, url, route=None):
        target = sa.make_url(url)
        backend = target.get_backend_name()
        self._route = route or (lambda: (target.host, target.port or DEFAULT_PORTS[backend]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(0.05)  # Closing a listener does not wake accept() everywhere.

        # drop_next_reply has to be able to read the requests.
        no_tls = {"sslmode": "disable"} if backend == "postgresql" else {"ssl_disabled": "true"}
        proxied = target.set(host="127.0.0.1", port=self._listener.getsockname()[1])
        self.url = proxied.update_query_dict(no_tls).render_as_string(hide_password=False)

        self._lock = threading.Lock()
        self._sockets = {}  # each with its connection's destination
        self._trap = None
        self._refusing = False
        self._closed = False
        self._flowing = threading.Event()
        self._flowing.set()
        self._acceptor = threading.Thread(target=self._accept, name="proxy", daemon=True)
        self._acceptor.start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def cut(self, address=None):
        """Drop the open connections, or those to one address. New ones are served."""
        with self._lock:
            for sock, destination in self._sockets.items():
                if address in (None, destination):
                    _hang_up(sock)

    def stall(self):
        """Hold all bytes, on new connections too, until `resume()`."""
        self._flowing.clear()

    def refuse(self):
        """Drop the open connections, and hang up on new ones until `resume()`."""
        self._refusing = True
        self.cut()

    def resume(self):
        self._refusing = False
        self._flowing.set()

    def drop_next_reply(self, containing):
        """Let the server carry out the next request holding these bytes, but lose its reply.

        That connection is cut. Returns an event that is set when this has happened.
        """
        dropped = threading.Event()
        with self._lock:
            self._trap = (containing, dropped)
        return dropped

    def close(self):
        self._closed = True
        self._acceptor.join()
        self._listener.close()
        self.refuse()
        self._flowing.set()

    def _accept(self):
        while not self._closed:
            with contextlib.suppress(TimeoutError, ConnectionError):
                client, _ = self._listener.accept()
                threading.Thread(
                    target=self._serve, args=[client], name="proxy", daemon=True
                ).start()

    def _serve(self, client):
        with contextlib.suppress(OSError), self._tracking(client):
            if not self._refusing:
                address = self._route()
                try:
                    server = socket.create_connection(address)
                except ConnectionRefusedError:
                    self._turn_away(client)
                    return
                with self._tracking(server, address):
                    self._relay(client, server)

    def _turn_away(self, client):
        """The server is down. Its client is about to be hung up on."""

    @contextlib.contextmanager
    def _tracking(self, sock, destination=None):
        with self._lock:
            self._sockets[sock] = destination
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield sock
        finally:
            with self._lock:
                del self._sockets[sock]
            _hang_up(sock)
            sock.close()

    def _relay(self, client, server):
        request = b""
        dropped = None
        with selectors.DefaultSelector() as selector:
            selector.register(client, selectors.EVENT_READ, server)
            selector.register(server, selectors.EVENT_READ, client)
            while True:
                for (source, _, _, destination), _ in selector.select():
                    data = source.recv(65536)
                    self._flowing.wait()
                    if not data:
                        return
                    if source is client:
                        # The bytes sought may straddle two reads.
                        request = request[-4096:] + data
                        dropped = dropped or self._spring_trap(request)
                    elif dropped:
                        dropped.set()
                        return
                    else:
                        request = b""
                    destination.sendall(data)

    def _spring_trap(self, request):
        with self._lock:
            if self._trap is None or self._trap[0] not in request:
                return None
            (_, dropped), self._trap = self._trap, None
            return dropped


class ProxyGroup(contextlib.ExitStack):
    """A `Proxy` for each of several URLs. Its faults strike all of them at once."""

    def __init__(self, urls, proxy_type=Proxy):
        super().__init__()
        self.proxies = [self.enter_context(proxy_type(url)) for url in urls]

    def __getattr__(self, fault):
        return lambda *args: [getattr(proxy, fault)(*args) for proxy in self.proxies]


def _hang_up(sock):
    # Unlike close(), this wakes a blocked reader, and works when a forked child shares the socket.
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
