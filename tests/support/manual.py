"""Schedulers with no threads, on a clock that moves only when told."""

from mistral_sched.api import SCHEDULERS
from mistral_sched.clock import Clock
from mistral_sched.config.settings import load_settings
from mistral_sched.engine.recorder import LINGER
from mistral_sched.stores import open_store


class ManualClock(Clock):
    def __init__(self, now=1_800_000_000.0):
        self.now = now
        self.wall_error = 0.0

    def time(self):
        return self.now + self.wall_error

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def manual_client(url, clock, listeners=(), **options):
    options.setdefault("allowed_modules", [".", "json", "os", "time"])  # for trivial jobs
    settings = load_settings(random_delay=0, session_locks=False, **options)
    return SCHEDULERS[settings.scheduler_type](
        open_store(url, settings, clock), settings, listeners=listeners
    )


class ManualEngine:
    """A started scheduler whose loops run when the test calls them."""

    def __init__(self, url, clock, **options):
        self.clock = clock
        self.scheduler = manual_client(url, clock, **options)
        self.engine = self.scheduler._engine = self.scheduler._new_engine()
        self.engine.join()
        self.queue = next(iter(self.engine.queues.values()))
        self.membership = self.engine.membership if self.engine.captures.lease else None

    def stay_alive(self):
        self.engine.captures.run_once()
        if self.membership:
            self.membership.run_once()
            self.release()

    def release(self):
        while self.engine.releaser.run_once() == 0:
            pass

    def find_work(self):
        for loop in reversed(self.engine.feeding_loops):
            loop.run_once()

    def run_job(self):
        return any(queue.pool.run_once() for queue in self.engine.queues.values())

    def record(self):
        self.clock.sleep(2 * LINGER)
        while self.engine.recorder.run_once() == 0:
            pass

    def turn(self):
        """Do everything that there is to do. Return whether a job was taken up."""
        self.stay_alive()
        self.find_work()
        ran = False
        while self.run_job():
            ran = True
        self.record()
        return ran

    def stop(self):
        self.engine.close()
        self.record()
        self.scheduler.stop(graceful=True)

    def crash(self):
        self.scheduler.store.close()
