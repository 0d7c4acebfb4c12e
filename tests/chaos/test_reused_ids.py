"""In a long run, the kernel gives a new process the id of one that has ended."""

import contextlib
import itertools
import os
import time
from functools import partial

from chaos.process import Setting, serve
from chaos.rigs.base import Rig
from chaos.workloads import base


def idle(url, **options):
    return contextlib.nullcontext()


def serve_after_a_namesake(setting, url, **options):
    if not any(setting.directory.glob("*.history")):
        (setting.directory / f"{os.getpid()}.history").write_text("of an earlier process")
    return serve(setting, idle, url, **options)


def test_a_process_with_a_used_id_is_replaced_before_it_does_anything(tmp_path):
    with Rig(tmp_path) as rig:
        rig.url = "postgresql://127.0.0.1:1/never_used"
        member = rig.add_member(partial(serve_after_a_namesake, Setting(tmp_path, [], True)))

        histories = {int(path.stem): path.read_text() for path in tmp_path.glob("*.history")}

        assert histories.pop(member.serving) == ""
        assert [*histories.values()] == ["of an earlier process"]


def test_two_processes_with_one_id_give_their_jobs_different_names(monkeypatch):
    def first_name_at(seconds):
        monkeypatch.setattr(base, "_numbers", itertools.count())
        monkeypatch.setattr(time, "monotonic", lambda: seconds)
        return base.new_name(idle)

    assert first_name_at(100) != first_name_at(101)
