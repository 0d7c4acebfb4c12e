"""A throwaway Redis server, which keeps nothing across a restart."""

from tests.support.servers import Scratch, _find


class Redis(Scratch):
    url_template = "redis://127.0.0.1:{port}"
    ready_message = "Ready to accept connections"
    package = "redis-server"

    def _serve_command(self):
        settings = {"bind": "127.0.0.1", "port": self.port, "save": "", **self.settings}
        words = (word for name, value in settings.items() for word in (f"--{name}", value))
        return [_find("redis-server"), *words]
