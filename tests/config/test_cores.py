import os

import pytest

from mistral_sched.config.settings import load_settings, usable_cores

V1 = {"cpu/cpu.cfs_quota_us": "150000\n", "cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 32),
        ("0::/a/b\n", {"a/b/cpu.max": "800000 100000\n", "a/cpu.max": "5000 100000\n"}, 1),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1f\n", V1, 2),
        ("2:cpu:/\n", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 32),
    ],
)
def test_a_quota_or_the_affinity_bounds_the_cores(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    assert usable_cores(tmp_path) == cores


def test_cores_that_cannot_be_used_get_no_children(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    settings = load_settings(executor="process")

    assert settings.workers_by_queue == {"default": settings.in_memory_workers}
