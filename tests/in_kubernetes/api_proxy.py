"""An HTTP proxy on loopback, before the real API server. It counts requests, and spoils some."""

import contextlib
import json
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import httpx

LOSE_REPLY, CUT, GONE, SILENT = "lose the reply", "cut", "410", "silent"


class Request(NamedTuple):
    verb: str
    body: bytes
    answered_at: float


class ApiProxy(ThreadingHTTPServer):
    def __init__(self, admin):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.next_creates = deque()
        """The fates of the next requests to create a pod: a status, LOSE_REPLY or CUT."""
        self.watches = None
        """GONE or SILENT, for every new watch."""
        self.down = False
        self.upstream = httpx.Client(
            base_url=admin.cluster["server"], verify=admin.tls, timeout=None, trust_env=False
        )
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.down = True
        self.shutdown()
        self.server_close()

    def seen(self, verb):
        return [request for request in self.requests if request.verb == verb]


class _Handler(BaseHTTPRequestHandler):
    """Each answer ends with its connection."""

    def handle_any(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        verb = "WATCH" if "watch=true" in self.path else self.command
        fate = proxy.watches if verb == "WATCH" else None
        if verb == "POST" and proxy.next_creates:
            fate = proxy.next_creates.popleft()
        if proxy.down or fate in (CUT, GONE) or isinstance(fate, int):
            proxy.requests.append(Request(verb, body, time.time()))
            if fate == GONE:
                self.answer(200, {"type": "ERROR", "object": {"kind": "Status", "code": 410}})
            elif isinstance(fate, int):
                self.answer(fate, {"kind": "Status", "reason": "Conflict", "message": "as planned"})
            return
        headers = {
            n: self.headers[n] for n in ("Authorization", "Content-Type") if n in self.headers
        }
        with (
            contextlib.suppress(OSError, httpx.HTTPError),
            proxy.upstream.stream(self.command, self.path, content=body, headers=headers) as real,
        ):
            proxy.requests.append(Request(verb, body, time.time()))
            if fate != LOSE_REPLY:
                self.answer(real.status_code)
                for chunk in real.iter_bytes():
                    if proxy.down:
                        break
                    self.wfile.write(b"" if fate == SILENT else chunk)

    do_GET = do_POST = do_DELETE = handle_any  # noqa: N815

    def answer(self, status, body=None):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(f"{json.dumps(body)}\n".encode() if body else b"")

    def log_message(self, *_):
        pass
