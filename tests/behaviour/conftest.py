from mistral_sched.testing.conformance.controls import manual
from mistral_sched.testing.conformance.harness import client, journal, make, scheduler

from .databases import host_engine, reused_url, scheduler_type, url

__all__ = [
    "client",
    "host_engine",
    "journal",
    "make",
    "manual",
    "reused_url",
    "scheduler",
    "scheduler_type",
    "url",
]
