"""The examples of 0.2.0's manual run on today's code."""

import contextlib
import subprocess

import pytest

from tests.released.release import COMMIT_0002, ROOT, git
from tests.test_docs import environment, examples, run_examples  # noqa: F401 - a fixture

OWN_CODE_ONLY = "By default, whoever can write a row can no longer call any function on an engine."
BROKEN_ON_PURPOSE = {
    ("docs/how-to/monitor.md", 'func_name="time.time"'): OWN_CODE_ONLY,
    ("docs/how-to/scale-out.md", "submit time.time"): OWN_CODE_ONLY,
    ("docs/how-to/switch-schedulers.md", 'func_name="time.time"'): OWN_CODE_ONLY,
}
"""For a page and some text of one of its examples, what users gain. The changelog has the step."""


def pages():
    """With no history to read there is one page, whose test reports that."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "ls-tree", "-r", "--name-only", COMMIT_0002, "README.md", "docs"]
        names = subprocess.check_output(command, cwd=ROOT, text=True).split()
        return [name for name in names if name.endswith(".md")]
    return ["README.md"]


def released_examples(page):
    return examples(git("show", f"{COMMIT_0002}:{page}").decode())


@pytest.mark.slow
@pytest.mark.smoke
@pytest.mark.usefixtures("environment")
@pytest.mark.parametrize("page", pages())
def test_the_examples_still_run(page, tmp_path):
    blocks, today = released_examples(page), ROOT / page
    if today.exists() and examples(today.read_text()) == blocks:
        return  # tests/test_docs.py runs them
    excused = [text for name, text in BROKEN_ON_PURPOSE if name == page]
    kept = [block for block in blocks if not any(text in block[1] for text in excused)]
    run_examples(kept, tmp_path)


def test_each_excuse_is_for_one_example():
    for page, text in BROKEN_ON_PURPOSE:
        assert sum(text in code for _, code in released_examples(page)) == 1
