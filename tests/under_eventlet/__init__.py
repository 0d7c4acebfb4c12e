"""`python -m tests.under_eventlet` runs these, and the behavioural tests, monkey-patched."""
