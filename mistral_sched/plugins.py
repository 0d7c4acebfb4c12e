"""Loads stores, coordinators and executors by name, from whichever package has them."""

from __future__ import annotations

from importlib import metadata
from typing import Any, NoReturn

from stevedore import driver

from mistral_sched.errors import ConfigError


def names(kind: str) -> list[str]:
    return sorted(metadata.entry_points(group=f"mistral_sched.{kind}s").names)


def load(kind: str, name: str) -> Any:
    """The object that `name` stands for in the namespace `mistral_sched.<kind>s`."""
    if name not in (known := names(kind)):
        raise ConfigError(f"no {kind} is called {name!r}; the known {kind}s are {', '.join(known)}")

    def refuse(_manager: object, entry: metadata.EntryPoint, error: BaseException) -> NoReturn:
        remedy = ""
        if isinstance(error, ImportError) and entry.extras:
            package = entry.module.partition(".")[0].replace("_", "-")
            remedy = f"; install {package}[{','.join(entry.extras)}]"
        raise ConfigError(f"cannot load the {name} {kind}: {error}{remedy}") from error

    manager: Any = driver.DriverManager(
        f"mistral_sched.{kind}s", name, on_load_failure_callback=refuse
    )
    return manager.driver
