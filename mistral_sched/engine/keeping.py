"""Decides which jobs leave a record, and makes it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from mistral_sched.calls import envelope
from mistral_sched.calls.encoding import encode_value
from mistral_sched.config.settings import Settings
from mistral_sched.controls import Controls, readable
from mistral_sched.records import Finished
from mistral_sched.stores.base import Store
from mistral_sched.stores.history import Removed

if TYPE_CHECKING:
    from mistral_sched.engine.attempt import Attempt
    from mistral_sched.engine.current import CallState


class Keeping:
    def __init__(self, store: Store, settings: Settings) -> None:
        self.history = store.history
        self._clock = store.clock
        self._retention = settings.finished_job_retention
        self._node = settings.node_name
        self._max_size = settings.max_job_size

    def seconds(self, controls: Controls) -> float:
        return self._retention if controls.keep is None else controls.keep

    def among(self, runs: Sequence[Attempt]) -> list[Attempt]:
        """Those that leave a record."""
        no_record = (0,) if self._retention else (0, None)  # as `seconds`, with no call for each
        return [run for run in runs if run.controls.keep not in no_record]

    def encode_result(self, run: CallState) -> None:
        """Encode the result now, before the job's objects can change, or drop it if not kept."""
        kept = self.seconds(run.controls)
        run.result = encode_value(run.result, self._max_size, run.typed_function) if kept else None

    def record_of(self, run: CallState, outcome: str, result: object) -> Finished:
        return self.records_of([(run, outcome, result)])[0]

    def records_of(self, endings: Iterable[tuple[CallState, str, object]]) -> list[Finished]:
        """From each run, its outcome and its result. They lack the key, which the store knows."""
        monotonic, now = self._clock.local.monotonic(), self._clock.earliest()
        offset, records = now - monotonic, []
        for run, outcome, result in endings:
            capture, controls = run.capture, run.controls
            call, started = capture.call, run.started_at
            text, problem = encode_value(result, self._max_size, run.typed_function)
            fields = (
                capture.id,
                outcome,
                (run.finished_at or monotonic) + offset,
                now + (self._retention if controls.keep is None else controls.keep),
                call.func_name,
                controls.queue,
                capture.attempt,
                self._node,
                None if started is None else started + offset,
                call.context and envelope.schedule_in(call.context),
                controls.typed,
                text,
                problem and f"its result {problem}",
                capture.owner,
                None,
            )
            records.append(Finished._make(fields))
        return records

    def record_of_removed(self, job: Removed) -> Finished | None:
        """For a job that was cancelled as it waited."""
        controls, now = readable(job.controls), self._clock.earliest()
        if not (seconds := self.seconds(controls)):
            return None
        return Finished(
            id=job.id,
            outcome="cancelled",
            finished_at=now,
            expires_at=now + seconds,
            func_name=job.func_name,
            queue=controls.queue,
            attempt=job.attempt,
            node=self._node,
            recurring=envelope.schedule_in(job.context),
            key=job.key,
        )
