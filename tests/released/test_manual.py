"""The examples of 0.2.0's manual run on today's code."""

import contextlib
import subprocess
from typing import NamedTuple

import pytest

from tests.released.release import COMMIT_0002, ROOT, git
from tests.test_docs import environment, examples, run_examples  # noqa: F401 - a fixture


class Break(NamedTuple):
    """An example that breaks on purpose. It is run with the step that the changelog gives."""

    page: str
    old: str
    new: str
    reason: str


OWN_CODE_ONLY = "By default, whoever can write a row can no longer call any function on an engine."
BREAKS = [
    Break(
        "docs/how-to/monitor.md",
        "listeners=listeners)",
        'listeners=listeners, allowed_modules=".,time")',
        OWN_CODE_ONLY,
    ),
    Break(
        "docs/how-to/scale-out.md",
        "mistral-sched engine --queue heavy:4",
        "OS_SCHEDULER__ALLOWED_MODULES=.,time mistral-sched engine --queue heavy:4",
        OWN_CODE_ONLY,
    ),
    Break(
        "docs/how-to/switch-schedulers.md",
        '") as new:',
        '", allowed_modules=".,time") as new:',
        OWN_CODE_ONLY,
    ),
]


def pages():
    """With no history to read there is one page, whose test reports that."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "ls-tree", "-r", "--name-only", COMMIT_0002, "README.md", "docs"]
        names = subprocess.check_output(command, cwd=ROOT, text=True).split()
        return [name for name in names if name.endswith(".md")]
    return ["README.md"]


@pytest.mark.slow
@pytest.mark.smoke
@pytest.mark.usefixtures("environment")
@pytest.mark.parametrize("page", pages())
def test_the_examples_still_run(page, tmp_path):
    text, today = git("show", f"{COMMIT_0002}:{page}").decode(), ROOT / page
    if today.exists() and examples(today.read_text()) == examples(text):
        return  # tests/test_docs.py runs them
    for change in (change for change in BREAKS if change.page == page):
        assert text.count(change.old) == 1
        text = text.replace(change.old, change.new)
    run_examples(examples(text), tmp_path)
