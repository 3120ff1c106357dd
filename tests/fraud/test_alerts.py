"""The alert list, its rings and the selection of an explanation's edges, on small graphs and without a model."""

import csv
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import DAY_MILLISECONDS, build_payment_table, write_test_snapshot

from graphsage_dist.config import FraudConfig
from graphsage_dist.errors import InputError
from graphsage_dist.fraud.account_activity import compute_account_activity
from graphsage_dist.fraud.alert_rings import build_ring_columns, find_account_components, find_payment_components
from graphsage_dist.fraud.alerts import MIN_GROUPED_ALERTS, ScoredSubjects, check_alert_columns, write_alerts
from graphsage_dist.fraud.event_graph import EventGraph
from graphsage_dist.fraud.explanations import attribute_to_edges, is_known_bad_account
from graphsage_dist.fraud.labels import FraudLabels
from graphsage_dist.fraud.relevant_payments import select_relevant_payments
from graphsage_dist.fraud.temporal_sampler import NEVER
from graphsage_dist.graph.snapshot import NO_TIME, Transactions

LINK = (np.nan, NO_TIME)  # the amount and the time


def build_transactions(*rows):
    """Return transactions from (source, target) or (source, target, amount, time)."""
    return Transactions(*map(np.array, zip(*[(*row, 1.0, 1)[:4] for row in rows], strict=True)))


def list_ring_ids(components):
    return build_ring_columns(components, len(components))["ring_id"].to_pylist()


def write_ranked_alerts(directory, snapshot, config, count):
    """Write the alerts of the first `count` accounts by id, or payments by amount. Return the rows and explanations."""
    labels = FraudLabels.read(snapshot, config)
    check_alert_columns(snapshot, labels, config)
    feature_store = SimpleNamespace(config=config, event_graph=EventGraph(snapshot, labels.payment_known_times))
    event_graph = feature_store.event_graph
    keys = event_graph.transactions.amount if labels.is_on_payments else event_graph.read_nodes(["id"])["id"].to_numpy()
    subject_indices = keys.argsort()[:count]
    subjects = ScoredSubjects(subject_indices, np.full(count, 10 * DAY_MILLISECONDS), np.linspace(1, 0, count))
    explanations = write_alerts(
        directory, feature_store, labels, subjects, lambda row: {"reasons": [{"text": f"r{row}"}]}
    )
    return pq.read_table(directory / "alerts.parquet").to_pylist(), explanations


@pytest.fixture(scope="module")
def account_snapshot(tmp_path_factory):
    """a0 is a known fraud that connects a1 and a2. The payment from a2 to a3 is on day 20."""
    rows = [("a1", "a0", 0.1, 1), ("a1", "a0", 0.2, 2), ("a0", "a1", 5, 3), ("a0", "a2", 7, 4), ("a2", "a3", 9, 20)]
    attributes = {"id": ["a0", "a1", "a2", "a3"], "type": ["a"] * 4, "is_fraud": [True, None, False, None]}
    attributes |= {"town": ["Ely", "=1+1", "York", None], "sent_count": [1] * 4}
    transactions = build_payment_table(*rows).append_column("channel", [["web"] * 5])
    return write_test_snapshot(tmp_path_factory.mktemp("accounts"), transactions, pa.table(attributes), True)


@pytest.fixture(scope="module")
def payment_snapshot(tmp_path_factory):
    transactions = build_payment_table(*[(f"c{index:02}", f"m{index // 2:02}", index, 1) for index in range(60)])
    columns = {"is_fraud": np.arange(60) < 5, "transaction_id": [f"t{index}" for index in range(60)]}
    for name, values in (columns | dict.fromkeys(("risk", "type", "source_zone"), np.full(60, np.nan))).items():
        transactions = transactions.append_column(name, [values])
    attributes = pa.table({"id": ["c00", "m00"], "type": ["c", "m"], "town": ["Ely", "York"], "zone": [1, 2]})
    return write_test_snapshot(tmp_path_factory.mktemp("payments"), transactions, attributes, True)


def test_account_alerts_omit_known_frauds_and_summarize_prior_payments(account_snapshot, tmp_path):
    config = FraudConfig(alert_columns=("town",), explained=1)
    alerts, [explanation] = write_ranked_alerts(tmp_path, account_snapshot, config, 4)
    assert [(alert["id"], alert["ring_id"], alert["ring_size"], alert["reason"]) for alert in alerts] == [
        ("a1", 1, 2, "r1"),
        ("a2", 1, 2, None),
        ("a3", 2, 1, None),
    ]
    assert explanation["alert"] == alerts[0] | {
        "sent_count": 2,
        "sent_amount": 0.3,
        "received_count": 1,
        "received_amount": 5,
        "counterparty_count": 1,
        "first_payment_time": "1970-01-02 00:00:00+00:00",
        "last_payment_time": "1970-01-04 00:00:00+00:00",
        "town": "=1+1",
    }
    assert (alerts[2]["received_count"], alerts[2]["first_payment_time"]) == (0, None)
    with (tmp_path / "alerts.csv").open() as file:
        assert next(csv.DictReader(file))["town"] == "'=1+1"


def test_alert_known_lists_known_frauds(account_snapshot, tmp_path):
    alerts, _ = write_ranked_alerts(tmp_path, account_snapshot, FraudConfig(alert_known=True), 4)
    assert (alerts[0]["id"], alerts[0]["label"], alerts[0]["ring_size"]) == ("a0", True, 3)
    assert write_ranked_alerts(tmp_path, account_snapshot, FraudConfig(), 1) == ([], [])


def test_payment_alerts_have_ids_chosen_columns_and_rings_only_at_the_top(payment_snapshot, tmp_path):
    config = FraudConfig(delay_days=1, alert_columns=("town", "risk", "transaction_id"))
    alerts, explanations = write_ranked_alerts(tmp_path, payment_snapshot, config, 60)
    assert [alert["transaction_id"] for alert in alerts] == [f"t{alert['amount']:.0f}" for alert in alerts]
    assert (alerts[0]["source_town"], alerts[0]["target_town"], alerts[1]["source_town"]) == ("Ely", "York", None)
    assert explanations[0]["alert"]["risk"] is None  # NaN is not valid JSON
    expected_ring_ids = [1 + row // 2 if row < MIN_GROUPED_ALERTS else None for row in range(60)]
    assert [alert["ring_id"] for alert in alerts] == expected_ring_ids


@pytest.mark.parametrize(
    ("snapshot_name", "names", "message"),
    [
        ("account_snapshot", ("twon",), "'twon', which is not among .* town"),
        ("account_snapshot", ("channel",), "transaction column 'channel', but .* on accounts"),
        ("account_snapshot", ("sent_count",), "already use the column name 'sent_count'"),
        ("payment_snapshot", ("type",), "already use the column name 'type'"),
        ("payment_snapshot", ("zone", "source_zone"), "already use the column name 'source_zone'"),
    ],
)
def test_unknown_and_clashing_alert_columns_are_rejected(request, snapshot_name, names, message):
    snapshot = request.getfixturevalue(snapshot_name)
    config = FraudConfig(delay_days=1, alert_columns=names)
    with pytest.raises(InputError, match=message):
        check_alert_columns(snapshot, FraudLabels.read(snapshot, config), config)


def test_activity_ignores_links_and_counts_undated_payments():
    activity = compute_account_activity(build_transactions((0, 1, 3.0, NO_TIME), (0, 2, *LINK), (0, 0, 1.0, 5)), 3)
    assert activity["sent_count"].to_pylist() == [2, 0, 0]
    assert activity["counterparty_count"].to_pylist() == [1, 1, 0]
    assert activity["first_payment_time"].cast(pa.int64()).to_pylist() == [5, None, None]


def test_hub_merchant_connects_no_payments_unless_many_of_its_payers_are_alerted():
    transactions = build_transactions(*[(card, 0) for card in range(2, 302)], (2, 1), (3, 400, *LINK), (4, 400, *LINK))
    ranked_indices = np.r_[300, :300]
    assert list_ring_ids(find_payment_components(transactions, ranked_indices, 5, 401)) == [1, 1, 2, 2, 3]
    assert set(list_ring_ids(find_payment_components(transactions, ranked_indices, 100, 401))) == {1}


def test_known_bad_hub_connects_no_accounts():
    transactions = build_transactions(*[(account, 0) for account in range(2, 302)], (3, 1), (1, 4))
    assert list_ring_ids(find_account_components(transactions, np.array([4, 2, 3, 5]), np.arange(302) < 2)) == [
        1,
        2,
        1,
        3,
    ]


def test_account_is_known_bad_only_after_its_report():
    labels = SimpleNamespace(is_on_payments=False, is_fraud=np.array([False, True]), known_times=np.array([NEVER, 5]))
    nodes, times = np.array([0, 1, 1, 2]), np.array([6, 5, 6, 6])  # node 2 is not in the snapshot
    assert is_known_bad_account(labels, nodes, times).tolist() == [False, False, True, False]
    labels.known_times = None
    assert is_known_bad_account(labels, nodes, times).tolist() == [False, True, True, False]


def test_relevant_payments_alternate_between_criteria():
    transactions = build_transactions((0, 1, 1.0, 1), (2, 0, 90.0, 2), (0, 3, 80.0, 3), (0, 4, 2.0, 4), (0, 5, *LINK))
    selected = select_relevant_payments(transactions, np.arange(5) == 0, np.array([0]), 9)
    assert list(selected.items()) == [(0, "known_bad"), (1, "largest"), (3, "latest"), (2, "largest")]


def test_redundant_edges_are_cited_in_three_predictions():
    batch_sizes = []

    def predict_without(excluded):
        batch_sizes.append(len(excluded))
        return 2.0 * (np.isin(excluded, (7, 9)).sum(axis=1) < 2)  # either transaction suffices for a high logit

    attribution = attribute_to_edges(predict_without, np.arange(50))
    assert (attribution.cited_indices, attribution.faithfulness["cited"]) == ([7, 9], 2)
    assert batch_sizes == [2, 100, 2]


def test_redundant_edges_that_the_random_orders_miss_are_cited():
    evidence = [3, 11, 19, 27, 35, 43]
    attribution = attribute_to_edges(
        lambda excluded: 2.0 * (np.isin(excluded, evidence).sum(axis=1) < 6), np.arange(50)
    )
    assert (sorted(attribution.cited_indices), attribution.faithfulness["cited"]) == (evidence, 2)


@pytest.mark.parametrize("logit_per_removal", [0, 1])
def test_no_edge_is_cited_if_none_raises_the_score(logit_per_removal):
    attribution = attribute_to_edges(lambda excluded: logit_per_removal * (excluded >= 0).sum(axis=1), np.arange(5))
    assert (attribution.cited_indices, attribution.faithfulness) == ([], None)


def test_incidental_payment_does_not_merge_two_rings():
    sources, targets, times = np.array([0, 2, 1]), np.array([1, 3, 2]), np.arange(3)
    for amount, expected_ring_ids in ((20.0, [1, 1, 2, 2]), (500.0, [1, 1, 1, 1])):
        transactions = Transactions(sources, targets, np.array([2000, 2000, amount]), times)
        assert (
            list_ring_ids(find_account_components(transactions, np.arange(4), np.zeros(4, bool))) == expected_ring_ids
        )
