"""Takes a model, a dataclass or a named tuple apart, and puts it together again.

As with `copy`, no validator or `__post_init__` runs. They have run once, and a second run could
change the value.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from types import MemberDescriptorType
from typing import Annotated, Any, NamedTuple

from mistral_sched.typed.by_pydantic import Unfit, is_model
from mistral_sched.typed.hints import Hint, annotations_of, names_around

ANY = Hint(Any, {})

Default = Callable[[dict[str, Any]], object]
"""Makes a value for a field that a deploy has added, from those of the other fields."""


class Field(NamedTuple):
    hint: Hint
    key: str | None
    """What it is shown as: its name or its alias. A private or excluded one is not shown."""
    default: Default | None = None


class Layout:
    """Of a dataclass."""

    checks_itself = False
    """Whether its values were validated when they were made."""
    keeps_extras = False

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.fields = self._declared()
        self.order = tuple(self.fields)
        self.names = {field.key: name for name, field in self.fields.items() if field.key}
        self._slots = [
            name
            for base in cls.__mro__
            for name, member in vars(base).items()
            if type(member) is MemberDescriptorType and not name.startswith("__")
        ]

    def _declared(self) -> dict[str, Field]:
        try:
            object.__new__(self.cls)
        except TypeError:
            raise Unfit(f"a {self.cls.__name__} holds more than its fields") from None
        if fields := getattr(self.cls, "__pydantic_fields__", None):
            return self._of_pydantic(fields)
        return {
            field.name: Field(Hint(field.type, self._names_for(field)), field.name, _default(field))
            for field in dataclasses.fields(self.cls)
        }

    def _names_for(self, field: dataclasses.Field[Any]) -> dict[str, Any]:
        """An inherited field's annotation is read in the module that wrote it."""
        return next(
            names_around(base)
            for base in reversed(self.cls.__mro__)
            if field in vars(base).get("__dataclass_fields__", {}).values()
        )

    def _of_pydantic(self, fields: Mapping[str, Any]) -> dict[str, Field]:
        self.checks_itself = True
        names, declared = names_around(self.cls), {}
        for name, info in fields.items():
            annotation = info.annotation
            if info.metadata:
                annotation = Annotated[(annotation, *info.metadata)]
            key = None if info.exclude else info.serialization_alias or name
            default = None if info.is_required() else functools.partial(_pydantic_default, info)
            declared[name] = Field(Hint(annotation, names), key, default)
        return declared

    def state(self, value: Any) -> dict[str, Any]:
        """All its attributes, declared or not."""
        state = dict(getattr(value, "__dict__", ()))
        state.pop("__orig_class__", None)  # typing's own note on `Box[int](1)`
        for name in self._slots:
            if hasattr(value, name):
                state[name] = getattr(value, name)
        return state

    def extras(self, value: Any) -> Mapping[str, Any]:
        return {}

    def unset(self, value: Any) -> tuple[str, ...]:
        return ()

    def build(self, state: dict[str, Any], extras: dict[str, Any], unset: Collection[str]) -> Any:
        return self._fill(object.__new__(self.cls), state)

    def _fill(self, value: Any, state: dict[str, Any]) -> Any:
        for name in self._slots:
            if name in state:
                object.__setattr__(value, name, state.pop(name))
        if state:
            vars(value).update(state)
        return value


class _ModelLayout(Layout):
    def _declared(self) -> dict[str, Field]:
        self.cls.model_rebuild(raise_errors=False)  # in an engine, nothing may have used it yet
        self.keeps_extras = self.cls.model_config.get("extra") == "allow"
        self._private = self.cls.__private_attributes__
        fields = self._of_pydantic(self.cls.model_fields)
        self._public = list(fields)
        self._is_root = self.cls.__pydantic_root_model__
        for name, private in self._private.items():
            fields[name] = Field(ANY, None, _private_default(private))
        return fields

    def state(self, value: Any) -> dict[str, Any]:
        state = super().state(value)
        state.pop("__pydantic_private__", None)  # where a RootModel keeps it
        return state | (value.__pydantic_private__ or {})

    def extras(self, value: Any) -> Mapping[str, Any]:
        return value.__pydantic_extra__ or {}

    def unset(self, value: Any) -> tuple[str, ...]:
        given = value.__pydantic_fields_set__
        return tuple(name for name in (*self._public, *self.extras(value)) if name not in given)

    def build(self, state: dict[str, Any], extras: dict[str, Any], unset: Collection[str]) -> Any:
        value, put = object.__new__(self.cls), object.__setattr__
        private = None
        if self._private:
            private = {name: state.pop(name) for name in self._private if name in state}
        if self._slots:
            self._fill(value, state)
        else:
            put(value, "__dict__", state)
        if self._private or not self._is_root:  # a RootModel's class has these two as None
            put(value, "__pydantic_private__", private)
        if not self._is_root:
            put(value, "__pydantic_extra__", extras if self.keeps_extras else None)
        given = {*self._public, *extras}
        put(value, "__pydantic_fields_set__", given.difference(unset) if unset else given)
        return value


class _TupleLayout(Layout):
    def _declared(self) -> dict[str, Field]:
        base = next(base for base in self.cls.__mro__ if "_fields" in vars(base))
        hints, names, defaults = annotations_of(base), names_around(base), base._field_defaults
        return {
            name: Field(
                Hint(hints.get(name, Any), names),
                name,
                _constant(defaults[name]) if name in defaults else None,
            )
            for name in base._fields
        }

    def state(self, value: Any) -> dict[str, Any]:
        return dict(zip(self.fields, value, strict=True)) | super().state(value)

    def build(self, state: dict[str, Any], extras: dict[str, Any], unset: Collection[str]) -> Any:
        return self._fill(tuple.__new__(self.cls, [state.pop(name) for name in self.fields]), state)


@functools.lru_cache(4096)
def layout_of(cls: Any) -> Layout:
    if is_model(cls):
        return _ModelLayout(cls)
    return Layout(cls) if dataclasses.is_dataclass(cls) else _TupleLayout(cls)


def _constant(value: object) -> Default:
    return lambda others: value


def _default(field: dataclasses.Field[Any]) -> Default | None:
    if (factory := field.default_factory) is not dataclasses.MISSING:
        return lambda others: factory()
    return None if field.default is dataclasses.MISSING else _constant(field.default)


def _pydantic_default(info: Any, others: dict[str, Any]) -> object:
    return info.get_default(call_default_factory=True, validated_data=others)


def _private_default(private: Any) -> Default | None:
    from pydantic_core import PydanticUndefined

    if factory := private.default_factory:
        return lambda others: factory()
    return None if private.default is PydanticUndefined else lambda others: private.get_default()
