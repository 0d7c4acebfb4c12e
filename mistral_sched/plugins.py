"""Loads stores, coordinators and executors by name, from whichever package has them."""

from __future__ import annotations

from importlib import metadata
from typing import Any, NoReturn

from stevedore import driver, named

from mistral_sched.errors import ConfigError


def _namespace(kind: str) -> str:
    return f"mistral_sched.{kind}s"


def names(kind: str) -> list[str]:
    """From stevedore's cache: reading every package's entry points takes tens of milliseconds."""
    manager: Any = named.NamedExtensionManager(_namespace(kind), [])
    return sorted(set(manager.entry_points_names()))


def load(kind: str, name: str) -> Any:
    """The object that `name` stands for in the namespace `mistral_sched.<kind>s`."""
    if name not in (known := names(kind)):
        raise ConfigError(f"no {kind} is called {name!r}; the known {kind}s are {', '.join(known)}")

    def refuse(_manager: object, entry: metadata.EntryPoint, error: BaseException) -> NoReturn:
        remedy = ""
        # Not `entry`, which stevedore has rebuilt from its cache without its package.
        (found, *_) = metadata.entry_points(group=_namespace(kind), name=name)
        if isinstance(error, ImportError) and found.extras and found.dist:
            remedy = f"; install {found.dist.name}[{','.join(found.extras)}]"
        raise ConfigError(f"cannot load the {name} {kind}: {error}{remedy}") from error

    manager: Any = driver.DriverManager(_namespace(kind), name, on_load_failure_callback=refuse)
    return manager.driver
