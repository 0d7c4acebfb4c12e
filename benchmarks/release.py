"""The last release, which `--beside-release` times in the same run as this checkout."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

VERSION = "0.2.0"
COMMIT = "fa90938550a26dbacba8f7d7e18aa504a1768369"
SUFFIX = f" {VERSION}"
"""Added to a contender's name."""
HELP = f"also time release {VERSION}, installed from git"


def site() -> Path:
    """Where it is installed, with its own benchmarks."""
    from tests.released.release import install  # here, to keep pytest out of each contender

    return install(COMMIT)


def run(module: str, *arguments: str) -> None:
    """Run the release's own copy of a benchmark, which prints its own table."""
    print(f"\nRelease {VERSION}:\n", flush=True)
    subprocess.run([sys.executable, "-m", module, *arguments], cwd=site(), check=True)
