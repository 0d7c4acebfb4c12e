"""The workflow scenarios run, and refuse a figure for steps that were not recorded."""

from dataclasses import replace

import pytest

from benchmarks.checks import BenchmarkError
from benchmarks.contenders import CONTENDERS
from benchmarks.databases import Databases
from benchmarks.scenarios import SCENARIOS
from benchmarks.trial import Trial

pytestmark = pytest.mark.slow

OURS = CONTENDERS["default-sqlite"]


def run(scenario, entry=OURS):
    with Databases([]).fresh(entry.store) as db, Trial(entry, {}, db, quick=True) as trial:
        return SCENARIOS[scenario].run(trial)


@pytest.mark.parametrize("scenario", ["steps-16", "sleep", "signal", "idle-sleeping", "fan-in-2"])
def test_a_scenario_has_figures(scenario):
    assert run(scenario)


def test_steps_that_are_not_in_the_store_have_no_figure():
    with pytest.raises(BenchmarkError, match="recorded steps, but there are 0"):
        run("steps", replace(OURS, steps="scheduler_history"))
