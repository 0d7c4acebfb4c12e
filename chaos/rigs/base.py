"""The servers and processes of one run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from chaos import history
from mistral_sched import StoreUnavailable
from tests.support.engines import PATIENCE, EngineProcess
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

OPTIONS = {
    "heartbeat_interval": 0.5,
    "engine_timeout": 2,
    "captured_job_timeout": 2,
    "store_timeout": 2,
    "fixed_delay": 1,
    "random_delay": 0.2,
    "pickup_job_after": 10,
    "max_deliveries": 50,
}
"""Short timeouts, so that faults of a few seconds fall on either side of them."""


class Service(Protocol):
    """A server that faults may restart. Faults with `needs` may ask other things of it."""

    def start(self) -> None: ...
    def stop(self) -> None: ...
    def kill(self) -> None: ...


class Rig(contextlib.ExitStack):
    """Filled in by the functions in `RIGS`, and then given its engines and its client."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory = directory
        self.url = ""
        self.inspection_url = ""
        """For the harness's own SQL, which must see every commit."""
        self.etcd_keys: Callable[[], list[str]]
        """Lists all that etcd holds, if that is the store."""
        self.store_proxy: Callable[[str], Any] = Proxy
        self.options: dict[str, Any] = dict(OPTIONS)
        self.routed: list[str] = []
        """Options that hold a server's URL. Like the store's, each process gets a proxy for it."""
        self.offers: set[str] = set()
        self.spared: set[str] = set()
        """The faults against which this rig promises nothing."""
        self.only: set[str] | None = None
        """The workloads that it can keep up with, if not all."""
        self.last_checks: list[Callable[[], None]] = []
        """Called once the jobs are done, while the engines still run."""
        self.services: list[Any] = []
        """Each is a `Service`, unless the rig is spared the faults that need one."""
        self.helpers: list[Callable[..., Any]] = []
        """A process to start for each, such as a worker. See `process.serve` for their form."""
        self.members: list[Member] = []
        self.engines: list[Member] = []

    def add_member(self, factory: Callable[..., Any]) -> Member:
        member = Member(self, factory)
        self.members.append(member)
        self.callback(member.close)
        member.start()
        return member


class Member:
    """A process that is replaced when it ends, and its own proxies to the servers."""

    def __init__(self, rig: Rig, factory: Callable[..., Any]) -> None:
        store = rig.enter_context(rig.store_proxy(rig.url))
        others = {name: rig.enter_context(Proxy(rig.options[name])) for name in rig.routed}
        options = rig.options | {name: proxy.url for name, proxy in others.items()}
        self.proxies = [store, *others.values()]
        self._log = rig.directory / f"member-{len(rig.members)}.log"
        self._launch = lambda: EngineProcess(factory, store.url, options, self._log)
        self.process: EngineProcess
        self.serving: int | None = None
        """The id of its process, from when that has started until it is replaced."""

    def start(self) -> None:
        wait_until(self._try_to_start, PATIENCE, f"a process to start; see {self._log}")

    def _try_to_start(self) -> bool:
        self.process = self._launch()
        try:
            self.process.receive()
        except (StoreUnavailable, FileExistsError):  # see `history.reserve`
            self.process.close()
            return False
        self.serving = self.process.pid
        return True

    def revive(self) -> None:
        if not self.process.alive:
            history.record("defect", what=f"process {self.process.pid} died; see {self._log}")
            self.replace()

    def replace(self) -> None:
        self.serving = None
        history.record("gone", process=self.process.pid)
        self.process.close()
        self.start()

    def close(self) -> None:
        if hasattr(self, "process"):
            self.process.close()
