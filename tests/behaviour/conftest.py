from .controls import manual
from .databases import host_engine, reused_url, url
from .harness import client, journal, make, scheduler, scheduler_type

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
