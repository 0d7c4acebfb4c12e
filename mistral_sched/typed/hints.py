"""Reads an annotation once, into a check of values and a list of the classes that it names.

Pydantic checks only what it alone understands, such as `Field(gt=0)`. Given a whole model, it would
run the model's validators again, and those may change it.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import sys
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ForwardRef, Literal, TypeVar, Union, get_args, get_origin

from mistral_sched.typed import by_pydantic
from mistral_sched.typed.by_pydantic import Unfit

Check = Callable[[Any, set[str]], None]
"""Raises `Unfit`. Adds to the set what is odd but legal, such as a TypedDict's spare key."""

_NONE = type(None)
ALWAYS_JSON: frozenset[type] = frozenset({str, int, bool, _NONE})
_JSON_SCALARS = ALWAYS_JSON | {float}
_NUMBERS: dict[type, tuple[type, ...]] = {float: (int, float), complex: (int, float, complex)}
_COLLECTION_MODULES = ("builtins", "collections", "collections.abc")
_QUALIFIERS = ("Final", "NotRequired", "ReadOnly", "Required")


class Hint:
    """An annotation. One that cannot be evaluated, as under `TYPE_CHECKING`, allows any value."""

    def __init__(self, annotation: Any, names: dict[str, Any]) -> None:
        self.unresolved: str | None = None
        self.classes: list[type] = []
        """The enums and the classes with fields that it names, at any depth."""
        self.for_pydantic: list[Any] = []
        """Its parts that Pydantic may know how to write."""
        self._recursive: dict[object, Check] = {}
        self.annotation = self._resolve(annotation, names)
        self.check = self._compile(self.annotation, names)
        options = get_args(self.annotation) if _is_union(self.annotation) else [self.annotation]
        self.sure = frozenset(option for option in options if isinstance(option, type))
        """Values of exactly these types need no check."""
        allowed = {*self.sure, *(_NUMBERS[float] if float in self.sure else ())}
        self.plain = _JSON_SCALARS if self.check is _anything else _JSON_SCALARS & allowed
        """Nor do these need a note, except for NaN and the infinities."""

    def _resolve(self, annotation: Any, names: dict[str, Any]) -> Any:
        holder = types.SimpleNamespace(__annotations__={"it": annotation})
        try:
            # With locals of its own, typing reuses no result from another module's namespace.
            return typing.get_type_hints(holder, names, {}, include_extras=True)["it"]
        except Exception as error:
            self.unresolved = str(error)
            return Any

    def _compile(self, annotation: Any, names: dict[str, Any]) -> Check:
        origin, args = get_origin(annotation) or annotation, get_args(annotation)
        if origin is Annotated and args:
            return self._annotated(annotation, names)
        if origin is Literal:
            self._name_classes(map(type, args))
            return _one_of(args)
        if _is_union(annotation):
            return _either([self._compile(arg, names) for arg in args], annotation)
        parts = [_anything if arg is ... else self._compile(arg, names) for arg in args]
        if getattr(origin, "_name", None) in _QUALIFIERS and parts:
            return parts[0]
        if origin is Any or origin is object or getattr(origin, "_is_protocol", False):
            return _anything
        if not isinstance(origin, type) or hasattr(origin, "__required_keys__"):
            return self._named(origin, names)
        if origin is tuple and parts and args[-1] is not ...:
            return _tuple_of(parts)
        if origin.__module__ in _COLLECTION_MODULES and parts and issubclass(origin, Iterable):
            return _collection_of(origin, parts)
        if parts:  # what a generic's fields hold is known only from its arguments
            self.for_pydantic.append(annotation)
        return self._instance(origin)

    def _named(self, annotation: Any, names: dict[str, Any]) -> Check:
        """What stands for another type, which may in turn name it."""
        if annotation is None:
            return self._instance(_NONE)
        is_text = isinstance(annotation, str | ForwardRef)
        key = (annotation, names.get("__name__")) if is_text else id(annotation)
        if key not in self._recursive:
            self._recursive[key] = lambda value, odd: self._recursive[key](value, odd)
            self._recursive[key] = self._expand(annotation, names)
        return self._recursive[key]

    def _expand(self, annotation: Any, names: dict[str, Any]) -> Check:
        if isinstance(annotation, type):
            return self._typed_dict(annotation)
        if isinstance(annotation, TypeVar):
            meant = annotation.__bound__ or Any
        elif isinstance(annotation, str | ForwardRef):
            meant = annotation
        elif hasattr(annotation, "__supertype__"):  # a NewType
            meant = annotation.__supertype__
        else:  # a `type` statement's alias, which is evaluated only now
            names = names_around(annotation) | {"it": annotation}
            meant = self._resolve("getattr(it, '__value__', object)", names)
        return self._compile(self._resolve(meant, names), names)

    def _typed_dict(self, cls: Any) -> Check:
        names = names_around(cls)
        declared = {key: self._resolve(part, names) for key, part in annotations_of(cls).items()}
        checks = {key: self._compile(part, names) for key, part in declared.items()}
        # Under `from __future__ import annotations`, `__required_keys__` misses this qualifier.
        required = [key for key in cls.__required_keys__ if "NotRequired" not in str(declared[key])]

        def check(value: Any, odd: set[str]) -> None:
            if not isinstance(value, dict):
                raise _wrong(cls, value)
            if missing := [key for key in required if key not in value]:
                raise Unfit(f"{cls.__name__} needs the key {missing[0]!r}")
            for key, item in value.items():
                if key in checks:
                    _check_part(checks[key], item, odd, key)
                else:
                    odd.add(f"{cls.__name__} has no key {key!r}")

        return check

    def _annotated(self, annotation: Any, names: dict[str, Any]) -> Check:
        inner, *metadata = get_args(annotation)
        self.for_pydantic.append(annotation)
        alone = Hint(inner, names) if not self._recursive else None
        check = self._compile(inner, names)
        if alone is None or alone.classes:
            # Of a collection of models, Pydantic is to judge only the collection.
            inner = get_origin(inner) or inner
            if getattr(inner, "__module__", None) not in _COLLECTION_MODULES:
                return check
        constraints = by_pydantic.check_of(Annotated[(inner, *metadata)])
        may_change = any(hasattr(each, "func") for each in metadata)  # a validator

        def both(value: Any, odd: set[str]) -> None:
            check(value, odd)
            constraints(copy.deepcopy(value) if may_change else value)

        return both

    def _instance(self, cls: Any) -> Check:
        self.for_pydantic.append(cls)
        # `Page(items=...)` is no instance of the model `Page[Order]`, but will do for one.
        base = getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls
        self._name_classes([cls, base])
        accepted = _NUMBERS.get(cls, base)
        refused = bool if cls in (int, *_NUMBERS) else ()
        stands_in = hasattr(cls, "__get_pydantic_core_schema__") and not is_named(cls)
        otherwise = by_pydantic.check_of(cls) if stands_in else None  # as EmailStr does for str

        def check(value: Any, odd: set[str]) -> None:
            if type(value) is cls or (
                isinstance(value, accepted) and not isinstance(value, refused)
            ):
                return
            if otherwise is None:
                raise _wrong(cls, value)
            otherwise(value)

        return check

    def _name_classes(self, classes: Iterable[type]) -> None:
        self.classes = list(dict.fromkeys([*self.classes, *filter(is_named, classes)]))


def is_named(cls: type) -> bool:
    """Whether its values are stored with its name: an enum, model, dataclass or named tuple."""
    return (
        issubclass(cls, enum.Enum)
        or by_pydantic.is_model(cls)
        or dataclasses.is_dataclass(cls)
        or (issubclass(cls, tuple) and hasattr(cls, "_field_defaults"))
    )


def names_around(thing: Any) -> dict[str, Any]:
    """What the annotations of a class, a function or an alias may refer to."""
    module = sys.modules.get(getattr(thing, "__module__", ""))
    names = getattr(thing, "__globals__", None) or getattr(module, "__dict__", {})
    own = list(getattr(thing, "__type_params__", ()))
    if isinstance(thing, type):
        own += [thing, *(each for each in vars(thing).values() if isinstance(each, type))]
    return names | {each.__name__: each for each in own} if own else names


def annotations_of(cls: type) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
    return getattr(cls, "__annotations__", {})


def _is_union(annotation: Any) -> bool:
    return get_origin(annotation) in (Union, types.UnionType)


def _anything(value: Any, odd: set[str]) -> None:
    pass


def _one_of(allowed: tuple[Any, ...]) -> Check:
    def check(value: Any, odd: set[str]) -> None:
        if not any(type(value) is type(each) and value == each for each in allowed):
            raise Unfit(f"expected one of {', '.join(map(repr, allowed))}")

    return check


def _either(options: list[Check], annotation: Any) -> Check:
    def check(value: Any, odd: set[str]) -> None:
        oddities, nearest = [], None
        for option in options:
            found: set[str] = set()
            try:
                option(value, found)
            except Unfit as unfit:
                nearest = nearest or (unfit if unfit.path else None)
                continue
            if not found:
                return
            oddities.append(found)
        if not oddities:
            raise nearest or _wrong(annotation, value)
        odd |= min(oddities, key=len)

    return check


def _tuple_of(parts: list[Check]) -> Check:
    def check(value: Any, odd: set[str]) -> None:
        if not isinstance(value, tuple):
            raise _wrong(tuple, value)
        if len(value) != len(parts):
            raise Unfit(f"expected {len(parts)} items, not {len(value)}")
        for index, (part, item) in enumerate(zip(parts, value, strict=True)):
            _check_part(part, item, odd, index)

    return check


def _collection_of(cls: type[Any], parts: list[Check]) -> Check:
    has_values = issubclass(cls, Mapping) and len(parts) > 1

    def check(value: Any, odd: set[str]) -> None:
        if not isinstance(value, cls):
            raise _wrong(cls, value)
        index = 0
        try:
            for index, item in enumerate(value):  # noqa: B007
                parts[0](item, odd)
                if has_values:
                    parts[1](value[item], odd)
        except Unfit as unfit:
            raise unfit.within(index) from None

    return check


def _check_part(check: Check, value: Any, odd: set[str], place: object) -> None:
    try:
        check(value, odd)
    except Unfit as unfit:
        raise unfit.within(place) from None


def _wrong(annotation: Any, value: object) -> Unfit:
    wanted = annotation.__name__ if isinstance(annotation, type) else annotation
    return Unfit(f"expected {wanted}, not {type(value).__name__}")
