"""Makes a stored call. Both schedulers run their jobs through here."""

from __future__ import annotations

import contextlib
import inspect
import json
import traceback
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import Any

from mistral_sched.calls import envelope
from mistral_sched.calls.encoding import storable
from mistral_sched.calls.loading import Loader, Unloadable, check_method_name, check_program
from mistral_sched.calls.programs import MAIN_PREFIXES, PROGRAM_HEADER
from mistral_sched.job import JobContext
from mistral_sched.records import Call, Failure

MAX_ERROR_LENGTH = 16_000

_PLAIN_VALUES = (bool, int, float, str)
_COLLECTIONS = (list, tuple, set, dict)
_CONTEXT_MANAGERS = (contextlib.ContextDecorator, contextlib.AsyncContextDecorator)

_from_json = json.JSONDecoder().decode


class _Corrupt(Exception):
    """A stored field is not what `schedule()` writes."""


Cancel = Callable[[], object]
OnTask = Callable[[Cancel], None]
"""Is told how to cancel a job's coroutine, from any thread, before that starts."""


class Raised(Failure):
    """A failure that came from an exception."""

    exception: BaseException


class Invoker:
    """`fatal` is what ends this process, through no fault of the job, and so is raised."""

    def __init__(
        self,
        loader: Loader,
        context: JobContext | None,
        fatal: tuple[type[BaseException], ...] = (),
    ) -> None:
        self.fatal = fatal
        self._loader = loader
        self._context = context

    def with_fatal(self, *errors: type[BaseException]) -> Invoker:
        return Invoker(self._loader, self._context, errors)

    def preload(self, call: Call) -> None:
        """Import what the call needs. `invoke` reports any failure."""
        with contextlib.suppress(Unloadable):
            self._load(call.factory_name or call.func_name, call)

    def invoke(self, call: Call, on_task: OnTask) -> Failure | None:
        """Make the call. Whatever goes wrong is returned, never raised."""
        try:
            if self._context is None:
                return self._load_and_call(call, on_task)
            with self._context.restore(envelope.context_in(_parse("context", call.context))):
                return self._load_and_call(call, on_task)
        except _Corrupt as reason:
            return Failure(str(reason), started=False)
        except self.fatal:
            raise
        except BaseException as error:  # a job's SystemExit must not end its worker
            failure = Raised(describe(error))
            failure.exception = error
            return failure

    def _load_and_call(self, call: Call, on_task: OnTask) -> Failure | None:
        arguments = _parse_object("arguments", call.arguments)
        try:
            if call.factory_name is None:
                function = self._load(call.func_name, call)
            else:
                function = self._load_method(call.factory_name, call)
            if call.serializers is not None:
                self._deserialize(arguments, call)
        except Unloadable as reason:
            return Failure(_shorten(str(reason)), started=False, unloadable=True)

        result = function(**arguments)
        if result is not None and type(result) not in _PLAIN_VALUES:
            _finish(result, on_task)
        return None

    def _load(self, path: str, call: Call) -> Callable[..., Any]:
        if path.startswith(MAIN_PREFIXES):
            check_program(path, envelope.headers_in(call.context).get(PROGRAM_HEADER))
        return self._loader.load(path)

    def _load_method(self, factory_name: str, call: Call) -> Any:
        name = check_method_name(call.func_name)
        method = getattr(self._load(factory_name, call)(), name, None)
        if not callable(method):
            raise Unloadable(f"what {factory_name} returns has no method {name}")
        return method

    def _deserialize(self, arguments: dict[str, Any], call: Call) -> None:
        for name, path in _parse_object("serializers", call.serializers).items():
            if name not in arguments or not isinstance(path, str):
                raise _Corrupt("the stored job is corrupt: a serializer matches no argument")
            arguments[name] = self._load(path, call)().deserialize(arguments[name])


def _finish(result: object, on_task: OnTask) -> None:
    """Some functions return before their body has run; that must not pass for success."""
    if inspect.isawaitable(result):
        import asyncio  # slow to import, and few jobs need it

        async def run(awaitable: Awaitable[object]) -> object:
            loop, task = asyncio.get_running_loop(), asyncio.current_task()
            assert task is not None
            on_task(lambda: loop.call_soon_threadsafe(task.cancel))
            return await _await_all(awaitable)

        result = asyncio.run(run(result))
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError("the job returned a generator, which nothing would consume")
    if isinstance(result, _CONTEXT_MANAGERS) and hasattr(result, "gen"):
        raise TypeError("the job returned a context manager, which nothing would enter")
    if type(result) in _COLLECTIONS:
        _refuse_unstarted_coroutines(result)


async def _await_all(awaitable: Awaitable[object]) -> object:
    """A wrapper that lacks an `await` returns the real work as its result."""
    result = await awaitable
    while inspect.isawaitable(result) and result is not awaitable:  # a client may return itself
        awaitable = result
        result = await awaitable
    return result


def _refuse_unstarted_coroutines(collection: Any) -> None:
    items = collection.values() if type(collection) is dict else collection
    if CoroutineType in map(type, items) and any(
        inspect.iscoroutine(item) and inspect.getcoroutinestate(item) == inspect.CORO_CREATED
        for item in items
    ):
        raise TypeError("the job returned coroutines that nothing awaits; use asyncio.gather")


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


def describe(error: BaseException) -> str:
    try:
        return _shorten("".join(traceback.format_exception(error)).rstrip())
    except BaseException:
        return f"{type(error).__name__} (its traceback could not be formatted)"


def _shorten(text: str) -> str:
    if len(text) > MAX_ERROR_LENGTH:
        half = MAX_ERROR_LENGTH // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
    return storable(text)
