"""Goes between functions and their dotted paths, within `allowed_modules`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import reprlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from mistral_sched.calls.naming import declared_path, search_paths
from mistral_sched.calls.programs import (
    MAIN_NAMES,
    MAIN_PREFIXES,
    is_own,
    main_module,
    program_name,
)

MAX_PATH_LENGTH = 255
_MAX_REMEMBERED = 1024


class Unloadable(Exception):
    """A name cannot be used here. It may be fine on another engine."""


class Loader:
    def __init__(self, allowed_modules: Sequence[str]) -> None:
        self._prefixes = tuple(f"{module}." for module in allowed_modules)
        if not set(MAIN_NAMES).isdisjoint(allowed_modules):
            self._prefixes += MAIN_PREFIXES
        self._found: dict[tuple[int, int], str] = {}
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

    def path_of(self, field: str, target: object) -> str:
        """The checked path under which another process finds `target`, which may be that path."""
        path = target if isinstance(target, str) else declared_path(target)
        if path is None:
            return self._search(field, target)
        self.check_path(field, path)
        return path

    def _search(self, field: str, target: object) -> str:
        # A bound method is a new object each time that it is looked up.
        key = id(getattr(target, "__self__", target)), id(getattr(target, "__func__", None))
        with contextlib.suppress(KeyError, Unloadable):
            if self.load(path := self._found[key]) == target:
                return path
        refusal = None
        for path in search_paths(target) if callable(target) else ():
            try:
                if self.load(path) == target:
                    if len(self._found) >= _MAX_REMEMBERED:
                        self._found.clear()
                    self._found[key] = path
                    return path
            except Unloadable as reason:
                refusal = refusal or reason
        raise refusal or Unloadable(
            f"{field} must be a module-level callable or its dotted path, not "
            f"{getattr(target, '__qualname__', None) or reprlib.repr(target)}: another process "
            "must find it by name, and no module keeps it under one. Put what varies in func_args"
        )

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
        if parts[0] in MAIN_NAMES:
            return main_module(), parts[1:]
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


def check_program(path: str, program: object) -> None:
    """Refuse a path in `__main__` that `program`, or an unknown one, meant for another script."""
    here = program_name()
    if not (is_own(path) if program is None else program == here):
        script = "a script" if program is None else f"the script {reprlib.repr(program)}"
        raise Unloadable(
            f"cannot load {path}: it belongs to {script}, and this engine is {here!r}. Run that "
            "script as an engine, or move the function to a module that every engine can import"
        )


def check_method_name(name: object) -> str:
    if not (isinstance(name, str) and len(name) <= MAX_PATH_LENGTH and _is_plain_name(name)):
        raise Unloadable(
            f"with a factory, func_name must be a method's name, not {reprlib.repr(name)}"
        )
    return name


def _is_plain_name(name: str) -> bool:
    return name.isidentifier() and not (name.startswith("__") and name != "__main__")
