import eventlet

eventlet.monkey_patch()

import os  # noqa: E402
import sys  # noqa: E402
from pathlib import Path  # noqa: E402

import pytest  # noqa: E402

os.environ["PSYCOPG_WAIT_FUNC"] = "wait_select"

# These plug-ins import trio, which cannot be loaded once the sockets are patched.
os.environ["HYPOTHESIS_NO_PLUGINS"] = "1"
WITHOUT_TRIO = ["-p", "no:anyio"]

# Each is named, because `tests` alone leaves this one out.
FOLDERS = sorted(str(init.parent) for init in Path("tests").glob("*/__init__.py"))
FOLDERS.remove("tests/in_kubernetes")
FOLDERS.remove("tests/in_mistral")
CHOICE = ["-m", "behaviour or eventlet", "-k", "postgresql or mysql or sqlite_pipes"]

# In this process: xdist's workers would not be patched.
sys.exit(pytest.main(["-n0", *WITHOUT_TRIO, *CHOICE, *FOLDERS, *sys.argv[1:]]))
