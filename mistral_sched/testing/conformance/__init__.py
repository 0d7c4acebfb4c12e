"""The tests that every store must pass. See docs/how-to/write-a-backend.md.

`from mistral_sched.testing.conformance import *` brings them, and their fixtures, into a test
module. That module defines the fixture `url`, which names an empty store.
"""

import importlib

import pytest

_MODULES = (
    "changing",
    "comparison",
    "controls",
    "decisions",
    "expiry",
    "failures",
    "groups",
    "harness",
    "history",
    "interface",
    "keys",
    "lifecycle",
    "past",
    "queries",
    "queues",
    "recurring",
    "retries",
    "scheduling",
    "workflows",
)
_FIXTURES = ("bare_store", "client", "journal", "make", "manual", "scheduler", "scheduler_type")

pytest.register_assert_rewrite(*(f"{__name__}.{name}" for name in _MODULES))

__all__ = []
for _name in _MODULES:
    _contents = vars(importlib.import_module(f"{__name__}.{_name}"))
    assert "pytestmark" not in _contents, "a module's marks are not imported; mark each test"
    for _export in (n for n in _contents if n.startswith("test_") or n in _FIXTURES):
        assert _export not in __all__, f"{_export} would hide a test of the same name"
        globals()[_export] = _contents[_export]
        __all__.append(_export)
