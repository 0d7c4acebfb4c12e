"""Tests wait for conditions, never for time to pass."""

from mistral_sched.testing.waiting import wait_until

__all__ = ["wait_until"]
