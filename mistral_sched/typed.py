"""Turns a typed call's values into JSON and back, by the function's own annotations.

Nothing that is stored names a class. Pydantic is imported only here, and only when it is used.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
import sys
import typing
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from datetime import datetime
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from mistral_sched.errors import InvalidJob

if TYPE_CHECKING:
    from pydantic import TypeAdapter

Function = Callable[..., object]

_RESULT = "return"
_Kind = inspect.Parameter
_VARIADIC: dict[object, type[Any]] = {_Kind.VAR_KEYWORD: dict, _Kind.VAR_POSITIONAL: list}


def to_stored(func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by name, as JSON values. Defaults are left out, and so may change later."""
    signature = _signature(func)
    stored: dict[str, Any] = {}
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidJob(f"cannot call {_name(func)}: {error}") from None
    for name, value in bound.arguments.items():
        kind, dump = signature.parameters[name].kind, functools.partial(_dump, func, name)
        if kind is _Kind.VAR_KEYWORD:
            stored[name] = {each: dump(each, item) for each, item in value.items()}
        elif kind is _Kind.VAR_POSITIONAL:
            stored[name] = [dump(name, item) for item in value]
        else:
            stored[name] = dump(name, value)
    return stored


def from_stored(func: Function, stored: Mapping[str, Any]) -> Callable[[], object]:
    """The call to make. Raises InvalidJob, naming the argument, if one no longer fits."""
    signature, values = _signature(func), {}
    if unknown := sorted(stored.keys() - signature.parameters):
        raise InvalidJob(f"{_name(func)} has no argument {unknown[0]!r}")
    for name, parameter in signature.parameters.items():
        if name in stored:
            values[name] = _load_argument(func, parameter, stored[name])
        elif parameter.default is parameter.empty and parameter.kind not in _VARIADIC:
            raise InvalidJob(f"{_name(func)} needs the argument {name!r}")
    kinds = {signature.parameters[name].kind: name for name in values}
    if _Kind.POSITIONAL_ONLY in kinds or _Kind.VAR_POSITIONAL in kinds:
        bound = signature.bind_partial()
        bound.arguments.update(values)
        bound.apply_defaults()
        return functools.partial(func, *bound.args, **bound.kwargs)
    # By name and with no defaults, so that a decorator may supply the others.
    rest = values.pop(kinds.get(_Kind.VAR_KEYWORD, ""), {})
    return functools.partial(func, **values, **rest)


def _load_argument(func: Function, parameter: inspect.Parameter, value: Any) -> Any:
    load = functools.partial(_load, func, parameter.name)
    container = _VARIADIC.get(parameter.kind)
    if container is None:
        return load(value)
    if type(value) is not container:
        raise InvalidJob(f"argument {parameter.name!r} of {_name(func)} is no {container.__name__}")
    if container is dict:
        return {name: load(item) for name, item in value.items()}
    return tuple(map(load, value))


def to_json_values(result: object) -> Any:
    """By the value's own type. Raises ValueError."""
    import pydantic_core

    _refuse_unwritable(result)
    return pydantic_core.to_jsonable_python(result, by_alias=True, round_trip=True)


def result_of(func: Function, stored: Any) -> Any:
    """Raises InvalidJob if it does not fit the function's return annotation."""
    return _load(func, _RESULT, stored)


def _dump(func: Function, parameter: str, name: str, value: object) -> Any:
    adapter, subject = _adapter(func, parameter), f"argument {name!r} of {_name(func)}"
    try:
        _refuse_unwritable(value)
        value = adapter.validate_python(value, strict=True)
        text = adapter.dump_json(value, by_alias=True, round_trip=True, warnings=False)
        if not _same(adapter.validate_json(text, strict=True), value):
            raise InvalidJob("it would not arrive as it is; annotate each part with its own type")
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidJob(f"{subject} does not fit: {_explain(error)}") from None
    return json.loads(text)


def _parts(value: Any) -> Mapping[Any, Any]:
    """What a container, a dataclass or a model holds."""
    import pydantic

    if isinstance(value, Mapping | pydantic.BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(enumerate(value)) if isinstance(value, list | tuple | Set | deque) else {}


def _refuse_unwritable(value: object) -> None:
    if isinstance(value, Iterator):
        raise ValueError("it holds an iterator, which may have no end; use a list")
    if hasattr(value, "get_secret_value"):  # Pydantic would write stars
        raise ValueError("it holds a secret, which would be lost; use a reference to it")
    for part in _parts(value).values():
        _refuse_unwritable(part)


def _same(one: Any, other: Any) -> bool:
    if one == other:
        return True
    if isinstance(one, datetime) and isinstance(other, datetime):  # as in a repeated hour
        return one.isoformat() == other.isoformat()
    # Some classes compare by identity, and a model also by which fields were given.
    ours, theirs = _parts(one), _parts(other)
    alike = type(one) is type(other) and bool(ours) and ours.keys() == theirs.keys()
    return alike and all(_same(part, theirs[name]) for name, part in ours.items())


def _load(func: Function, parameter: str, stored: Any) -> Any:
    adapter = _adapter(func, parameter)
    try:
        return adapter.validate_json(json.dumps(stored), strict=True)
    except ValueError as error:
        subject = "the result" if parameter == _RESULT else f"argument {parameter!r}"
        raise InvalidJob(f"{subject} of {_name(func)} does not fit: {_explain(error)}") from None


def _explain(error: Exception) -> str:
    """Without the value, which may be a secret."""
    import pydantic

    if not isinstance(error, pydantic.ValidationError):
        return str(error)
    first = error.errors()[0]
    return (
        f"at {'.'.join(map(str, first['loc']))}, {first['msg']}" if first["loc"] else first["msg"]
    )


def _signature(func: Function) -> inspect.Signature:
    try:
        return _cached_signature(func)
    except (TypeError, ValueError):
        raise InvalidJob(
            f"a typed call needs a function with a signature, not {_name(func)}; use "
            "SchedulerJob(func_name=...)"
        ) from None


_cached_signature = functools.lru_cache(1024)(inspect.signature)


@functools.lru_cache(4096)
def _adapter(func: Function, parameter: str) -> TypeAdapter[Any]:
    """One at a time, so that an annotation which is not needed need not be importable."""
    import pydantic

    signature = _signature(func)
    given = signature.return_annotation
    if parameter != _RESULT:
        given = signature.parameters[parameter].annotation
    inner = inspect.unwrap(getattr(func, "func", func))  # under a partial, and decorators
    names = getattr(inner, "__globals__", None) or vars(sys.modules[inner.__module__])
    holder = SimpleNamespace(__annotations__={"it": Any if given is signature.empty else given})
    try:
        return pydantic.TypeAdapter(typing.get_type_hints(holder, names, include_extras=True)["it"])
    except Exception as error:
        reason = str(error).partition(". ")[0]
        raise InvalidJob(
            f"the annotation of {parameter!r} in {_name(func)} cannot be used: {reason}. It must "
            "name, at run time, a type that Pydantic can write as JSON"
        ) from None


def _name(func: Function) -> str:
    return getattr(func, "__qualname__", type(func).__name__)
