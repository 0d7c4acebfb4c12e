"""The pods that exist. A listing is the truth, and a watch only brings news sooner."""

from __future__ import annotations

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable

from mistral_sched.executors.kubernetes.api import Api, ApiError, Json
from mistral_sched.executors.kubernetes.pods import Marks, Pod, read_pod

_WATCH_FOR = 50
_SILENCE = 10.0
"""While pods are about, a watch that says nothing for so long is not trusted."""
_MIN_GAP = 1.0


class Listing:
    """For one thread. The watch has another, which only queues events and calls `on_news`."""

    def __init__(
        self, api: Api, marks: Marks, now: Callable[[], float], on_news: Callable[[], None]
    ) -> None:
        self.pods: dict[str, Pod] = {}
        """By name."""
        self.vanished: deque[Pod] = deque()
        self._api = api
        self._marks = marks
        self._now = now
        self._on_news = on_news
        self._events: deque[Json] = deque()
        self._watching = False
        self.listed_at = self._heard_at = -math.inf

    def apply_news(self) -> None:
        while self._events:
            event, self._heard_at = self._events.popleft(), self._now()
            if event.get("type") == "END":
                self._watching = False
            elif pod := read_pod(event["object"], self._marks):
                self._put(pod)
                if event["type"] == "DELETED":
                    self.vanished.append(self.pods.pop(pod.name))

    def add_created(self, created: Json) -> None:
        if pod := read_pod(created, self._marks):
            self._put(pod)

    def _put(self, pod: Pod) -> None:
        if (old := self.pods.get(pod.name)) and old.uid != pod.uid:
            self.vanished.append(old)
        self.pods[pod.name] = pod

    def distrust(self) -> None:
        self._watching = False

    def list_at(self, *, busy: bool) -> float:
        if not self._watching:
            return self.listed_at + _MIN_GAP
        return min(self.listed_at + _WATCH_FOR, self._heard_at + _SILENCE if busy else math.inf)

    def list(self) -> None:
        answer = self._api.list(self._marks.selector)
        found = {p.name: p for item in answer["items"] if (p := read_pod(item, self._marks))}
        self.vanished += [self.pods.pop(name) for name in self.pods.keys() - found.keys()]
        for pod in found.values():
            self._put(pod)
        self.listed_at = self._heard_at = self._now()
        self._events, self._watching = deque(), True
        version = answer["metadata"]["resourceVersion"]
        threading.Thread(
            target=self._watch,
            args=(self._events, version),
            name="mistral_sched-watch",
            daemon=True,
        ).start()

    def close(self) -> None:
        self._events = deque()

    def _watch(self, events: deque[Json], version: str) -> None:
        """It ends at an error, such as a 410, or once a later listing has replaced it."""
        with contextlib.suppress(ApiError):
            for event in self._api.watch(self._marks.selector, version, _WATCH_FOR + 5):
                if events is not self._events or event.get("type") == "ERROR":
                    break
                events.append(event)
                self._on_news()
        events.append({"type": "END"})
        self._on_news()
