"""The last release is timed beside this checkout."""

import pytest

from benchmarks import report
from benchmarks.contenders import CONTENDERS, RELEASED
from benchmarks.process import Process
from tests.support.servers import connect


def test_each_figure_is_also_shown_as_a_multiple_of_the_releases():
    def rounds(*rates):
        return [{"jobs/s": rate, "restarted": "never", "options": {}} for rate in rates]

    results = {"default": rounds(30, 60, 20), "default 0.2.0": rounds(20, 40, 20)}
    setting = {"hardware": "", "versions": {}, "rounds": 3, "quick": False}

    text = report.markdown({"setting": setting, "results": {"burst": results}})

    assert "| default, over 0.2.0 | 1.5x |  |" in text


@pytest.mark.slow
def test_a_released_contender_runs_the_releases_code(tmp_path):
    def version_installed_by(entry):
        url = f"sqlite:///{tmp_path}/{entry.released}.db"
        process = Process(entry, url, {})
        try:
            process.call("install")
        finally:
            process.kill()
        with connect(url) as connection:
            return connection.exec_driver_sql("SELECT * FROM mistral_sched_version").scalar()

    assert version_installed_by(RELEASED["default-sqlite 0.2.0"]) == "0002"
    assert version_installed_by(CONTENDERS["default-sqlite"]) >= "0002"
