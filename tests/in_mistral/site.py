"""A Mistral installation, set up and driven as its operator and its users would."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import sqlalchemy as sa

from tests.support.servers import _free_port, connect
from tests.support.waiting import wait_until

PATIENCE = 180
OURS = "mistral_sched"

_CONFIG = """
[DEFAULT]
scheduler_type = {scheduler_type}
transport_url = {transport_url}
[database]
connection = {url}
[api]
host = 127.0.0.1
port = {port}
# Checking a long workflow's definition takes longer than running it.
validation_mode = disabled
[pecan]
auth_enable = false
[executor]
type = local
[cron_trigger]
enabled = false
[scheduler]
{options}
"""


def script(name):
    return str(Path(sys.executable).with_name(name))


class Service:
    """One `mistral-server`, with the worker that it forks."""

    def __init__(self, command, log):
        self._log = log
        with log.open("w") as file:
            self._process = subprocess.Popen(
                command, cwd=log.parent, stdout=file, stderr=file, start_new_session=True
            )
        # Kills the group when its input ends, which it does however this process ends.
        reap = (
            f"import os, sys; sys.stdin.read(); os.killpg({self._process.pid}, {signal.SIGKILL:d})"
        )
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-c", reap], stdin=subprocess.PIPE, start_new_session=True
        )

    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, condition):
        wait_until(lambda: condition() or self._process.poll() is not None, PATIENCE, self.log)
        assert self._process.poll() is None, self.log()

    def stop(self):
        self._process.terminate()
        assert self._process.wait(PATIENCE) == 0, self.log()
        self.kill()

    def kill(self):
        self._reaper.kill()
        self._reaper.wait()
        self._reaper.stdin.close()
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


class Site(contextlib.ExitStack):
    def __init__(self, url, transport_url, directory):
        super().__init__()
        self._values = {"url": url, "transport_url": transport_url, "port": _free_port()}
        self._directory = Path(directory)
        self._config = self._directory / "mistral.conf"
        self._services = []
        self._database = self.enter_context(connect(url))
        self.statements_sent = 0

    # The operator.

    def configure(self, scheduler_type, **options):
        self._launcher = "mistral-sched-server" if scheduler_type == OURS else "mistral-server"
        lines = "\n".join(f"{name} = {value}" for name, value in options.items())
        text = _CONFIG.format(scheduler_type=scheduler_type, options=lines, **self._values)
        self._config.write_text(text)

    def run(self, command, *arguments, status=0):
        """Run a command with the config file, and return all that it printed."""
        done = subprocess.run(
            [script(command), f"--config-file={self._config}", *arguments],
            cwd=self._directory,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def install(self):
        self.run("mistral-db-manage", "upgrade", "head")
        self.run("mistral-sched", "db", "upgrade")

    def start_api(self):
        api = self._spawn("api", "api")
        api.wait_for(self._api_answers)
        return api

    def start_engines(self, names):
        """Each name becomes that engine's `node_name`."""
        engines = [self._spawn("engine", name) for name in names]
        for engine in engines:
            engine.wait_for(lambda engine=engine: "Engine server started" in engine.log())
        return engines

    def _spawn(self, component, name):
        stem = self._directory / f"{len(self._services)}-{name}"
        own = stem.with_suffix(".conf")
        own.write_text(f"{self._config.read_text()}\nnode_name = {name}\n")
        command = [script(self._launcher), f"--config-file={own}", f"--server={component}"]
        service = Service(command, stem.with_suffix(".log"))
        self._services.append(service)
        self.callback(service.kill)
        return service

    def logs(self):
        return "\n".join(service.log() for service in self._services)

    def rows(self, sql, **params):
        self.statements_sent += 1
        return [tuple(row) for row in self._database.execute(sa.text(sql), params)]

    # The user.

    def define(self, workflow):
        self.request("POST", "/v2/workflows", workflow, "text/plain")

    def execute(self, name, **inputs):
        body = json.dumps({"workflow_name": name, "input": json.dumps(inputs)})
        return self.request("POST", "/v2/executions", body)["id"]

    def request(self, method, path, body=None, content_type="application/json"):
        api = http.client.HTTPConnection("127.0.0.1", self._values["port"], timeout=PATIENCE)
        with contextlib.closing(api):
            api.request(method, path, body, {"Content-Type": content_type})
            response = api.getresponse()
            text = response.read().decode()
        assert response.status < 300, text
        return json.loads(text)

    def _api_answers(self):
        with contextlib.suppress(ConnectionError):
            return self.request("GET", "/v2/")

    def outcome(self, execution):
        """Wait for a workflow to end, and return its state."""
        sql = """SELECT state FROM workflow_executions_v2
            WHERE id = :id AND state IN ('SUCCESS', 'ERROR')"""
        ended = wait_until(
            lambda: self.rows(sql, id=execution), PATIENCE, lambda: self.tasks(execution)
        )
        return ended[0][0]

    def tasks(self, execution):
        """For each task's name, its state and how many times its action was started."""
        rows = self.rows(
            """SELECT t.name, t.state,
                (SELECT count(*) FROM action_executions_v2 a WHERE a.task_execution_id = t.id)
            FROM task_executions_v2 t WHERE t.workflow_execution_id = :id""",
            id=execution,
        )
        return {name: (state, runs) for name, state, runs in rows}
