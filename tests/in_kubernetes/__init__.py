"""Tests on a real one-node cluster. `python -m tests.in_kubernetes COMMAND` provides it."""
