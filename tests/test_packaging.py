"""The wheel is complete: it works with no checkout in sight."""

import os
import shutil
import site
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*args):
    return run(sys.executable, "-m", "pip", "--disable-pip-version-check", *args)


def build_wheel(directory):
    # From a copy, because setuptools leaves files behind and picks up stale ones.
    junk = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, directory / "source", ignore=junk)
    # A recent setuptools builds wheels unaided; failing that, pip has to fetch one.
    offline = any(
        int(d.version.split(".")[0]) > 70 for d in metadata.distributions(name="setuptools")
    )
    flags = ["--no-build-isolation", "--no-index"] if offline else []
    pip("wheel", "--no-deps", *flags, "--wheel-dir", directory, source)
    shutil.rmtree(source)
    return next(directory.glob("*.whl"))


@pytest.mark.slow
def test_the_installed_wheel_runs_the_demo_and_leaves_nothing_behind(tmp_path):
    home, scratch = tmp_path / "venv", tmp_path / "scratch"
    scratch.mkdir()
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    pip("--python", python, "install", "--no-deps", "--no-index", build_wheel(tmp_path))
    # Borrow our dependencies. Their .pth files, which lead to the checkout, are not followed.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    outside = {"cwd": scratch, "env": {**os.environ, "TMPDIR": str(scratch), "PYTHONPATH": ""}}

    origin = run(python, "-c", "import mistral_sched.migrations as m; print(m.__file__)", **outside)
    assert Path(origin.strip()).is_relative_to(packages)
    assert (packages / "mistral_sched" / "py.typed").exists()
    assert (packages / "mistral_sched" / "web" / "static" / "index.html").exists()

    output = run(home / "bin" / "mistral-sched", "demo", **outside)
    assert output.count("ms late") == 8
    assert "killed with SIGKILL" in output
    assert "finished it" in output
    assert not list(scratch.iterdir())
