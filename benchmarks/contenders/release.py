"""The last release of mistral_sched, installed from git, in place of this checkout."""

import sys

from tests.released.release import install

sys.path.insert(0, str(install()))
for name in [name for name in sys.modules if name.partition(".")[0] == "mistral_sched"]:
    del sys.modules[name]

from benchmarks.contenders.ours import Ours  # noqa: E402

__all__ = ["Ours"]
