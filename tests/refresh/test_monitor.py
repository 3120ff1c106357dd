"""The data-quality monitor accepts ordinary weeks, and names the metric that a corrupted week violates."""

import numpy as np
import pyarrow as pa
import pytest

from graphsage_dist.graph.snapshot import Transactions
from graphsage_dist.graph.writer import GraphData
from graphsage_dist.refresh.monitor import WEEK, DataQualityMonitor, check_cosine_gap
from graphsage_dist.utils.time import Period

NODES = pa.table({"id": list(map(str, range(3000))), "type": ["account"] * 2500 + ["shop"] * 500})
CHECKED_WEEK = 8
CHECKED_PERIOD = Period(CHECKED_WEEK * WEEK, (CHECKED_WEEK + 1) * WEEK)


def make_week(week_index, seed=0):
    """Return 3,000 payments by the first 1,000 accounts. A tenth go to those accounts, and the rest to shops."""
    rng = np.random.default_rng([seed, week_index])
    targets = np.where(rng.random(3000) < 0.1, rng.integers(1000, size=3000), rng.integers(2500, 3000, 3000))
    times = week_index * WEEK + rng.integers(WEEK, size=3000)
    return Transactions(rng.integers(1000, size=3000), targets, rng.lognormal(3, 1, 3000), times)


def check_chunks(chunks, period=CHECKED_PERIOD):
    """Return the monitor's result for `period`, in a graph of (relationship, transactions) `chunks`."""
    return DataQualityMonitor(GraphData(NODES, lambda: chunks)).check_period(period)


def check_with_history(*extra_payments, seed=0):
    """Return the result for CHECKED_WEEK, in a graph of the ordinary weeks before it and `extra_payments`."""
    history = [make_week(week_index, seed) for week_index in range(CHECKED_WEEK)]
    return check_chunks([("PAID", payments) for payments in (*history, *extra_payments)])


@pytest.mark.parametrize("seed", range(10))
def test_ordinary_week_has_no_problems(seed):
    assert check_with_history(make_week(CHECKED_WEEK, seed), seed=seed).problems == []


@pytest.mark.parametrize(
    ("corrupt_week", "expected_text"),
    [
        (lambda week: week.take(slice(1500)), "transactions: 1,500, usually 3,000"),
        (lambda week: week.take(np.r_[:3000, :3000]), "transactions: 6,000, usually 3,000"),
        (lambda week: week.take(week.target >= 2500), "account-PAID->account transactions: 0, usually"),
        (lambda week: week._replace(amount=100 * week.amount), "account-PAID->shop typical amount"),
        (lambda week: week._replace(amount=np.r_[100 * week.amount[:1000], week.amount[1000:]]), "typical amount"),
        (lambda week: week._replace(amount=-week.amount), "without a positive amount: 100%"),
        (lambda week: week._replace(target=week.target.clip(max=2500)), "active shop nodes: 1, usually"),
        (lambda week: week._replace(source=week.source + 1000), "account nodes never seen before"),
        (lambda week: week._replace(source=np.r_[:1000, [0] * 2000]), "account nodes with 2 or more transactions"),
        (
            lambda week: week._replace(source=np.where(week.target < 2500, week.source, week.source % 100)),
            "send no account-PAID->shop",
        ),
    ],
)
def test_corrupted_week_reports_the_violated_metric(corrupt_week, expected_text):
    result = check_with_history(corrupt_week(make_week(CHECKED_WEEK)))
    assert expected_text in "\n".join(result.problems)
    assert not result.is_gap


def test_nearly_empty_week_is_classified_as_a_gap():
    assert check_with_history(make_week(CHECKED_WEEK).take(slice(50))).is_gap


def test_doubled_volume_is_accepted_if_two_earlier_weeks_had_it():
    additional_payments = [make_week(week_index, seed=1) for week_index in (CHECKED_WEEK, 0, 4)]
    assert check_with_history(make_week(CHECKED_WEEK), *additional_payments).problems == []


def test_absence_of_a_recently_added_edge_type_is_reported():
    chunks = [("PAID", make_week(week_index)) for week_index in range(CHECKED_WEEK + 1)]
    chunks += [("SENT", make_week(week_index).take(slice(500))) for week_index in (5, 6, 7)]
    assert "SENT" in check_chunks(chunks).problems[0]


@pytest.mark.parametrize(("amount_factor", "has_problems"), [(100, True), (1, False)])
def test_period_longer_than_its_history_is_checked(amount_factor, has_problems):
    history = [make_week(week_index) for week_index in range(3)]
    new_weeks = [make_week(week_index) for week_index in range(3, 9)]
    scaled_weeks = [week._replace(amount=week.amount * amount_factor) for week in new_weeks]
    result = check_chunks([("PAID", week) for week in history + scaled_weeks], Period(3 * WEEK, 9 * WEEK))
    assert bool(result.problems) == has_problems


def test_cosine_gap_is_reported_only_below_half_of_the_earlier_median():
    assert check_cosine_gap(0.2, [0.5, None, 0.6])
    assert not check_cosine_gap(0.4, [0.5, 0.6])
    assert not check_cosine_gap(0.0, [])
