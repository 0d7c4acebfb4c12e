"""The SQL stores pass the conformance kit, under both schedulers."""

from mistral_sched.testing.conformance import *  # noqa: F403
from tests.support.behaviour import *  # noqa: F403
