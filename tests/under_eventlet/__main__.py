import eventlet

eventlet.monkey_patch()

import os  # noqa: E402
import sys  # noqa: E402

import pytest  # noqa: E402

os.environ["PSYCOPG_WAIT_FUNC"] = "wait_select"

SUITES = ["tests/under_eventlet", "tests/behaviour", "tests/integrations"]

# In this process: xdist's workers would not be patched.
sys.exit(pytest.main(["-n0", "-k", "postgresql or mysql", *SUITES, *sys.argv[1:]]))
