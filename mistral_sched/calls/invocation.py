"""Makes a stored call. Both schedulers run their jobs through here."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from types import CoroutineType, FunctionType
from typing import TYPE_CHECKING, Any, Protocol

from mistral_sched import awaiting, typed
from mistral_sched.calls import contexts, envelope, tracebacks
from mistral_sched.calls.encoding import storable
from mistral_sched.calls.loading import Loader, Unloadable, check_method_name
from mistral_sched.calls.programs import MAIN_PREFIXES, PROGRAM_HEADER
from mistral_sched.controls import Options
from mistral_sched.errors import GiveUp, InvalidJob, RetryAfter
from mistral_sched.job import JobContext
from mistral_sched.records import Failure, Job
from mistral_sched.typed.values import from_text

if TYPE_CHECKING:
    import asyncio

    from mistral_sched.calls.coroutines import Canceller

MAX_ERROR_LENGTH = 16_000

_UNFIT = "the stored job no longer fits its function"
_PLAIN_VALUES = (type(None), bool, int, float, str)
_NO_CONTEXT = contextlib.nullcontext()
_COLLECTIONS = (list, tuple, set, dict)
_CONTEXT_MANAGERS = (contextlib.ContextDecorator, contextlib.AsyncContextDecorator)


class _Corrupt(InvalidJob):
    """A stored field is not what `schedule()` writes."""


class _NotLoaded(Exception):
    """The job's function cannot be loaded. An `Unloadable` that the job raises is a failure."""


class Subject(Protocol):
    """What a call is made for. See `engine.current.CallState`."""

    job: Job
    options: Options
    result: object
    function: Callable[..., object] | None

    def note_start(self) -> None:
        """Is told, perhaps twice, that a function with a limit is about to run its first line."""

    def set_task(self, task: Canceller | None) -> None:
        """Is told how to cancel a job's coroutine, before that starts and after it has ended."""

    async def finish_steps(self) -> None:
        """Is awaited when a job's coroutine has raised."""


class Postponed(Failure):
    """The job has raised `RetryAfter`."""

    seconds: float


class Suspended(BaseException):
    """Ends the attempt of a job that waits, or gives way. The job must let it pass."""

    def __init__(self, wait: Any) -> None:
        super().__init__("the job goes on later; do not catch this")
        self.wait = wait


class Waiting(Failure):
    """The job has raised `Suspended`."""

    wait: Any
    """A `rules.workflows.Wait`, or None if it has given way."""


class Crashed(Failure):
    """What the job ran in has died under it."""


class GaveUp(Failure):
    """The job has raised `GiveUp`."""

    exception: BaseException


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
        self.context = context
        self._loader = loader
        self._in_tasks = contexts.InTasks(context) if context is not None else None

    def with_fatal(self, *errors: type[BaseException]) -> Invoker:
        return Invoker(self._loader, self.context, errors)

    def convert_result(self, func_name: str, result: object) -> object:
        """What a typed call returned. Raises InvalidJob if that cannot be made again here."""
        try:
            function = self._loader.load(func_name)
        except Unloadable as reason:
            try:
                return typed.result_from_stored(None, result)
            except InvalidJob:
                raise InvalidJob(str(reason)) from None
        return typed.result_from_stored(function, result)

    def is_coroutine(self, job: Job) -> bool:
        """Whether the call is of an `async def` function. This imports it, which may raise."""
        return job.factory_name is None and _is_coroutine_function(self._load(job.func_name, job))

    def invoke(
        self, subject: Subject, loop: asyncio.AbstractEventLoop | None = None
    ) -> Failure | None:
        """Make the call. Whatever goes wrong is returned, never raised."""
        try:
            if self.context is not None or subject.job.context is not None:
                with self._restored(subject.job, self.context):
                    _finish(self._load_and_call(subject), subject, loop)
            elif (result := self._load_and_call(subject)) is not None:
                _finish(result, subject, loop)
        except self.fatal:
            raise
        except BaseException as error:  # a job's SystemExit must not end its worker
            return _failure(error)
        return None

    async def ainvoke(self, subject: Subject) -> Failure | None:
        """As `invoke`, for a coroutine function, in the current task."""
        try:
            is_bare = self.context is None and subject.job.context is None
            with _NO_CONTEXT if is_bare else self._restored(subject.job, self._in_tasks):
                called = self._load_and_call(subject)
                subject.result = _checked(await _coroutines().await_all(called, subject))
        except GeneratorExit:  # its loop is gone
            raise
        except BaseException as error:
            return _failure(error)
        return None

    def _restored(
        self, job: Job, hook: JobContext | None
    ) -> contextlib.AbstractContextManager[object]:
        saved = envelope.context_in(parse_field("context", job.context, any_type=True))
        if saved == contexts.ERASED:
            raise _Corrupt(
                "its request context was erased when it failed, and it must not run without one; "
                "schedule it again. A JobContext with a redact() method lets jobs be retried"
            )
        if hook is not None:
            return hook.restore(saved)
        if saved not in contexts.NOTHING:
            raise _NotLoaded(
                "it was scheduled with a request context, which this process cannot restore; "
                "set context_class, or pass context= to create_scheduler"
            )
        return _NO_CONTEXT

    def _load_and_call(self, subject: Subject) -> Any:
        job = subject.job
        arguments = parse_field("arguments", job.arguments)
        try:
            if job.factory_name is None:
                function = self._load(job.func_name, job)
            else:
                function = self._load_method(job.factory_name, job)
            if job.serializers is not None:
                self._deserialize(arguments, job)
        except Unloadable as reason:
            raise _NotLoaded(reason) from None
        args: Sequence[Any] = ()
        subject.function = function
        if subject.options.typed:
            try:
                args, arguments = typed.from_stored(function, arguments)
            except InvalidJob as reason:  # an engine with other code may yet take it
                raise _NotLoaded(f"{_UNFIT}: {reason}") from None
        # A coroutine starts only when it is awaited.
        if subject.options.limit and not _is_coroutine_function(function):
            subject.note_start()
        try:
            return function(*args, **arguments)
        except TypeError as error:  # if Python refused the arguments, nothing has run
            entered = error.__traceback__ and error.__traceback__.tb_next
            if entered or type(getattr(function, "__func__", function)) is not FunctionType:
                raise
            raise _NotLoaded(f"{_UNFIT}: TypeError: {error}") from None

    def _load(self, path: str, job: Job) -> Callable[..., Any]:
        if path.startswith(MAIN_PREFIXES):
            program = envelope.headers_in(job.context).get(PROGRAM_HEADER)
            self._loader.check_program(path, None if program is None else str(program))
        if path == job.func_name:
            return self._loader.load_function(path)
        return self._loader.load(path)

    def _load_method(self, factory_name: str, job: Job) -> Any:
        name = check_method_name(job.func_name)
        return self._loader.method_of(self._load(factory_name, job)(), name, factory_name)

    def _deserialize(self, arguments: dict[str, Any], job: Job) -> None:
        for name, path in parse_field("serializers", job.serializers).items():
            if name not in arguments or not isinstance(path, str):
                raise _Corrupt("the stored job is corrupt: a serializer matches no argument")
            deserialize = self._loader.deserializer_of(self._load(path, job)(), path)
            arguments[name] = deserialize(arguments[name])


def _is_coroutine_function(function: Any) -> bool:
    if type(function) is FunctionType and not function.__dict__:  # `inspect` takes longer to tell
        return bool(function.__code__.co_flags & inspect.CO_COROUTINE)
    return inspect.iscoroutinefunction(function)


def _failure(error: BaseException) -> Failure:
    if isinstance(error, _Corrupt | _NotLoaded | contexts.SharedByTasks):
        unloadable = not isinstance(error, _Corrupt)
        return Failure(_shorten(str(error)), started=False, unloadable=unloadable)
    errors = [leaf for leaf in awaiting.leaves(error) if not awaiting.is_cancel(leaf)]
    if any(isinstance(leaf, GiveUp) for leaf in errors):
        gave_up = GaveUp(describe(error))
        gave_up.exception = error
        return gave_up
    if {*map(type, errors)} == {Suspended}:
        waiting = Waiting("")
        waiting.wait = vars(errors[0])["wait"]
        return waiting
    waits = [leaf.seconds for leaf in errors if isinstance(leaf, RetryAfter)]
    if waits and len(waits) == len(errors):  # or another error would be repeated unseen
        postponed = Postponed(f"it asked to be run again after {max(waits):g} s")
        postponed.seconds = max(waits)
        return postponed
    failure = Raised(describe(error))
    failure.exception = error
    return failure


def _finish(result: object, subject: Subject, loop: asyncio.AbstractEventLoop | None) -> None:
    if inspect.isawaitable(result):
        awaited = _coroutines().await_all(result, subject)
        result = _coroutines().run(awaited) if loop is None else awaiting.wait_on(loop, awaited)
    subject.result = _checked(result)


def _checked(result: object) -> object:
    """Some functions return before their body has run; that must not pass for success."""
    if type(result) in _PLAIN_VALUES:
        return result
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError("the job returned a generator, which nothing would consume")
    if isinstance(result, _CONTEXT_MANAGERS) and hasattr(result, "gen"):
        raise TypeError("the job returned a context manager, which nothing would enter")
    if type(result) in _COLLECTIONS:
        _refuse_unstarted_coroutines(result)
    return result


@functools.cache
def _coroutines() -> Any:
    """An import statement costs a job more than this does."""
    return importlib.import_module("mistral_sched.calls.coroutines")


def _refuse_unstarted_coroutines(collection: Any) -> None:
    items = collection.values() if type(collection) is dict else collection
    if CoroutineType in map(type, items) and any(
        inspect.iscoroutine(item) and inspect.getcoroutinestate(item) == inspect.CORO_CREATED
        for item in items
    ):
        raise TypeError("the job returned coroutines that nothing awaits; use asyncio.gather")


def parse_field(field: str, text: str | None, *, any_type: bool = False) -> Any:
    """Unless `any_type` is set, the field must be an object, and null counts as an empty one."""
    try:
        value = None if text is None else from_text(text)
    except (ValueError, TypeError, RecursionError):
        raise _Corrupt(f"the stored job is corrupt: its {field} field is not JSON") from None
    if any_type or type(value) is dict:
        return value
    if value is None:
        return {}
    raise _Corrupt(f"the stored job is corrupt: its {field} field is not a JSON object")


def describe(error: BaseException) -> str:
    try:
        return _shorten(tracebacks.formatted(error))
    except BaseException:
        return f"{type(error).__name__} (its traceback could not be formatted)"


def _shorten(text: str) -> str:
    return storable(tracebacks.shortened(text, MAX_ERROR_LENGTH))
