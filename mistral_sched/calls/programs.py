"""Keeps a function of one program's `__main__` from passing for that of another.

Such a job is stored as `__main__.name`, with the name of its program in a header.
"""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from pathlib import Path
from types import ModuleType

PROGRAM_HEADER = "mistral_sched.program"
MAIN_NAMES = ("__main__", "__mp_main__")
"""The second is the same script, in a child that multiprocessing has spawned."""
MAIN_PREFIXES = tuple(f"{name}." for name in MAIN_NAMES)

_JOB_RUNNERS = ("mistral_sched", "celery")


def main_module() -> ModuleType:
    spawned = sys.modules.get("__mp_main__")  # elsewhere, only an alias
    return spawned if spawned and spawned.__name__ == "__mp_main__" else sys.modules["__main__"]


def program_name() -> str:
    """The name that the running script would be imported by. It survives a move and an edit."""
    main = main_module()
    spec = getattr(main, "__spec__", None)
    if spec and spec.name not in MAIN_NAMES:
        return str(spec.name).removesuffix(".__main__")
    file = main_file()
    return _name_of_script(file) if file else "<interactive>"


@functools.cache
def _name_of_script(file: Path) -> str:
    names = [file.stem]
    for folder in file.parents:
        if names != ["__main__"] and not (folder / "__init__.py").exists():
            break
        names.insert(0, folder.name)
    return ".".join(names).removesuffix(".__main__")


def main_file() -> Path | None:
    main = main_module()
    # Python deletes __file__ at the script's last line, and jobs may run after that.
    file = getattr(main, "__file__", None) or getattr(main.__loader__, "path", None)
    return Path(file) if file and file != "<stdin>" else None


def is_own(path: str) -> bool:
    """Whether `path` names a function of this program, and not of a command that launched it."""
    main = main_module()
    target = getattr(main, path.split(".")[1], None)
    if target is None or program_name() in _JOB_RUNNERS:
        return False
    # An installed command, or a package's __main__.py, imports its entry point and calls it.
    file = main_file()
    launcher = file is not None and (file.suffix != ".py" or file.stem == "__main__")
    entry_point = callable(target) and getattr(target, "__module__", None) not in MAIN_NAMES
    return not (launcher and entry_point)


def is_bound_once(name: str) -> bool:
    """Whether a global of the script keeps its value, unlike one that a loop assigns."""
    try:
        return _count_bindings(name, ast.parse(inspect.getsource(main_module()))) == 1
    except (OSError, TypeError, SyntaxError):
        return False


def _count_bindings(name: str, node: ast.AST) -> int:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        inside = (child for child in ast.walk(node) if isinstance(child, ast.Global))
        return (node.name == name) + 2 * any(name in child.names for child in inside)
    if isinstance(node, ast.Name):
        return node.id == name and isinstance(node.ctx, ast.Store)
    count = sum(_count_bindings(name, child) for child in ast.iter_child_nodes(node))
    return 2 * count if isinstance(node, ast.For | ast.While) else count
