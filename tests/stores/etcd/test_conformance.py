"""The etcd store passes the conformance kit."""

import pytest

from mistral_sched.testing.conformance import *  # noqa: F403

pytestmark = pytest.mark.stores("etcd")
