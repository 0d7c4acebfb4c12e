"""The cluster's activity page, as a WSGI application."""

from mistral_sched.web.app import create_app

__all__ = ["create_app"]
