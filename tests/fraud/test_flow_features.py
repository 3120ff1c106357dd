"""Flow features in the fraud experiment: their gain, their freedom from leakage, and their use in serving."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from card_data import FAST_FRAUD_CONFIG, build_fast_config, create_experiment, run_experiment
from conftest import DAY_MILLISECONDS, build_payment_table, write_test_snapshot

from graphsage_dist.features.flows.table import FLOW_FEATURE_NAMES
from graphsage_dist.fraud.event_graph import EventGraph
from graphsage_dist.fraud.point_in_time import compute_point_in_time_features
from graphsage_dist.reporting.page import render_fraud_page
from graphsage_dist.serving.fraud_scoring import FraudScoringService
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import RunSettings

ACCOUNT_COUNT = 600
FRAUD_COUNT = 180
CYCLE_STUDY_CONFIG = replace(
    FAST_FRAUD_CONFIG, train_from=None, test_from=None, num_neighbors=(3, 2), hidden=8, max_steps=2, explained=1
)


def generate_planted_cycles():
    """Return payments and labels. Every account sends and receives two payments. The frauds are on planted 3-cycles.

    Only one account of each cycle has a label, so that a neighbor's label reveals nothing.
    """
    rng = np.random.default_rng(0)
    accounts = np.arange(ACCOUNT_COUNT)
    cycle_targets = accounts[:FRAUD_COUNT].reshape(-1, 3)[:, [1, 2, 0]].ravel()
    planted_targets = np.r_[cycle_targets, rng.permutation(accounts[FRAUD_COUNT:])]
    rows = [
        (f"a{source}", f"a{target}", 5, rng.uniform(0, 60))
        for targets in (planted_targets, rng.permutation(accounts))
        for source, target in enumerate(targets)
    ]
    labels = pa.array(accounts < FRAUD_COUNT, mask=accounts % 3 > 0)
    attributes = {"id": [f"a{account}" for account in accounts], "type": ["a"] * ACCOUNT_COUNT, "is_fraud": labels}
    return build_payment_table(*rows), pa.table(attributes)


def run_cycle_study(directory, use_flows):
    """Return the study's directory and the content of its fraud.json, after checking that `serve` gives its scores."""
    config = build_fast_config(directory, CYCLE_STUDY_CONFIG)
    config = replace(config, features=replace(config.features, flows=use_flows))
    snapshot = write_test_snapshot(directory / "snapshots", *generate_planted_cycles())
    result = run_experiment(create_experiment(snapshot, config), config)
    study_directory = directory / "fraud" / result["study"]
    service = FraudScoringService(study_directory, Workspace.from_config(config), config.graph)
    for alert in pq.read_table(study_directory / "alerts.parquet").to_pylist()[::50]:
        response = service.score_subject(("a", alert["id"]), [], None, False)
        assert response["score"] == pytest.approx(alert["score"], rel=1e-3)
    return study_directory, result


def test_flow_model_finds_planted_cycles_that_neighbor_averages_miss(tmp_path):
    _, result = run_cycle_study(tmp_path, use_flows=True)
    models = result["models"]
    assert list(models) == ["tabular", "+ neighbour averages", "+ money flows", "+ embeddings", "+ supervised GNN"]
    assert models["+ money flows"]["pr_auc"] > 2 * models["+ neighbour averages"]["pr_auc"]
    assert next(iter(result["explanations"][0]["contributions"])) == "money flows of the account"
    assert "<td>+ money flows</td>" in render_fraud_page(result)


def test_study_without_flows_has_no_flow_model_group_or_file(tmp_path):
    study_directory, result = run_cycle_study(tmp_path, use_flows=False)
    assert list(result["models"]) == ["tabular", "+ neighbour averages", "+ embeddings", "+ supervised GNN"]
    assert "money flows of the account" not in result["explanations"][0]["contributions"]
    assert not (study_directory / "flows.npy").exists()


def test_transaction_at_or_after_the_cutoff_does_not_change_flow_features(tmp_path):
    earlier_rows = [("a1", "a2", 9, 1), ("a2", "a3", 8, 2), ("a2", "m1", 1, 3), ("a3", "m1", 1, 4)]
    later_rows = [("a3", "a1", 7, 10), ("a0", "a1", 50, 12)]  # close a cycle, and add an account

    def compute_flows(directory, rows, example_ids, cutoff_days):
        snapshot = write_test_snapshot(directory / "snapshots", build_payment_table(*rows))
        event_graph = EventGraph(snapshot, None)
        node_ids = event_graph.read_nodes(["id"])["id"].to_pylist()
        roots = np.array([[node_ids.index(node_id)] for node_id in example_ids])
        config = build_fast_config(directory)
        settings, workspace = RunSettings.from_config(config), Workspace.from_config(config)
        cutoffs = np.array(cutoff_days) * DAY_MILLISECONDS
        _, flows = compute_point_in_time_features(event_graph, roots, cutoffs, settings, workspace, directory)
        return flows[:, 0]

    expected = compute_flows(tmp_path / "earlier", earlier_rows, ["a1", "a2", "m1"], [10, 10, 10])
    example_ids = ["a1", "a2", "m1", "a0", "a1"]
    actual = compute_flows(tmp_path / "all", earlier_rows + later_rows, example_ids, [10, 10, 10, 10, 20])
    np.testing.assert_array_equal(actual[:3], expected)
    assert np.isnan(actual[3]).all()
    columns = [FLOW_FEATURE_NAMES.index(name) for name in ("inflow", "three_cycle_count")]
    assert actual[[0, 4]][:, columns].tolist() == [[0, 0], [57, 1]]
