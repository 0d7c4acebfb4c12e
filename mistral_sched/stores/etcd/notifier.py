"""Hints, as a watch on the keys that `send` writes."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import socket
from binascii import a2b_base64
from collections.abc import Iterator
from typing import Any

import requests
from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception

from mistral_sched.errors import SchedulerError
from mistral_sched.stores.etcd import ops
from mistral_sched.stores.etcd.client import TRANSPORT_ERRORS, Client
from mistral_sched.stores.sessions import Hint, Notifications, Notifier

LOG = logging.getLogger(__name__)

_RENEW_AFTER = 60.0
"""A silent watch is replaced this often, in case its connection has died unnoticed."""


class EtcdNotifier(Notifier):
    def __init__(self, client: Client, prefix: str) -> None:
        self._client = client
        self._prefix = prefix
        self.listen = functools.partial(Watch, client, prefix)

    def send(self, hint: Hint) -> None:
        try:
            self._client.write([ops.put(self._prefix + hint.value)])
        except SchedulerError as error:
            LOG.debug("A hint was lost: %s", error)


class Watch(Notifications):
    """A watch always starts at the present, so there is no revision for a compaction to take.

    etcd3gw's own watcher would hide from us that the stream has ended.
    """

    def __init__(self, client: Client, prefix: str) -> None:
        self._client = client
        self._prefix = prefix
        self._session = client.new_session()
        self._response: requests.Response | None = None
        self._lines: Iterator[bytes] = iter(())
        self._socket: socket.socket | None = None
        self._interrupted = False

    def usable(self) -> bool:
        return True

    def receive(self) -> set[Hint]:
        if self._response is None:
            self._client.call(self._subscribe, repeatable=True)
            return set(Hint)
        try:
            events = self._next().get("events", ())
        except TRANSPORT_ERRORS as error:
            if "timed out" not in str(error):
                raise self._client.unavailable(error) from None
            self.close()
            return set()
        keys = {a2b_base64(event["kv"]["key"]).decode() for event in events}
        return {hint for hint in Hint if self._prefix + hint.value in keys}

    def _subscribe(self, member: Etcd3Client, headers: dict[str, str]) -> None:
        self.close()
        span = {"key": ops.encode(self._prefix), "range_end": ops.encode(self._prefix + ops.END)}
        self._response = response = self._session.post(
            member.get_url("watch"),
            json={"create_request": span},
            headers=headers,
            timeout=member.timeout,
            stream=True,
        )
        if not response.ok:
            raise Etcd3Exception(response.text)
        connection: Any = response.raw.connection
        self._socket, self._lines = connection.sock, filter(None, response.iter_lines())
        self._next()
        connection.sock.settimeout(_RENEW_AFTER)

    def _next(self) -> dict[str, Any]:
        line = None if self._interrupted else next(self._lines, None)
        try:
            message = json.loads(line or "")
        except ValueError:
            raise Etcd3Exception("the watch has ended") from None
        result: dict[str, Any] = message.get("result", {})
        if not result or result.get("canceled"):  # no leader, say, or we fell behind a compaction
            raise Etcd3Exception(result.get("cancel_reason") or json.dumps(message.get("error")))
        return result

    def interrupt(self) -> None:
        self._interrupted = True
        if sock := self._socket:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        response, self._response, self._socket = self._response, None, None
        if response is not None:
            response.close()
        self._session.close()
