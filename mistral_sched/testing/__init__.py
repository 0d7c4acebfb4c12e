"""Test jobs without threads or sleeping."""

from mistral_sched.testing.manual import ManualScheduler

__all__ = ["ManualScheduler"]
