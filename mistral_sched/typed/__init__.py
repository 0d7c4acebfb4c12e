"""Typed calls. A function gets what a direct call would give it, and so does `result()`.

Where that cannot be, the call is refused, or the job is kept as failed, or `result()` raises.

Arguments are stored as JSON, by name. Under the key `NOTES` is what that would lose: how many were
given by position, and each one's exact type and state (see `values.py`). Annotations only check a
value and say which classes it may have. They convert nothing, except JSON that has no notes.
"""

from __future__ import annotations

import functools
import marshal
from collections.abc import Collection, Mapping, Sequence
from math import isfinite
from typing import Any, NamedTuple

from mistral_sched.errors import InvalidJob
from mistral_sched.typed import by_pydantic
from mistral_sched.typed.by_pydantic import Unfit
from mistral_sched.typed.classes import Classes
from mistral_sched.typed.hints import Hint
from mistral_sched.typed.layouts import ANY
from mistral_sched.typed.signatures import RESULT, Binding, Function, Signature, signature_of
from mistral_sched.typed.values import Read, Reader, Writer, to_text

NOTES = "(*)"
VALUE = "="
"""The key of a result, beside its note. Neither key is a word that a search would match."""

_MAX_SHARED_NOTES = 4096


class Arguments(dict[str, Any]):
    """By name, as JSON values. Defaults are left out, and so may change later."""

    __slots__ = ("notes",)
    notes: str
    """As JSON."""


def to_stored(func: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
    signature, refusal = signature_of(func), None
    if NOTES in kwargs:
        raise signature.refusal(f"the keyword {NOTES} is reserved")
    values = (*args, *kwargs.values()) if kwargs else args
    for binding in signature.bindings(len(args), tuple(kwargs)):
        try:
            return _write(signature, binding, values)
        except InvalidJob as error:
            refusal = refusal or error
    raise refusal or AssertionError


def _write(signature: Signature, binding: Binding, values: Sequence[Any]) -> Arguments:
    stored, types, writer = Arguments(), {}, None
    names, hints, _, notes = binding
    for index, value in enumerate(values):
        name, hint, kind = names[index], hints[index], type(value)
        if kind in hint.plain and (kind is not float or isfinite(value)):
            stored[name] = value
            continue
        writer = writer or Writer(signature.classes, strict=True)
        try:
            stored[name], note = writer.write(value, hint)
            hint.check(value, writer.odd)
        except Exception as error:
            raise _unfit(signature, name, error) from None
        if note:
            types[name] = note
    if writer and (types or writer.odd):
        more = {"types": types, "odd": sorted(writer.odd)}
        notes = f"{notes[:-1]},{to_text({key: more[key] for key in more if more[key]})[1:]}"
    stored.notes = notes
    return stored


def from_stored(func: Function, stored: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """The arguments and keywords to call it with. Raises InvalidJob if one no longer fits."""
    signature = signature_of(func)
    if (notes := stored.pop(NOTES, None)) is None:
        return _from_plain_json(signature, stored)
    frozen = marshal.dumps(notes, 2)  # hashable, and in this version alike for equal values
    plan = _shared_plan if len(frozen) <= _MAX_SHARED_NOTES else _plan
    positional, reads = plan(signature, frozen, *stored)
    args = []
    for name, plain, read in reads:
        if type(stored[name]) not in plain:
            try:
                stored[name] = read(stored[name])
            except Exception as error:
                raise _unfit(signature, name, error) from None
        if name in positional:
            args.append(stored.pop(name))
    return args, stored


def _plan(
    signature: Signature, frozen_notes: bytes, *names: str
) -> tuple[set[str], list[tuple[str, Collection[type], Read]]]:
    """The arguments to pass by position; and for each argument, what needs reading, and how."""
    notes, reads = marshal.loads(frozen_notes), []
    try:
        binding, count = signature.rebind(names, notes["args"], notes.get("order", 0))
        types = dict(notes.get("types", ()))
    except (TypeError, LookupError):
        raise InvalidJob("the notes on its arguments are corrupt") from None
    reader = Reader(signature.classes, notes.get("odd", ()), strict=True)
    for name, hint in zip(names, binding.hints, strict=True):
        plain: Collection[type] = () if name in types else hint.plain
        try:
            reads.append((name, plain, reader.checked(types.get(name), hint)))
        except Exception as error:
            raise _unfit(signature, name, error) from None
    return set(names[:count]), reads


_shared_plan = functools.lru_cache(1024)(_plan)


def _from_plain_json(
    signature: Signature, stored: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """For `SchedulerJob(typed=True)`, where `*args` is a list and `**kwargs` may be a dict."""
    if type(stored.get(signature.more or NOTES)) is dict:
        stored |= stored.pop(signature.more or NOTES)
    rest = stored.pop(signature.rest or NOTES, [])
    if type(rest) is not list:
        raise signature.refusal(f"its argument {signature.rest!r} must be a list")
    leading = [name for name in signature.orders[0] if rest or name not in signature.keywords]
    while leading and not rest and leading[-1] not in stored:
        leading.pop()
    args = []
    for name in leading:
        if name in stored:
            args.append(_convert(signature, name, name, stored.pop(name)))
        elif (declared := signature.declared.parameters[name]).default is declared.empty:
            raise signature.refusal(f"it is missing the argument {name!r}")
        else:
            args.append(declared.default)
    args += [_convert(signature, f"{signature.rest}", signature.rest, item) for item in rest]
    signature.bind(len(args), tuple(stored), 0)  # raises for a missing or unknown argument
    for name, data in stored.items():
        parameter = name if name in signature.keywords else signature.more
        stored[name] = _convert(signature, name, parameter, data)
    return args, stored


def _convert(signature: Signature, name: str, parameter: str | None, data: Any) -> Any:
    try:
        return by_annotation(signature.hint(parameter), data)
    except Exception as error:
        raise _unfit(signature, name, error) from None


def by_annotation(hint: Hint, data: Any) -> Any:
    if hint.annotation is Any and hint.unresolved:
        raise Unfit(f"its annotation cannot be evaluated: {hint.unresolved}")
    if hint.annotation is Any or type(data) is hint.annotation:
        return data
    return by_pydantic.read(hint.annotation, data)


class ValueType(NamedTuple):
    """What is known of a value that is not an argument, such as a result."""

    classes: Classes
    hint: Hint

    def write(self, value: object) -> tuple[Any, str]:
        """JSON values, and their note as JSON."""
        writer = Writer(self.classes, strict=False)
        data, note = writer.write(value, self.hint)
        return data, to_text([note, *sorted(writer.odd)])

    def read(self, stored: Any) -> Any:
        """A value with no notes is left as it is. Raises InvalidJob."""
        if not has_notes(stored):
            return stored
        try:
            note, *odd = stored[NOTES]
            return Reader(self.classes, odd, strict=False).of(note, self.hint)(stored[VALUE])
        except Exception as error:
            raise InvalidJob(reason_for(error)) from None


def result_type(func: Function | None) -> ValueType:
    if func is None:
        return ValueType(Classes(list, {}), ANY)
    signature = signature_of(func)
    return ValueType(signature.classes, signature.hint(RESULT))


def result_from_stored(func: Function | None, stored: Any) -> Any:
    """Only a result of the application's own classes needs `func`. Raises InvalidJob."""
    _, hint = kind = result_type(func)
    if has_notes(stored):
        return kind.read(stored)
    try:
        if stored is not None and sum(_reads(cls, stored) for cls in hint.classes) > 1:
            raise Unfit("it was stored without its class, and fits more than one")
        return None if stored is None else by_annotation(hint, stored)
    except Exception as error:
        raise InvalidJob(reason_for(error)) from None


def _reads(cls: type, data: Any) -> bool:
    try:
        by_pydantic.read(cls, data)
    except Unfit:
        return False
    return True


def shown_result(stored: Any) -> Any:
    return stored[VALUE] if has_notes(stored) else stored


def has_notes(stored: Any) -> bool:
    return type(stored) is dict and stored.keys() == {VALUE, NOTES}


def _unfit(signature: Signature, name: str, error: Exception) -> InvalidJob:
    return InvalidJob(
        f"argument {name!r} of {signature.name} does not fit: {reason_for(error)}{signature.advice}"
    )


def reason_for(error: Exception) -> str:
    """The text of another's error could show the value, which may be a secret."""
    return (
        str(error) if isinstance(error, Unfit) else f"converting it raised {type(error).__name__}"
    )
