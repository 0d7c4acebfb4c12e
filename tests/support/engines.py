"""Engines in processes of their own, to be killed, frozen and restarted. No store is assumed."""

import contextlib
import faulthandler
import io
import logging
import multiprocessing
import os
import signal
import sys
import traceback
from operator import methodcaller
from pathlib import Path

from mistral_sched import SchedulerJob, create_scheduler
from tests.support import jobs
from tests.support.journal import Journal
from tests.support.waiting import wait_until

LEASE = 2.0
"""How long a capture, or an engine, may go without a sign of life."""
NEVER = 3600.0
"""For an option whose mechanism must play no part in a test."""
PATIENCE = 60

BRISK = {
    "captured_job_timeout": LEASE,
    "engine_timeout": LEASE,
    "heartbeat_interval": 0.25,
    "fixed_delay": 0.25,
    "random_delay": 0,
    "pickup_job_after": NEVER,
}
NO_RESCUE = {"fixed_delay": NEVER, "captured_job_timeout": NEVER, "engine_timeout": NEVER}
"""Options under which no poll or timeout can make up for a lost timer or a lost capture."""

# Importing takes most of a second, and forking from a process that has done it next to nothing.
# Under eventlet there is no fork server, but this module must still load.
_CAN_FORK = "forkserver" in multiprocessing.get_all_start_methods()
PROCESSES = multiprocessing.get_context("forkserver" if _CAN_FORK else "spawn")
PROCESSES.set_forkserver_preload(
    [
        __name__,
        "pytest",
        "alembic.command",
        "kombu.transport.pyamqp",
        "mistral_sched.cli",
        "mistral_sched.stores.etcd.store",
        "mistral_sched.stores.sql.store",
        "sqlalchemy.dialects.mysql",
        "sqlalchemy.dialects.postgresql",
        "sqlalchemy.dialects.sqlite",
        "psycopg2.extras",
        "pymysql",
    ]
)


class Cluster:
    """Engines on one store, and a journal of their jobs. Leaving the block ends them all.

    `options` apply to the engines and schedulers made from then on.
    """

    def __init__(self, url, directory):
        self.url = url
        self.options = dict(BRISK)
        self.journal = Journal(directory)
        self.engines = []
        self._cleanup = contextlib.ExitStack()
        self.client = self.scheduler()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        with self._cleanup:
            for engine in self.engines:
                engine.close()
            self.journal.open_gate(jobs.EVERY_GATE)

    def start(self, connection=None, *, factory=create_scheduler, **options):
        """Start a process that lives in `with factory(connection, **options)`; wait until it is."""
        log_path = self.journal.directory / f"engine-{len(self.engines)}.log"
        engine = EngineProcess(factory, connection or self.url, self.options | options, log_path)
        self.engines.append(engine)
        engine.receive()
        return engine

    def scheduler(self, connection=None, **options):
        """A scheduler in this process, not yet started."""
        scheduler = create_scheduler(connection or self.url, **(self.options | options))
        self._cleanup.callback(scheduler.stop, graceful=True, timeout=PATIENCE)
        return scheduler

    def job(self, name, func=jobs.work, *, run_after=0, **arguments):
        """A job that has `name` as its key and in the journal. See `jobs.reported`."""
        arguments |= {"directory": str(self.journal.directory), "name": name}
        return SchedulerJob(run_after, func_name=func, func_args=arguments, key=name)

    def hold(self, engine, name, **arguments):
        """Schedule a job on `engine`, and return it once it waits at the gate of the same name."""
        stored = engine.schedule(self.job(name, gate=name, **arguments))
        self.journal.wait_for("start", name)
        return stored

    def drain(self):
        """Wait until no job is waiting or running."""
        __tracebackhide__ = True
        wait_until(lambda: not self.client.has_scheduled_jobs(), PATIENCE, self.client.list_jobs)

    def report(self):
        """The end of the journal and of each engine's log."""
        parts = {"journal": self.journal.text()}
        parts |= {f"engine {engine.pid}": engine.log() for engine in self.engines}
        return "\n".join(f"--- {title}\n{text[-5000:]}" for title, text in parts.items())


class EngineProcess:
    def __init__(self, factory, connection, options, log_path):
        self._log_path = log_path
        log_path.touch()
        self._pipe, theirs = PROCESSES.Pipe()
        self._process = PROCESSES.Process(
            target=_serve, args=(theirs, log_path, factory, connection, options)
        )
        with theirs:
            self._process.start()
        self.pid = self._process.pid

    @property
    def alive(self):
        return self._process.is_alive()

    def call(self, function, *args):
        """Return `function(scheduler, *args)`, called in the process, or raise what it raised."""
        self._pipe.send((function, args))
        return self.receive()

    def receive(self):
        """Wait for the process to answer. Raises EOFError if it dies first."""
        if not self._pipe.poll(PATIENCE):
            self._give_up("answer")
        result, error = self._pipe.recv()
        if error is not None:
            raise error
        return result

    def schedule(self, job):
        return self.call(methodcaller("schedule", job))

    def schedule_many(self, many):
        return self.call(methodcaller("schedule_many", list(many)))

    def stop(self, **how):
        """Stop the scheduler. The process, and any job that it is running, lives on."""
        self.call(methodcaller("stop", **how))

    def terminate(self):
        """Begin a graceful stop, after which the process exits. See `wait`."""
        self._signal(signal.SIGTERM)

    def kill(self):
        self._signal(signal.SIGKILL)
        self.wait()

    def freeze(self):
        self._signal(signal.SIGSTOP)
        wait_until(self._all_threads_stopped)

    def thaw(self):
        self._signal(signal.SIGCONT)

    def wait(self):
        """Wait for the process to end. Return its exit status, or minus the fatal signal."""
        self._process.join(PATIENCE)
        if self.alive:
            self._give_up("exit")
        return self._process.exitcode

    def log(self):
        return self._log_path.read_text(errors="replace")

    def wait_for_log(self, text):
        __tracebackhide__ = True
        wait_until(lambda: text in self.log(), message=f"{text!r} in the log of {self.pid}")

    def close(self):
        self.kill()
        self._pipe.close()

    def _give_up(self, action):
        self._signal(signal.SIGABRT)  # puts the stack of each thread in its log
        self._process.join(LEASE)
        raise AssertionError(f"engine {self.pid} did not {action}:\n{self.log()[-5000:]}")

    def _signal(self, number):
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _all_threads_stopped(self):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a thread has just ended
            threads = Path(f"/proc/{self.pid}/task").glob("*/status")
            return all("\nState:\tT" in status.read_text() for status in threads)
        return False


def _serve(pipe, log_path, factory, connection, options):
    with log_path.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    # A buffer has a lock, which stays taken in a child forked while another thread is logging.
    sys.stderr = io.TextIOWrapper(io.FileIO(2, "w"), errors="backslashreplace", write_through=True)
    faulthandler.enable()
    logging.basicConfig(level=logging.DEBUG, format="%(created).3f %(levelname)s %(message)s")
    for chatty in ("stevedore", "amqp", "kombu", "httpcore2"):
        logging.getLogger(chatty).setLevel(logging.INFO)
    terminated = []
    signal.signal(signal.SIGTERM, lambda *_: terminated.append(True))

    with contextlib.ExitStack() as stack:
        try:
            scheduler = stack.enter_context(factory(connection, **options))
        except Exception as error:
            _send_error(pipe, error)
            return
        pipe.send((None, None))
        while not terminated:
            # A signal that comes just before a blocking read is not handled until the read ends.
            if not pipe.poll(0.05):
                continue
            try:
                function, args = pipe.recv()
            except (EOFError, ConnectionError):  # the test is gone, and will open no more gates
                jobs.die()
            try:
                pipe.send((function(scheduler, *args), None))
            except Exception as error:
                _send_error(pipe, error)


def _send_error(pipe, error):
    traceback.print_exception(error)
    pipe.send((None, error))
