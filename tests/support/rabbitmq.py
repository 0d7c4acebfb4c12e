"""A throwaway RabbitMQ server, which shares no port, file or name server with any other."""

import os
import shutil
import subprocess

from tests.support.servers import Scratch, _find, _free_port, _preferred, started

# Debian's /usr/sbin/rabbitmq-server is a wrapper that switches to the system's own account.
_SCRIPTS = "/usr/lib/rabbitmq/bin"


class _PortMapper(Scratch):
    """Erlang would otherwise start one itself, as a daemon that outlives the tests."""

    url_template = "127.0.0.1:{port}"
    ready_message = "epmd running"

    def _serve_command(self):
        return [_find("epmd"), "-d", "-address", "127.0.0.1", "-port", self.port]


class RabbitMQ(Scratch):
    """`url` is for kombu and Celery, and `transport_url` for oslo.messaging.

    Durable queues and their persistent messages survive `stop()` and `start()`. `settings` are
    lines of rabbitmq.conf.
    """

    url_template = "amqp://guest:guest@127.0.0.1:{port}//"
    ready_message = "Server startup complete"
    package = "rabbitmq-server"

    def __init__(self, *, settings=None):
        super().__init__(settings=settings)
        self.transport_url = f"rabbit://guest:guest@127.0.0.1:{self.port}/"
        self._port_mapper = _PortMapper()

    def start(self):
        self._port_mapper.start()
        super().start()

    def close(self):
        super().close()
        self._port_mapper.close()

    def configure(self, **values):
        """Change Erlang-level settings of the running server. New channels heed them."""
        script = _script("rabbitmqctl")
        calls = ", ".join(f"application:set_env(rabbit, {k}, {v})" for k, v in values.items())
        environment = {
            "PATH": _path(),
            "HOME": str(self.directory),
            "LANG": "C.UTF-8",
            "ERL_EPMD_PORT": str(self._port_mapper.port),
        }
        command = [script, "--node", f"test{self.port}@localhost", "eval", f"{calls}."]
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)

    def _serve_command(self):
        script = _script("rabbitmq-server")
        home = self.directory
        settings = {"listeners.tcp.1": f"127.0.0.1:{self.port}", **self.settings}
        (home / "rabbitmq.conf").write_text("".join(f"{k} = {v}\n" for k, v in settings.items()))
        environment = {
            "PATH": _path(),
            "HOME": home,
            "LANG": "C.UTF-8",
            "RUNNING_UNDER_SYSTEMD": "true",  # The script then execs, so signals reach the server.
            "ERL_EPMD_PORT": self._port_mapper.port,
            "RABBITMQ_NODENAME": f"test{self.port}@localhost",
            "RABBITMQ_DIST_PORT": _free_port(),
            "RABBITMQ_CONF_ENV_FILE": home / "rabbitmq-env.conf",
            "RABBITMQ_CONFIG_FILE": home / "rabbitmq.conf",
            "RABBITMQ_CONFIG_FILES": home / "conf.d",
            "RABBITMQ_ADVANCED_CONFIG_FILE": home / "advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": home / "plugins",
            "RABBITMQ_MNESIA_BASE": home / "data",
            "RABBITMQ_LOG_BASE": home,
            "RABBITMQ_LOGS": "-",
            # Loopback only, and no spinning while idle.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1} "
            "+sbwt none +sbwtdcpu none +sbwtdio none",
        }
        return ["env", "-i", *(f"{name}={value}" for name, value in environment.items()), script]


def _script(name):
    return shutil.which(name, path=os.pathsep.join([*_preferred(), _SCRIPTS])) or _find(name)


def _path():
    """On it the scripts find the Erlang that was installed with them."""
    return os.pathsep.join([*_preferred(), *os.get_exec_path()])


def started_rabbitmq(**options):
    return started(RabbitMQ(**options))
