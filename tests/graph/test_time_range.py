"""The time range of transactions without outlying dates."""

import numpy as np
import pytest
from conftest import DAY_MILLISECONDS

from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.graph.time_range import find_regular_range


def make_times(first_day, last_day, count):
    return np.random.default_rng(0).integers(first_day * DAY_MILLISECONDS, last_day * DAY_MILLISECONDS, count)


@pytest.mark.parametrize(
    "outlier_days", [[99], [100, 7000], [104], [220], [7000], [7000] * 20, [-20_000], [200, 900, 5000], []]
)
def test_outlying_dates_are_outside_the_regular_range(outlier_days):
    times = make_times(0, 98, 7000)
    chunks = [times, np.array(outlier_days, np.int64) * DAY_MILLISECONDS, np.array([NO_TIME])]
    assert find_regular_range(lambda: chunks) == (times.min(), times.max())


@pytest.mark.parametrize("missing_weeks", [1, 4, 26])
def test_week_after_missing_weeks_is_inside_the_regular_range(missing_weeks):
    week = make_times(1092 + 7 * missing_weeks, 1099 + 7 * missing_weeks, 500)
    assert find_regular_range(lambda: [make_times(0, 1092, 78_000), week]).last == week.max()


def test_sparse_and_small_inputs_keep_all_dates():
    monthly = np.arange(100) * 30 * DAY_MILLISECONDS
    assert find_regular_range(lambda: [monthly]) == (0, monthly[-1])
    assert find_regular_range(lambda: [np.array([0, 1, 900]) * DAY_MILLISECONDS]) == (0, 900 * DAY_MILLISECONDS)
    assert find_regular_range(lambda: [np.array([NO_TIME])]) is None


def test_outlier_after_a_single_day_is_outside_the_regular_range():
    times = make_times(0, 1, 500)
    assert find_regular_range(lambda: [times, np.array([7000 * DAY_MILLISECONDS])]).last == times.max()
