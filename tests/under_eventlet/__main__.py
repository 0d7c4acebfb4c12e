import eventlet

eventlet.monkey_patch()

import sys  # noqa: E402

import pytest  # noqa: E402

SUITES = ["tests/under_eventlet", "tests/behaviour", "tests/integrations"]

# In this process: xdist's workers would not be patched.
sys.exit(pytest.main(["-n0", "-k", "postgresql or mysql", *SUITES, *sys.argv[1:]]))
