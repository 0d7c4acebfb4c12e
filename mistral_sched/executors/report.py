"""What a process says of its own work. It rides on the heartbeat, so a job costs no write."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from mistral_sched.clock import Clock
from mistral_sched.executors.runner import Runner

_MIN_SPAN = 1.0  # heartbeats come in quick succession when the cluster changes


class Report:
    def __init__(self, runners: Sequence[Runner], clock: Clock) -> None:
        self._runners = runners
        self._clock = clock
        self._since = clock.monotonic()
        self._ended = 0
        self._recent: dict[str, object] = {"rate": 0, "lateness": None}

    def __call__(self) -> dict[str, object]:
        runners, now = self._runners, self._clock.monotonic()
        done, failed = (sum(r.tally[ending] for r in runners) for ending in ("done", "failed"))
        if now - self._since >= _MIN_SPAN:
            late = [r.lateness.popleft() for r in runners for _ in range(len(r.lateness))]
            self._recent = {
                "rate": round((done + failed - self._ended) / (now - self._since), 2),
                "lateness": _summary(late) if late else None,
            }
            self._since, self._ended = now, done + failed
        running = sum(runner.busy for runner in runners)
        report = {"done": done, "failed": failed, "running": running, **self._recent}
        # By place in `Node.queues`, which has the runners' order.
        if stalled := [place for place, runner in enumerate(runners) if runner.stalled]:
            report["stalled"] = stalled
        return report


def _summary(seconds: list[float]) -> dict[str, float]:
    return {"median": round(statistics.median(seconds), 6), "max": round(max(seconds), 6)}
