"""Makes a stored call. Both schedulers run their jobs through here."""

from __future__ import annotations

import inspect
import json
import traceback
from collections.abc import Awaitable
from typing import Any

from mistral_sched import envelope
from mistral_sched.encoding import storable
from mistral_sched.job import JobContext
from mistral_sched.loading import Loader, Unloadable, check_method_name
from mistral_sched.records import Call, Failure

MAX_ERROR_LENGTH = 16_000

_from_json = json.JSONDecoder().decode


class _Corrupt(Exception):
    """A stored field is not what `schedule()` writes."""


class Invoker:
    def __init__(self, loader: Loader, context: JobContext | None) -> None:
        self._loader = loader
        self._context = context
        self.fatal: tuple[type[BaseException], ...] = ()
        """What ends this process, through no fault of the job, and so is raised after all."""

    def invoke(self, call: Call) -> Failure | None:
        """Make the call. Whatever goes wrong is returned, never raised."""
        try:
            if self._context is None:
                return self._load_and_call(call)
            with self._context.restore(envelope.context_in(_parse("context", call.context))):
                return self._load_and_call(call)
        except _Corrupt as reason:
            return Failure(str(reason), started=False)
        except self.fatal:
            raise
        except BaseException as error:  # a job's SystemExit must not end its worker
            return Failure(_describe(error))

    def _load_and_call(self, call: Call) -> Failure | None:
        arguments = _parse_object("arguments", call.arguments)
        try:
            if call.factory_name is None:
                function = self._loader.load(call.func_name)
            else:
                function = self._load_method(call.factory_name, call.func_name)
            if call.serializers is not None:
                self._deserialize(arguments, _parse_object("serializers", call.serializers))
        except Unloadable as reason:
            return Failure(_shorten(str(reason)), started=False, unloadable=True)

        result = function(**arguments)
        if result is not None:
            _finish(result)
        return None

    def _load_method(self, factory_name: str, name: str) -> Any:
        check_method_name(name)
        method = getattr(self._loader.load(factory_name)(), name, None)
        if not callable(method):
            raise Unloadable(f"what {factory_name} returns has no method {name}")
        return method

    def _deserialize(self, arguments: dict[str, Any], serializers: dict[str, Any]) -> None:
        for name, path in serializers.items():
            if name not in arguments or not isinstance(path, str):
                raise _Corrupt("the stored job is corrupt: a serializer matches no argument")
            arguments[name] = self._loader.load(path)().deserialize(arguments[name])


def _finish(result: object) -> None:
    """Some functions return before their body has run; that must not pass for success."""
    if inspect.isawaitable(result):
        import asyncio  # slow to import, and few jobs need it

        async def wait(awaitable: Awaitable[object]) -> None:
            await awaitable

        asyncio.run(wait(result))
    elif inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError("the job returned a generator, which nothing would consume")


def _parse(field: str, text: str | None) -> Any:
    try:
        return None if text is None else _from_json(text)
    except (ValueError, TypeError, RecursionError):
        raise _Corrupt(f"the stored job is corrupt: its {field} field is not JSON") from None


def _parse_object(field: str, text: str | None) -> dict[str, Any]:
    value = _parse(field, text)
    if type(value) is dict:
        return value
    if value is None:
        return {}
    raise _Corrupt(f"the stored job is corrupt: its {field} field is not a JSON object")


def _describe(error: BaseException) -> str:
    try:
        return _shorten("".join(traceback.format_exception(error)).rstrip())
    except BaseException:
        return f"{type(error).__name__} (its traceback could not be formatted)"


def _shorten(text: str) -> str:
    if len(text) > MAX_ERROR_LENGTH:
        half = MAX_ERROR_LENGTH // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
    return storable(text)
