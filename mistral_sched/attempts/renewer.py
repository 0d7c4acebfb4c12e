"""Keeps captures from expiring, and finds out which are lost."""

from __future__ import annotations

from collections.abc import Sequence

from mistral_sched.attempts.captures import Captures
from mistral_sched.attempts.run import Run
from mistral_sched.batches import batched
from mistral_sched.clock import Clock
from mistral_sched.config.settings import Settings
from mistral_sched.loop import Loop
from mistral_sched.stores.base import JobTable

_MAX_TICK = 0.5
_MAX_PERIOD = 5.0  # a renewal is also how a job learns that it is cancelled


class Renewer(Loop):
    def __init__(
        self, table: JobTable, captures: Captures, clock: Clock, settings: Settings
    ) -> None:
        super().__init__()
        self._captures = captures
        self._table = table
        self._clock = clock
        self._batch_size = settings.batch_size
        self._period = min(settings.captured_job_timeout / 3, _MAX_PERIOD)  # two in a row may fail
        self._hurried = False

    def hurry(self) -> None:
        """Renew every capture now."""
        self._hurried = True
        self.wake()

    def run_once(self) -> float:
        held = self._captures.valid()
        for owner in {run.owner for run in held}:
            owner.give_back_stale()
        now = self._clock.monotonic()
        period = self._period
        if self._hurried:
            self._hurried, period = False, 0
        if any(now - run.confirmed_at >= period for run in held):
            # Younger captures come along, so that renewals fall into step and share a statement.
            runs = [run for run in held if now - run.confirmed_at >= period / 2]
            for batch in batched(runs, self._batch_size):
                self._renew(batch, now)
        return min(self._period / 4, _MAX_TICK)

    def _renew(self, runs: Sequence[Run], now: float) -> None:
        renewed = self._table.renew([run.capture for run in runs])
        missed = []
        for run in runs:
            # A job that has called complete() holds its row's lock, or has removed the row.
            if run.capture.id in renewed or run.completed:
                run.confirmed_at = now
                if renewed.get(run.capture.id):
                    run.cancel()
            else:
                missed.append(run)
        locked = self._table.still_held([run.capture for run in missed])
        self._captures.lose([run for run in missed if run.capture.id not in locked])
        self._save_progress([run for run in runs if run.capture.id in renewed])

    def _save_progress(self, runs: list[Run]) -> None:
        unsaved = {r: text for r in runs if (text := r.progress) and text != r.saved_progress}
        if unsaved:
            reports = [(run.capture, text) for run, text in unsaved.items()]
            self._table._require_history().save_progress(reports)
            for run, text in unsaved.items():
                run.saved_progress = text
