"""What a process says of its own work. It is sent with the heartbeat, so a job costs no write."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from mistral_sched.attempts.services import AttemptServices
from mistral_sched.executors.base import Executor
from mistral_sched.executors.runner import Runner

_MIN_SPAN = 1.0  # heartbeats come in quick succession when the cluster changes


class Report:
    def __init__(
        self,
        attempts: AttemptServices,
        runners: Sequence[Runner],
        executors: Sequence[Executor],
    ) -> None:
        self._tally = attempts.recorder.tally
        self._lateness = attempts.pipeline.lateness
        self._captures = attempts.captures
        self._runners = runners
        self._executors = executors
        settings = attempts.runtime.settings
        self._names = [settings.executor_of(queue) for queue in settings.workers_by_queue]
        self._clock = attempts.runtime.store.clock.local
        self._since = self._clock.monotonic()
        self._ended = 0
        self._recent: dict[str, object] = {"rate": 0, "lateness": None}

    def take(self) -> dict[str, object]:
        runners, tally, now = self._runners, self._tally, self._clock.monotonic()
        done = tally["done"] + tally["cancelled"]
        failed = tally["failed"] + tally["retry"] + tally["gave_up"]
        if now - self._since >= _MIN_SPAN:
            late = [self._lateness.popleft() for _ in range(len(self._lateness))]
            self._recent = {
                "rate": round((done + failed - self._ended) / (now - self._since), 2),
                "lateness": _summary(late) if late else None,
            }
            self._since, self._ended = now, done + failed
        running = sum(runner.busy for runner in runners)
        report = {"done": done, "failed": failed, "running": running, **self._recent}
        report["pauses"] = list(self._captures.paused.values())
        # By place in `Node.queues`, which has the runners' order.
        report["executors"] = self._names
        if stalled := [place for place, runner in enumerate(runners) if runner.stalled]:
            report["stalled"] = stalled
        lists: dict[str, list[object]] = {}
        for executor in self._executors:
            for name, items in executor._report().items():
                lists.setdefault(name, []).extend(items)
        return report | lists


def _summary(seconds: list[float]) -> dict[str, float]:
    return {"median": round(statistics.median(seconds), 6), "max": round(max(seconds), 6)}
