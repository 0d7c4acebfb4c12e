import pytest

from benchmarks.checks import (
    BenchmarkError,
    check_count,
    check_doubled,
    check_exactly_once,
    check_in_order,
)
from benchmarks.contenders.base import Load


@pytest.mark.parametrize(
    ("started", "verdict"),
    [([1, 2], "1 never ran and 0"), ([1, 2, 3, 3], "0 never ran and 1"), ([1, 2, 2], "1 .* and 1")],
)
def test_a_trial_that_loses_or_repeats_a_job_has_no_figure(started, verdict):
    check_exactly_once([1, 2, 3], [3, 1, 2])
    with pytest.raises(BenchmarkError, match=verdict):
        check_exactly_once([1, 2, 3], started)


def test_a_trial_with_a_wrong_count_has_no_figure():
    check_count("records", 3, 3)
    with pytest.raises(BenchmarkError, match="should be 3 records, but there are 2"):
        check_count("records", 2, 3)


def test_a_trial_that_reorders_the_jobs_of_a_key_has_no_figure():
    key_of = Load(keys=range(2)).key
    check_in_order([1, 3, 0, 2], key_of)
    with pytest.raises(BenchmarkError, match="job 2 of key-0 started before job 0"):
        check_in_order([1, 2, 3, 0], key_of)


@pytest.mark.parametrize(
    ("results", "verdict"), [([4, 2], "result for 1 is 4, not 2"), ([2], "should be 2 results")]
)
def test_a_trial_with_wrong_results_has_no_figure(results, verdict):
    check_doubled([1, 2], [2, 4])
    with pytest.raises(BenchmarkError, match=verdict):
        check_doubled([1, 2], results)
