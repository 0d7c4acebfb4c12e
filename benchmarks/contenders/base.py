"""What a contender implements, and the producers that drive it."""

from __future__ import annotations

import abc
import asyncio
import functools
import itertools
import math
import random
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

Arguments = dict[str, Any]
TEXT = " ".join(random.Random(0).choices([word for word in dir(math) if word.isalpha()], k=3000))[
    :10_000
]
Kind = Literal["typed", "untyped", "limited", "failing once", "async def", "nested model", "10 KB"]


@dataclass(frozen=True)
class Load:
    """Jobs to schedule, until `count` are stored or `duration` is over."""

    count: float = math.inf
    duration: float = math.inf
    producers: int = 1
    per_call: int = 1
    rate: float = math.inf
    """Calls a second. Without it, a producer calls again as soon as a call returns."""
    delay: tuple[float, float] = (0, 0)
    due_at: float | None = None
    """One due time for all, instead of `delay`."""
    seconds: float = 0
    """How long each job takes."""
    first: int = 0
    feature: Literal["session", "async_session", "skip", "serial", "limited", "queued"] | None = (
        None
    )
    """A contender that has it has a method `schedule_<feature>`, which also takes the load."""
    keys: range | None = None
    """The jobs take these in turn. Without them, each job has a key of its own."""
    queue: str = "default"
    """Only ours heeds it, and only with a feature."""
    kind: Kind = "typed"
    """The peers heed only "10 KB"."""

    def key(self, number: int) -> str:
        if self.keys is None:
            return f"job-{number}"
        return f"key-{self.keys[(number - self.first) % len(self.keys)]}"


class Plan:
    """Deals a load's calls out to its producers, and notes when each job is due."""

    def __init__(self, load: Load) -> None:
        self.load = load
        self.began = time.time()
        self.due: dict[int, float] = {}
        self._calls = itertools.count()
        self._random = random.Random(load.first)

    def turns(self) -> Iterator[tuple[float, range]]:
        """For each call, how long to wait before it, and its jobs' numbers."""
        load = self.load
        for call in self._calls:
            start, elapsed = call * load.per_call, time.time() - self.began
            if start >= load.count or max(elapsed, call / load.rate) >= load.duration:
                return
            end = int(min(start + load.per_call, load.count))
            yield call / load.rate - elapsed, range(load.first + start, load.first + end)

    def call(self, numbers: range) -> tuple[list[Arguments], float]:
        """The jobs' arguments and their delay. The clock starts now."""
        load = self.load
        jobs = [{"number": number, "seconds": load.seconds} for number in numbers]
        if load.kind == "10 KB":
            jobs = [job | {"text": TEXT} for job in jobs]
        now = time.time()
        delay = self._random.uniform(*load.delay) if load.due_at is None else load.due_at - now
        self.due.update(dict.fromkeys(numbers, now + delay))
        return jobs, delay


class Contender(abc.ABC):
    """A scheduler embedded in one process, with its producers."""

    def __init__(self, url: str, **options: Any) -> None:
        self.url = url
        self.options = options

    @abc.abstractmethod
    def install(self) -> None:
        """Create the tables."""

    @abc.abstractmethod
    def start(self) -> None:
        """Begin to run jobs."""

    @abc.abstractmethod
    def produce(self, plan: Plan) -> None: ...

    def method_for(self, load: Load) -> Callable[..., Any]:
        if load.feature is None:
            return self.schedule
        return functools.partial(getattr(self, f"schedule_{load.feature}"), load=load)


class Threaded(Contender):
    @abc.abstractmethod
    def schedule(self, jobs: Sequence[Arguments], delay: float) -> None:
        """Store the jobs durably, in one call if there is such a call."""

    def produce(self, plan: Plan) -> None:
        schedule = self.method_for(plan.load)

        def producer(_: int) -> None:
            for pause, numbers in plan.turns():
                if pause > 0:
                    time.sleep(pause)
                schedule(*plan.call(numbers))

        with ThreadPoolExecutor(plan.load.producers) as pool:
            list(pool.map(producer, range(plan.load.producers)))


class Asynchronous(Contender):
    """Producers are tasks on the workers' own loop, so that no call pays for a thread switch."""

    def __init__(self, url: str, **options: Any) -> None:
        import uvloop

        super().__init__(url, **options)
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @abc.abstractmethod
    async def schedule(self, producer: int, jobs: Sequence[Arguments], delay: float) -> None: ...

    @functools.cached_property
    def sessions(self) -> Callable[[], Any]:
        """Makes an application's AsyncSession, on a pool of asyncpg connections."""
        from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

        return async_sessionmaker(create_async_engine(self.url.replace("://", "+asyncpg://", 1)))

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def produce(self, plan: Plan) -> None:
        schedule = self.method_for(plan.load)

        async def producer(index: int) -> None:
            for pause, numbers in plan.turns():
                if pause > 0:
                    await asyncio.sleep(pause)
                await schedule(index, *plan.call(numbers))

        async def producers() -> None:
            await asyncio.gather(*map(producer, range(plan.load.producers)))

        self.run(producers())


MAX_PRODUCERS = 16
