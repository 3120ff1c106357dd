"""The fraud experiment: its metrics, its freedom from leakage, its validation and its outputs."""

import csv
import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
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
from graphsage_dist.loaders.table import Table
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

from graphsage_dist import pipeline
from graphsage_dist.config import ClusterConfig, FeaturesConfig
from graphsage_dist.errors import InputError
from graphsage_dist.fraud.experiment import FraudExperiment
from graphsage_dist.fraud.metrics import fit_calibration
from graphsage_dist.fraud.model_names import EMBEDDING_MODEL, FLOW_MODEL, GNN_MODEL, NEIGHBOR_MODEL, TABULAR_MODEL
from graphsage_dist.fraud.scorer_training import train_scorer
from graphsage_dist.fraud.temporal_sampler import EdgeFeature
from graphsage_dist.models.ranking import Ranking
from graphsage_dist.training.launch import create_ray_session_if_needed
from graphsage_dist.workspace.layout import Workspace


class FinishedExperiment(NamedTuple):
    """An experiment after its run."""

    experiment: FraudExperiment
    result: dict  # the content of fraud.json
    workspace_directory: Path


def run_on_transactions(
    directory, transactions, fraud_config=FAST_FRAUD_CONFIG, attributes=None, use_flows=True
) -> FinishedExperiment:
    """Run an experiment whose labels are in the node `attributes`, or else in `transactions`."""
    config = build_fast_config(directory, fraud_config)
    config = replace(config, features=replace(config.features, flows=use_flows))
    snapshot = write_test_snapshot(
        directory / "snapshots", transactions, attributes, include_extra_columns=attributes is None
    )
    experiment = create_experiment(snapshot, config)
    return FinishedExperiment(experiment, run_experiment(experiment, config), directory)


@pytest.fixture(scope="module")
def card_study(tmp_path_factory):
    return run_on_transactions(tmp_path_factory.mktemp("cards"), generate_card_payments())


def test_metrics_and_calibration_match_scikit_learn_and_known_values():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=5000).round(1)
    weights = rng.integers(3, size=5000)
    labels = rng.random(5000) < 1 / (1 + np.exp(2 - 1.5 * scores))
    expected = average_precision_score(labels, scores, sample_weight=weights)
    assert Ranking(scores, labels).compute_metrics(weights, 0)["pr_auc"] == pytest.approx(expected)
    np.testing.assert_allclose(fit_calibration(scores, labels, np.ones(5000)), [1.5, -2], atol=0.15)
    metrics = Ranking(-np.arange(200.0), np.arange(200) % 40 == 0).compute_metrics(np.ones(200), 0.25)
    assert (metrics["precision_at_20"], metrics["precision_at_100"], metrics["recall_at_budget"]) == (0.05, 0.03, 0.4)


def test_graph_features_beat_the_tabular_model_and_explanations_are_faithful(card_study):
    result = card_study.result
    assert result["verdict"].startswith("The graph helps")
    assert result["models"][GNN_MODEL]["pr_auc"] > 2 * result["models"][TABULAR_MODEL]["pr_auc"]
    drops = [explanation["faithfulness"] for explanation in result["explanations"]]
    assert np.mean([drop["cited"] for drop in drops]) > 2 * abs(np.mean([drop["random"] for drop in drops]))
    for explanation in result["explanations"]:
        assert any(edge["known_fraud"] for edge in explanation["edges"])


def test_alerts_have_the_calibrated_scores_of_the_model_that_validation_selected(card_study):
    experiment, result, directory = card_study
    validation_pr_aucs = result["validation"]["pr_auc"]
    assert validation_pr_aucs[result["model"]] >= validation_pr_aucs[GNN_MODEL]
    assert result["model"] in (NEIGHBOR_MODEL, FLOW_MODEL)
    assert result["selected"]["pr_auc"] == pytest.approx(result["models"][result["model"]]["pr_auc"])
    logits = experiment.logits[experiment.examples.alert_mask, experiment.model_names.index(result["model"])]
    expected = np.sort(experiment.scorers[0].calibration.to_probability(logits))[::-1]
    alerts = pq.read_table(directory / "fraud" / experiment.name / "alerts.parquet")
    np.testing.assert_array_equal(alerts["score"], expected)


def test_shuffled_labels_give_chance_level_pr_auc(tmp_path):
    transactions = generate_card_payments()
    shuffled_labels = np.random.default_rng(0).permutation(transactions["is_fraud"])
    result = run_on_transactions(tmp_path, replace_column(transactions, "is_fraud", shuffled_labels)).result
    assert result["verdict"].startswith("The graph adds nothing")
    assert max(model["pr_auc"] for model in result["models"].values()) < 1.5 * result["frauds"] / result["cases"]


def get_logits_until(experiment: FraudExperiment, day):
    """Return the models' logits and the score for each alerted payment up to `day`, by its (source, target, time)."""
    indices = np.flatnonzero(
        experiment.examples.alert_mask & (experiment.examples.decision_time <= day * DAY_MILLISECONDS)
    )
    key_columns = experiment.build_example_table(indices).select(["source", "target", "time"]).to_pydict()
    keys = zip(*key_columns.values(), strict=True)
    return dict(zip(keys, np.c_[experiment.logits, experiment.scores][indices].tolist(), strict=True))


def get_days(transactions):
    return transactions["timestamp"].cast(pa.int64()).to_numpy() / DAY_MILLISECONDS


@pytest.mark.parametrize(("day", "seed"), [(52, 1), (63, 2)])
def test_data_after_the_decision_time_does_not_change_a_score(card_study, tmp_path, day, seed):
    """Replace all payments after `day`, partly with new cards, and flip half of the labels not yet known by then."""
    earlier = generate_card_payments()
    is_flipped = (get_days(earlier) >= day - FAST_FRAUD_CONFIG.delay_days) & (np.arange(len(earlier)) % 2 == 0)
    earlier = replace_column(earlier, "is_fraud", earlier["is_fraud"].to_numpy() ^ is_flipped)
    later = generate_card_payments(seed, 3000)
    card_ids = [f"{card}x" if index % 2 else card for index, card in enumerate(later["source"].to_pylist())]
    later = replace_column(later, "source", card_ids)
    transactions = pa.concat_tables([earlier.filter(get_days(earlier) <= day), later.filter(get_days(later) > day)])
    experiment = run_on_transactions(tmp_path, transactions, replace(FAST_FRAUD_CONFIG, explained=0)).experiment
    expected = get_logits_until(card_study.experiment, day)
    assert len(expected) > 50
    assert get_logits_until(experiment, day) == {key: pytest.approx(row, abs=1e-9) for key, row in expected.items()}


@given(st.none() | st.floats(0.5, 30), st.none() | st.integers(5, 80))
def test_sampled_edges_precede_the_decision_and_respect_window_and_hub_limits(card_study, window_days, hub_degree):
    experiment: FraudExperiment = card_study.experiment
    event_graph = experiment.event_graph
    config = replace(FAST_FRAUD_CONFIG, window_days=window_days, hub_degree=hub_degree)
    seeds = experiment.inputs.seeds.take(slice(None, None, 40))
    seeds = event_graph.build_seeds(seeds.roots, seeds.decision_time, seeds.scaled_amount, window_days)
    levels = replace(experiment.build_feature_store(), config=config).sample_levels(
        seeds, experiment.scorers[0].known_bad
    )
    for parent_level, level, fanout in zip(levels, levels[1:], config.num_neighbors, strict=False):
        source, target, _, time = event_graph.transactions.take(level.transaction_index)
        decision_time = seeds.decision_time[level.seed_index]
        assert ((time < decision_time) & (time >= decision_time - (window_days or 99) * DAY_MILLISECONDS - 1000)).all()
        parent_nodes = parent_level.nodes[level.parent_index]
        assert (np.sort([source, target], 0) == np.sort([parent_nodes, level.nodes], 0)).all()
        is_known_fraud = event_graph.known_times[level.transaction_index] < decision_time
        assert (level.edge_features[:, EdgeFeature.IS_KNOWN_FRAUD] == is_known_fraud).all()
        assert np.bincount(level.parent_index * 99 + level.relation_index).max(initial=0) <= fanout
    if hub_degree:
        assert (np.expm1(levels[1].log_degrees).sum(1) < hub_degree + 0.5).all()


@pytest.mark.slow
def test_partitioned_training_on_ray_matches_one_process(card_study):
    experiment: FraudExperiment = card_study.experiment
    settings = replace(experiment.run_settings, cluster=ClusterConfig("ray", trainers=1, partitions=2, threads=1))
    workspace = Workspace(str(card_study.workspace_directory))
    directory = card_study.workspace_directory / "on-ray"
    [split] = experiment.examples.splits
    with create_ray_session_if_needed(settings.cluster):
        scorer, _ = train_scorer(
            experiment.build_feature_store(), experiment.inputs, split, settings, workspace, directory
        )
    assert json.loads((directory / "gnn-0/training.json").read_text())["partitions"] == 2
    for actual, expected in zip(
        scorer.gnn_pair.gnns[0].parameters(), experiment.scorers[0].gnn_pair.gnns[0].parameters(), strict=True
    ):
        np.testing.assert_allclose(actual.detach(), expected.detach(), atol=0.02)


def generate_fraud_rings():
    """Return random payments among 600 accounts, and their attributes. The first 120 form fraud rings of four."""
    rng = np.random.default_rng(0)
    account_count = 600
    accounts = np.arange(account_count)
    is_fraud = accounts // 4 < 30
    ring_days = accounts // 4 % 30 * 4.0
    sources, targets = rng.integers(account_count, size=(2, 1500))
    days = rng.uniform(0, 130, 1500)
    rows = [(f"a{source}", f"a{target}", 5, day) for source, target, day in zip(sources, targets, days, strict=True)]
    for account in np.flatnonzero(is_fraud):
        rows += [(f"a{account}", f"a{partner}", 5, ring_days[account]) for partner in (account ^ 1, account ^ 2)]
    report_days = (ring_days + 1 + accounts % 4 * 6).astype("timedelta64[D]")
    attributes = {
        "id": [f"a{account}" for account in accounts],
        "type": ["a"] * account_count,
        "is_fraud": is_fraud,
        "since": (np.datetime64("1970-01-01") + report_days).astype(str),
    }
    return build_payment_table(*rows), pa.table(attributes)


def test_dated_accounts_are_split_by_time_and_undated_ones_by_cross_validation(tmp_path):
    transactions, attributes = generate_fraud_rings()
    config = replace(FAST_FRAUD_CONFIG, train_from=None, test_from=None, horizon_days=10, max_steps=10, explained=2)

    dated = run_on_transactions(tmp_path, transactions, replace(config, known="since"), attributes)
    examples = dated.experiment.examples
    assert dated.result["method"] == "a later period"
    last_training_time = examples.decision_time[examples.splits[0].training_indices].max()
    assert last_training_time + 10 * DAY_MILLISECONDS <= examples.decision_time[examples.test_mask].min()
    assert (dated.experiment.labels.known_times[examples.subject_index] >= examples.decision_time).all()
    assert dated.result["models"][NEIGHBOR_MODEL]["pr_auc"] > dated.result["models"][TABULAR_MODEL]["pr_auc"]

    # Flow features identify the rings' reciprocal payments. Without them, a PR-AUC of 1 would indicate label leakage.
    undated = run_on_transactions(tmp_path, transactions, replace(config, folds="random"), attributes, use_flows=False)
    examples = undated.experiment.examples
    assert "optimistic" in undated.result["method"]
    for split in examples.splits:
        assert not np.isin(examples.subject_index[split.scored_indices], split.known_bad.nodes).any()
    assert 0.6 < undated.result["models"][GNN_MODEL]["pr_auc"] < 1


def test_invalid_settings_are_rejected_and_leaking_columns_are_excluded(tmp_path):
    transactions = generate_card_payments(count=500)
    transactions = transactions.append_column("closed", transactions["timestamp"].cast(pa.string()))
    snapshot = write_test_snapshot(tmp_path, transactions, include_extra_columns=True)
    for overrides, message in [
        ({"delay_days": None}, r"fraud\.delay_days"),
        ({"label": "mule"}, "labels are: is_fraud"),
        ({"baseline": "is_fraud"}, "must hold numbers"),
        ({"test_from": "1970-01-02"}, "out of order"),
        ({"delay_days": 34.9}, "frauds and .* to train on"),
    ]:
        with pytest.raises(InputError, match=message):
            create_experiment(snapshot, build_fast_config(tmp_path, replace(FAST_FRAUD_CONFIG, **overrides)))
    config = replace(
        build_fast_config(tmp_path, replace(FAST_FRAUD_CONFIG, known="closed")),
        features=FeaturesConfig(transactions=("*",)),
    )
    assert create_experiment(snapshot, config).run_settings.features.transactions == ()


def test_scores_reach_neo4j_but_no_snapshot_and_the_query_returns_the_cited_edges(config, database, tmp_path):
    transactions = generate_card_payments(count=2000)
    pq.write_table(transactions.append_column("risk", transactions["amount"]), tmp_path / "rows.parquet")
    config = replace(
        build_fast_config(config.workspace, replace(FAST_FRAUD_CONFIG, baseline="risk")), neo4j=config.neo4j
    )
    pipeline.run(config, Table(tmp_path / "rows.parquet"))
    with pytest.raises(InputError, match=r"fraud\.property"):
        pipeline.fraud(replace(config, fraud=replace(config.fraud, property="risk")))
    result = pipeline.fraud(config)
    study_directory = Path(result["folder"])
    tree_model_names = [TABULAR_MODEL, NEIGHBOR_MODEL, FLOW_MODEL, EMBEDDING_MODEL, GNN_MODEL]
    assert list(result["models"]) == ["existing score", *tree_model_names]
    alerts = pq.read_table(study_directory / "alerts.parquet")
    stored = database.query("MATCH ()-[r]->() WHERE r.fraud_score > 0 RETURN r.fraud_score ORDER BY r.fraud_score DESC")
    assert [score for (score,) in stored] == alerts["score"].to_pylist()
    assert result["cases"] < len(alerts)  # the labels of the last three days are not final, so they are not tested on
    with (study_directory / "alerts.csv").open() as file:
        assert next(csv.DictReader(file))["target"] == alerts["target"][0].as_py()

    record = json.loads((study_directory / "fraud.json").read_text())
    assert np.mean(stored) == pytest.approx(record["calibration_report"]["mean_score"], abs=0.03)
    explanation = record["explanations"][0]
    query_pairs = [(path[0]["id"], path[2]["id"]) for (path,) in pipeline.cypher(config, explanation["cypher"]).rows]
    assert sorted(query_pairs) == sorted((edge["source"]["id"], edge["target"]["id"]) for edge in explanation["edges"])
    for page in (study_directory / "report.html", Path(pipeline.report(config)["report"])):
        assert result["verdict"] in page.read_text()
        assert "</svg><script>" not in page.read_text()
    pq.write_table(transactions.append_column("fraud_score", transactions["amount"]), tmp_path / "own.parquet")
    with pytest.raises(InputError, match="holds scores of"):
        pipeline.ingest(config, Table(tmp_path / "own.parquet"))
    pipeline.snapshot(replace(config, features=replace(config.features, transactions=("*",))))
    assert pipeline.open_snapshot(config).columns == ["is_fraud", "risk"]
