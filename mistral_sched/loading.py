"""Goes between functions and their dotted paths, within `allowed_modules`."""

from __future__ import annotations

import functools
import importlib
import reprlib
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

MAX_PATH_LENGTH = 255


class Unloadable(Exception):
    """A name cannot be used here. It may be fine on another engine."""


class Loader:
    def __init__(self, allowed_modules: Sequence[str]) -> None:
        self._prefixes = tuple(f"{module}." for module in allowed_modules)
        self.check_path = functools.lru_cache(1024)(self._check_path)
        # Modules are cached rather than functions, so that patching a function takes effect.
        self._split = functools.lru_cache(1024)(self._import)

    def load(self, path: str) -> Callable[..., Any]:
        target, attributes = self._split(path)
        for attribute in attributes:
            try:
                target = getattr(target, attribute)
            except AttributeError as error:
                raise Unloadable(f"cannot load {path}: {error}") from None
            if self._prefixes:
                self._check_origin(path, target)
        if not callable(target):
            raise Unloadable(f"{path} is not callable")
        return target  # type: ignore[no-any-return]

    def _check_path(self, field: str, path: str) -> None:
        if len(path) > MAX_PATH_LENGTH:
            raise Unloadable(f"{field} has {len(path)} characters; the limit is {MAX_PATH_LENGTH}")
        module, *attributes = path.split(".")
        if not (module.isidentifier() and attributes and all(map(_is_plain_name, attributes))):
            raise Unloadable(f"{field} must be a dotted path such as 'app.greet', not {path!r}")
        if self._prefixes and not path.startswith(self._prefixes):
            raise Unloadable(f"{path} is outside allowed_modules; add its module to that option")

    def _check_origin(self, path: str, target: object) -> None:
        """An allowed module's imports, as in `app.os.system`, are not allowed with it."""
        if isinstance(target, ModuleType):
            origin = target.__name__
        else:
            origin = getattr(target, "__module__", None) or type(target).__module__
        if not f"{origin}.".startswith(self._prefixes):
            raise Unloadable(f"{path} leads to {origin}, which is outside allowed_modules")

    def _import(self, path: str) -> tuple[Any, list[str]]:
        """Import the longest prefix of `path` that is a module, and return it with the rest."""
        self.check_path("the name", path)
        parts = path.split(".")
        for length in range(len(parts) - 1, 0, -1):
            name = ".".join(parts[:length])
            if self._prefixes and not f"{name}.".startswith(self._prefixes):
                break
            try:
                return importlib.import_module(name), parts[length:]
            except (Exception, SystemExit) as error:
                absent = isinstance(error, ModuleNotFoundError) and path.startswith(
                    f"{error.name}."
                )
                if not absent:
                    raise Unloadable(f"cannot load {path}: importing it raised {error!r}") from None
        raise Unloadable(f"cannot load {path}: no such module on this engine's import path")


def path_of(field: str, function: object) -> str:
    """The dotted path under which another process finds `function`."""
    module = getattr(function, "__module__", None) or ""
    name = getattr(function, "__qualname__", "")
    found: object = sys.modules.get(module)
    for attribute in name.split("."):
        found = getattr(found, attribute, None)
    if found is None or found != function:
        raise Unloadable(
            f"{field} must be a module-level function or its dotted path, not "
            f"{name or reprlib.repr(function)}: another process must find it by name, which "
            "rules out lambdas, closures and bound methods"
        )
    return f"{module}.{name}"


def check_method_name(name: object) -> str:
    if not (isinstance(name, str) and len(name) <= MAX_PATH_LENGTH and _is_plain_name(name)):
        raise Unloadable(
            f"with a factory, func_name must be a method's name, not {reprlib.repr(name)}"
        )
    return name


def _is_plain_name(name: str) -> bool:
    return name.isidentifier() and not (name.startswith("__") and name != "__main__")
