"""Stands in for `mistral.wsgi:application`, for an API that runs under a WSGI server."""

from mistral_sched.integrations.mistral.launcher import allow_plug_in

allow_plug_in()

from mistral.wsgi import application  # noqa: E402 - importing it reads the configuration

__all__ = ["application"]
