"""Serves an engine's or a worker's metrics, when asked to."""

from __future__ import annotations

import argparse
import logging

from mistral_sched.cli.output import CommandError
from mistral_sched.listeners import Listener

LOG = logging.getLogger(__name__)


def address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and int(port) < 2**16):
        raise argparse.ArgumentTypeError("should be a port or HOST:PORT, as in 0.0.0.0:9100")
    return host.strip("[]") or "127.0.0.1", int(port)


def serve(host: str, port: int) -> Listener:
    try:
        from mistral_sched.integrations.prometheus import PrometheusListener
    except ModuleNotFoundError as error:
        raise CommandError(str(error)) from None
    from prometheus_client import start_http_server

    listener = PrometheusListener()
    try:
        server, _ = start_http_server(port, host)
    except (OSError, UnicodeError) as error:
        raise CommandError(f"cannot serve metrics on {host}:{port}: {error}") from None
    LOG.info("Serving metrics on %s, port %d", host, server.server_port)
    return listener
