"""One transaction with an outlying date changes nothing but its own two nodes."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from card_data import (
    FAST_FRAUD_CONFIG,
    MERCHANT_ID_PREFIX,
    build_fast_config,
    create_experiment,
    generate_card_payments,
    run_experiment,
)
from conftest import DAY_MILLISECONDS, build_payment_table, write_test_snapshot

from graphsage_dist.config import Config, FeaturesConfig, FraudConfig, ModelConfig
from graphsage_dist.deeptrax.fit import fit_deeptrax
from graphsage_dist.deeptrax.model import DeepTrax
from graphsage_dist.features.aggregates import get_aggregate_names
from graphsage_dist.features.node_features import build_raw_features
from graphsage_dist.graph.schema import Transaction
from graphsage_dist.graph.view import SnapshotView, find_holdout_cutoff
from graphsage_dist.serving.fraud_scoring import FraudScoringService
from graphsage_dist.serving.service import ModelService
from graphsage_dist.workspace.layout import Workspace

CARD = ("c", "c7")
SHOP = ("m", f"{MERCHANT_ID_PREFIX}3")
OUTLIER_DAYS = {"four months ahead": 190, "year 2042": 26_300, "year 1900": -25_000}
parametrize_outlier_day = pytest.mark.parametrize("day", OUTLIER_DAYS.values(), ids=OUTLIER_DAYS)


def build_payment(day, amount=20.0):
    return Transaction(CARD, "PAID", SHOP, amount, round(day * DAY_MILLISECONDS), {})


def make_snapshot(directory, extra_payments=(), card_attributes=None):
    """Return a snapshot of 70 days of card payments and `extra_payments`. With attributes, the labels are those."""
    rows = generate_card_payments(count=2500)
    for payment in extra_payments:
        row = build_payment_table(
            (payment.source[1], payment.target[1], payment.amount, payment.time / DAY_MILLISECONDS)
        )
        rows = pa.concat_tables([rows, row.append_column("is_fraud", [[False]])])
    return write_test_snapshot(
        directory / "snapshots", rows, card_attributes, include_extra_columns=card_attributes is None
    )


def make_card_labels():
    """Return node attributes in which every third card is fraudulent, and is reported on one of the 70 days."""
    report_dates = [str(np.datetime64(index % 70, "D")) if index % 3 == 0 else None for index in range(300)]
    ids = [f"c{index}" for index in range(300)]
    return pa.table({"id": ids, "type": ["c"] * 300, "is_fraud": np.arange(300) % 3 == 0, "reported": report_dates})


def compute_card_features(snapshot):
    """Return the unscaled aggregate features of the cards, which are the first node type."""
    return build_raw_features(SnapshotView(snapshot), FeaturesConfig(sketch_width=0))[0][0]


def record_tabular_inputs(scoring_service):
    """Return a list that receives the tabular model's input row of each request to `scoring_service`."""
    rows = []

    def record_inputs(_, inputs):
        rows.append(inputs.tabular.values[0])
        return np.zeros(1)

    for scorer in scoring_service.study.scorers:
        scorer.predict_logits = record_inputs
    return rows


@parametrize_outlier_day
def test_outlier_leaves_other_nodes_aggregates_and_the_validation_cutoff_unchanged(tmp_path, day):
    clean_snapshot = make_snapshot(tmp_path)
    outlier_snapshot = make_snapshot(tmp_path, [build_payment(day)])
    assert find_holdout_cutoff(clean_snapshot, 0.05) == find_holdout_cutoff(outlier_snapshot, 0.05)
    expected = compute_card_features(clean_snapshot)
    actual = compute_card_features(outlier_snapshot)
    is_other_card = clean_snapshot.read_nodes("c")["id"].to_numpy() != CARD[1]
    np.testing.assert_array_equal(actual[is_other_card], expected[is_other_card])
    [card_aggregates] = actual[~is_other_card]
    feature_name, expected_age = ("sent newest", 0) if day > 0 else ("sent oldest", 1)
    assert card_aggregates[get_aggregate_names().index(feature_name)] == expected_age


def test_deeptrax_warm_start_treats_payments_before_an_outlier_as_new(tmp_path):
    config = Config(model=ModelConfig(method="deeptrax", walks=1))
    fit_deeptrax(
        make_snapshot(tmp_path, [build_payment(26_300)]),
        config.model,
        config.seed,
        tmp_path / "run",
        None,
        is_warm_start=False,
    )
    model = DeepTrax.read(tmp_path / "run")
    assert model.last_timestamp == generate_card_payments(count=2500)["timestamp"][-1].value
    later_snapshot = make_snapshot(tmp_path, [build_payment(71)._replace(source=("c", "c8"))])
    card_space = model.build_vocabularies(SnapshotView(later_snapshot))[0]
    assert card_space.token_names.filter(model.read_weights(0, card_space).is_changed).to_pylist() == ["id c8"]


@parametrize_outlier_day
@pytest.mark.parametrize("labels", ["payments", "dated accounts", "undated accounts"])
def test_outlier_leaves_fraud_periods_and_test_examples_unchanged(tmp_path, day, labels):
    fraud_config = {
        "payments": FraudConfig(delay_days=3),
        "dated accounts": FraudConfig(known="reported", horizon_days=7),
        "undated accounts": FraudConfig(),
    }[labels]
    attributes = None if labels == "payments" else make_card_labels()
    expected, actual = (
        create_experiment(
            make_snapshot(tmp_path, extra_payments, attributes), build_fast_config(tmp_path, fraud_config)
        ).examples
        for extra_payments in ([], [build_payment(day)])
    )
    assert (actual.periods, actual.training_cutoff) == (expected.periods, expected.training_cutoff)
    np.testing.assert_array_equal(
        np.sort(actual.decision_time[actual.test_mask]), np.sort(expected.decision_time[expected.test_mask])
    )
    extra_alert_count = 1 if labels == "payments" and day > 0 else 0
    assert actual.alert_mask.sum() == expected.alert_mask.sum() + extra_alert_count


def test_scoring_service_counts_new_payments_and_a_cached_outlier_once(tmp_path):
    config = build_fast_config(tmp_path, replace(FAST_FRAUD_CONFIG, max_steps=5, explained=0))
    outlier = build_payment(190, 500.0)
    new_payments = [build_payment(71), build_payment(72), build_payment(190, 9.0)]
    run_experiment(create_experiment(make_snapshot(tmp_path, [outlier]), config), config, tmp_path / "fraud/study")
    stored_payments = [*new_payments, outlier]
    service = ModelService(
        Workspace.from_config(config),
        config.graph,
        lambda after_times, _: {
            node: [payment for payment in stored_payments if payment.time > after]
            for node, after in after_times.items()
        },
    )
    service.scoring_service = FraudScoringService(tmp_path / "fraud/study", Workspace.from_config(config), config.graph)
    actual_rows = record_tabular_inputs(service.scoring_service)
    later_study = create_experiment(make_snapshot(tmp_path, stored_payments), config)
    aggregates = later_study.build_feature_store().aggregates
    for day in (73, 191):
        service.score_subject(build_payment(day), None, None, False)
        expected = aggregates.compute_features(
            service.scoring_service.node_lookup.find_indices([CARD]), np.array([day * DAY_MILLISECONDS])
        )[0]
        np.testing.assert_allclose(actual_rows[-1][: len(expected)], expected, rtol=1e-5)


def test_cached_outlier_does_not_move_an_accounts_decision_time(tmp_path):
    config = build_fast_config(
        tmp_path, FraudConfig(known="reported", horizon_days=7, max_steps=5, batch_size=64, explained=0)
    )
    outlier = build_payment(190)
    result = run_experiment(
        create_experiment(make_snapshot(tmp_path, [outlier], make_card_labels()), config),
        config,
        tmp_path / "fraud/study",
    )
    scoring_service = FraudScoringService(tmp_path / "fraud/study", Workspace.from_config(config), config.graph)
    assert scoring_service.score_subject(CARD, [outlier], None, False) == scoring_service.score_subject(
        CARD, [], None, False
    )
    assert scoring_service.score_subject(CARD, [outlier], None, False)["time"] == result["alerts_at"] < "1970-03-12"
    assert (
        scoring_service.score_subject(CARD, [outlier, build_payment(72)], None, False)["time"] == "1970-03-14T00:00:00Z"
    )
