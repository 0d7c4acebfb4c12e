"""Reads `transport_url`. No error quotes it, because it holds passwords."""

from __future__ import annotations

import functools
import os
import ssl
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import kombu

from mistral_sched.config.options import RABBIT_GROUP
from mistral_sched.config.settings import Settings
from mistral_sched.errors import ConfigError
from mistral_sched.executors.amqp.connection import Broker

_SCHEMES = ("amqp", "amqps", "rabbit", "kombu")  # oslo.messaging has two names for its driver
_FILES = {"ssl_ca_file": "ca_certs", "ssl_cert_file": "certfile", "ssl_key_file": "keyfile"}
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def broker_for(settings: Settings) -> Broker:
    hosts = [
        functools.partial(kombu.Connection, transport="pyamqp", **host)
        for host in parse_transport_url(settings.transport_url, settings.broker_tls)
    ]
    return Broker(hosts, settings.broker_timeout)


def parse_transport_url(
    url: str | None, section: Iterable[tuple[str, str]] = ()
) -> list[dict[str, Any]]:
    """The arguments of `kombu.Connection` for each host. `section` is `Settings.broker_tls`."""
    if not url:
        raise ConfigError("executor = amqp needs a broker; set [DEFAULT] transport_url")
    scheme, _, rest = url.partition("://")
    if scheme not in _SCHEMES:
        raise _bad("it should begin with amqp://, amqps:// or rabbit://")
    rest, _, query = rest.partition("?")
    netlocs, _, vhost = rest.partition("/")
    if "@" in vhost or "@" in query or "#" in netlocs or ";" in netlocs:
        raise _bad("separate hosts with commas, and percent-encode any / ? # ; , in a password")
    tls = _tls(scheme, dict(parse_qsl(query)), dict(section))
    hosts: list[dict[str, Any]] = []
    for netloc in netlocs.split(","):
        try:
            parts = urlsplit(f"//{netloc}")
            hostname, port = parts.hostname, parts.port
        except ValueError:
            hostname = None
        if not hostname:
            raise _bad("each host should be written as user:password@host:port")
        # A host with no user of its own has that of the one before.
        login = hosts[-1] if hosts else {"userid": None, "password": None}
        if parts.username is not None:
            login = {"userid": unquote(parts.username), "password": unquote(parts.password or "")}
        hosts.append(
            {
                "hostname": f"[{hostname}]" if ":" in hostname else hostname,
                "port": port or (5671 if tls else 5672),
                "userid": login["userid"],
                "password": login["password"],
                "virtual_host": unquote(vhost) or "/",
                "ssl": tls and {**tls, "server_hostname": hostname},
            }
        )
    return hosts


def _tls(scheme: str, query: dict[str, str], section: dict[str, str]) -> dict[str, Any] | None:
    """As in oslo.messaging, the URL wins over the section. Other parameters are its business."""
    given = section | query

    def refuse(name: str, problem: str) -> ConfigError:
        if name in query:
            return _bad(f"its {name} {problem}")
        return ConfigError(f"[{RABBIT_GROUP}] {name} {problem}")

    switch = given.get("ssl", "false").lower()
    if switch not in _TRUE + _FALSE:
        raise refuse("ssl", "should be true or false")
    implied = scheme == "amqps" or ("ssl" not in query and not query.keys().isdisjoint(_FILES))
    if switch in _FALSE and not implied:
        return None
    files = {name: given[name] for name in _FILES if name in given}
    for name, path in files.items():
        if not os.access(path, os.R_OK):
            raise refuse(name, "cannot be read")
    return {"cert_reqs": ssl.CERT_REQUIRED, **{_FILES[name]: files[name] for name in files}}


def _bad(problem: str) -> ConfigError:
    return ConfigError(f"invalid value for option transport_url: {problem}")
