"""Labels that are mostly empty, folds that keep rings together, and the selection and calibration of the model."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from card_data import (
    FAST_FRAUD_CONFIG,
    build_fast_config,
    create_experiment,
    generate_card_payments,
    replace_column,
    run_experiment,
)
from conftest import DAY_MILLISECONDS, build_payment_table, write_test_snapshot

from graphsage_dist.errors import InputError
from graphsage_dist.fraud.downsampling import compute_sampling_rates
from graphsage_dist.fraud.exact_neighborhoods import build_exact_neighborhood_features
from graphsage_dist.fraud.folds import NOT_VALIDATED
from graphsage_dist.fraud.metrics import compare_models, fit_calibration
from graphsage_dist.fraud.scorer_training import select_model
from graphsage_dist.fraud.temporal_sampler import KnownBadAccounts

UNDATED_CONFIG = replace(FAST_FRAUD_CONFIG, delay_days=None, train_from=None, test_from=None, explained=0)


def create_card_experiment(directory, transactions, **overrides):
    snapshot = write_test_snapshot(directory / "snapshots", transactions, include_extra_columns=True)
    config = build_fast_config(directory, replace(FAST_FRAUD_CONFIG, explained=0, **overrides))
    return create_experiment(snapshot, config), config


def create_account_experiment(directory, pairs, account_count, fraud_count, **overrides):
    """Return an experiment in which the first `fraud_count` accounts have the label 1, and the others have none."""
    ids = [f"a{index:03}" for index in range(account_count)]
    transactions = build_payment_table(*((ids[source], ids[target], 5, 1) for source, target in pairs))
    labels = [True] * fraud_count + [None] * (account_count - fraud_count)
    attributes = pa.table({"id": ids, "type": ["a"] * account_count, "is_fraud": labels})
    snapshot = write_test_snapshot(directory / "snapshots", transactions, attributes)
    return create_experiment(snapshot, build_fast_config(directory, replace(UNDATED_CONFIG, **overrides)))


def get_node_indices(experiment):
    """Return the node index of each account, in the order of the ids."""
    return experiment.event_graph.read_nodes(["id"])["id"].to_numpy().argsort()


def build_sparse_labels(transactions, cleared_count):
    """Return `transactions` with labels of 1 or empty, except for a 0 on `cleared_count` rows before the last fraud."""
    is_fraud = transactions["is_fraud"].to_numpy()
    has_label = is_fraud.copy()
    candidates = np.flatnonzero(~is_fraud[: np.flatnonzero(is_fraud).max()])
    has_label[np.random.default_rng(0).choice(candidates, cleared_count, replace=False)] = True
    return replace_column(transactions, "is_fraud", pa.array(is_fraud, mask=~has_label))


def test_a_few_cleared_rows_change_no_score_and_are_reported_separately(tmp_path):
    results, scores = [], []
    for cleared_count in (0, 60):
        transactions = build_sparse_labels(generate_card_payments(), cleared_count)
        experiment, config = create_card_experiment(tmp_path / str(cleared_count), transactions, model="neighbours")
        results.append(run_experiment(experiment, config))
        scores.append(experiment.scores)
    np.testing.assert_array_equal(*scores)
    without_cleared, with_cleared = results
    assert without_cleared["reviewed"] is None
    assert with_cleared["models"] == without_cleared["models"]
    assert with_cleared["reviewed"]["frauds"] == with_cleared["frauds"] < with_cleared["reviewed"]["cases"] < 150
    assert "count as no fraud" in with_cleared["population"]
    calibration = with_cleared["calibration_report"]
    assert calibration["mean_score"] < 0.25  # the fraud rate is 0.07, and over 0.7 among the reviewed rows
    assert calibration["brier"] < calibration["fraud_rate"] * (1 - calibration["fraud_rate"])  # of a constant score
    assert sum(score_range["cases"] for score_range in calibration["bins"]) == with_cleared["cases"]


def test_unlabelled_rows_can_be_ignored_and_an_unlabelled_last_week_is_scored_but_not_tested(tmp_path):
    transactions = generate_card_payments()
    is_late = transactions["timestamp"].cast(pa.int64()).to_numpy() > 60 * DAY_MILLISECONDS
    is_empty = is_late | (np.arange(len(transactions)) % 2 == 0)
    transactions = replace_column(
        transactions, "is_fraud", pa.array(transactions["is_fraud"].to_numpy(), mask=is_empty)
    )
    examples = create_card_experiment(tmp_path, transactions)[0].examples
    assert examples.decision_time[examples.test_mask].max() <= 60 * DAY_MILLISECONDS
    assert examples.decision_time[examples.alert_mask].max() > 69 * DAY_MILLISECONDS

    experiment, _ = create_card_experiment(tmp_path, transactions, unlabelled="ignored")
    examples = experiment.examples
    assert experiment.labels.has_label[examples.subject_index[examples.test_mask | ~examples.alert_mask]].all()


def test_validation_period_lies_between_the_training_examples_and_the_test(tmp_path):
    examples = create_card_experiment(tmp_path, generate_card_payments())[0].examples
    [split] = examples.splits
    times = examples.decision_time[split.training_indices]
    is_validation = split.validation_folds == 0
    label_delay = FAST_FRAUD_CONFIG.delay_days * DAY_MILLISECONDS
    assert times[split.validation_folds == NOT_VALIDATED].max() + label_delay < times[is_validation].min()
    assert times.max() < examples.decision_time[examples.test_mask].min()
    assert split.training_labels[is_validation].sum() == pytest.approx(0.3 * split.training_labels.sum(), abs=2)


def test_simplest_model_within_one_standard_error_of_the_best_is_selected():
    rng = np.random.default_rng(0)
    labels = rng.random(3000) < 0.1
    weak, strong = labels + rng.normal(size=3000), 3 * labels + rng.normal(size=3000)

    def select(**scores):
        return select_model(compare_models(scores, labels, np.arange(3000), 0, 0))

    assert select(first=weak, second=strong, third=weak) == "second"
    assert select(first=weak, second=strong, third=strong + 0.01 * labels + rng.normal(0, 0.2, 3000)) == "second"
    assert select(first=weak, second=weak, third=strong) == "third"


def test_calibration_on_downsampled_examples_gives_the_population_rate():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=200_000)
    labels = rng.random(len(logits)) < 1 / (1 + np.exp(5 - 1.5 * logits))
    rates = compute_sampling_rates(labels, 10_000, turnovers=logits)
    assert rates[~labels].sum() == pytest.approx(10_000)
    rows = labels | (rng.random(len(rates)) < rates)
    calibration = fit_calibration(logits[rows], labels[rows], np.where(labels, 1, 1 / rates)[rows])
    np.testing.assert_allclose(calibration, [1.5, -5], atol=0.15)


def test_connected_frauds_share_a_fold_unless_one_ring_has_most_of_them(tmp_path):
    background = [(account, 100 + (7 * account + 1) % 100) for account in range(200)]
    rings = [(account, account + 1) for account in range(60) if account % 3 < 2]
    experiment = create_account_experiment(tmp_path / "rings", background + rings, 200, 60)
    fraud_folds = experiment.encoding.folds[get_node_indices(experiment)[:60]].reshape(20, 3)
    assert (fraud_folds == fraud_folds[:, :1]).all()
    assert np.bincount(fraud_folds.ravel()).tolist() == [12] * 5
    assert not any(len(split.known_bad.nodes) for split in experiment.examples.splits)

    chain = [(account, account + 1) for account in range(40)]
    experiment = create_account_experiment(tmp_path / "chain", background + chain, 200, 60)
    assert experiment.config.folds == "random"
    assert [len(split.known_bad.nodes) for split in experiment.examples.splits] == [48] * 5

    with pytest.raises(InputError, match=r"frauds and .* to train on"):
        create_account_experiment(tmp_path / "few", background, 200, 8)


def test_exact_neighborhood_counts_each_counterparty_once_and_never_the_accounts_own_label(tmp_path):
    pairs = [(0, 1), (0, 1), (0, 2), (3, 0), (1, 4), *((account, account + 1) for account in range(10, 99, 2))]
    pairs += [(account, account + 1) for account in range(5, 9)]
    experiment = create_account_experiment(tmp_path, pairs, 100, 50)
    feature_store = experiment.build_feature_store()
    node_indices = get_node_indices(experiment)

    def compute_features(bad_accounts, known_time=0):
        seeds = experiment.event_graph.build_seeds(
            node_indices[:1, None], np.array([9 * DAY_MILLISECONDS]), np.zeros(1), None
        )
        known_bad = KnownBadAccounts(np.sort(node_indices[bad_accounts]), np.full(len(bad_accounts), known_time))
        block = build_exact_neighborhood_features(feature_store, seeds, known_bad)
        return dict(zip((description.name for description in block.descriptions), block.values[0], strict=True))

    features = compute_features([1, 3, 4])
    assert features == compute_features([0, 1, 3, 4])
    assert (features["known-bad receivers"], features["known-bad senders"], features["counterparty count"]) == (1, 1, 3)
    assert features["known-bad fraction"] == pytest.approx(2 / 3)
    assert features["known-bad fraction at two hops"] == pytest.approx(1 / 2 / 3)
    assert compute_features([1, 3, 4], known_time=10 * DAY_MILLISECONDS)["known-bad counterparties"] == 0
