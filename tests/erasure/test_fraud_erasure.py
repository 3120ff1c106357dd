"""Erasure from fraud studies, and its effect on the scoring service."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import build_payment_table
from erasure_helpers import (
    FAST_TRAINING,
    NO_CHANGES,
    copy_stored_workspace,
    create_workspace,
    erase_and_verify,
    find_files_containing,
)

from graphsage_dist import pipeline
from graphsage_dist.config import (
    FeaturesConfig,
    FraudConfig,
)
from graphsage_dist.graph.schema import Transaction
from graphsage_dist.reporting.page import render_fraud_page
from graphsage_dist.serving.request_subgraph import NotFoundError
from graphsage_dist.serving.service import ModelService
from graphsage_dist.workspace.layout import Workspace


def score_accounts(config, account_ids):
    service = ModelService(Workspace.from_config(config), config.graph, None)
    service.refresh_scoring_service()
    return [service.score_subject((account_id, "a"), [], None, False)["score"] for account_id in account_ids]


@pytest.mark.parametrize(
    ("node_id", "expected_explanation_count"),
    [pytest.param("c33", 0, id="explained"), pytest.param("c49", 2, id="only_cited")],
)
def test_node_is_erased_from_a_fraud_study_and_a_running_service_reloads(tmp_path, node_id, expected_explanation_count):
    config = copy_stored_workspace(tmp_path, "2-fraud")
    study_directory = Path(config.workspace, "fraud/latest")
    record = json.loads((study_directory / "fraud.json").read_text())
    (study_directory / "report.html").write_text(render_fraud_page(record))
    Path(config.workspace, "runs/latest/report.html").write_text(render_fraud_page(record))
    original_alerts = pq.read_table(study_directory / "alerts.parquet").to_pylist()
    expected_alerts = [alert for alert in original_alerts if alert["source"] != node_id]
    service = ModelService(
        Workspace.from_config(config), config.graph, lambda after_times, _: {key: [] for key in after_times}
    )
    service.refresh_embedding_service()
    service.refresh_scoring_service()
    assert not service.get_embedding(node_id, "card", None)["estimated"]

    assert erase_and_verify(config, node_id, "card") == NO_CHANGES | {"snapshots": 2, "runs": 1, "fraud_studies": 1}

    assert pq.read_table(study_directory / "alerts.parquet").to_pylist() == expected_alerts
    with (study_directory / "alerts.csv").open() as file:
        csv_alerts = [(int(row["rank"]), row["source"], float(row["score"])) for row in csv.DictReader(file)]
    assert csv_alerts == [(rank, alert["source"], alert["score"]) for rank, alert in enumerate(expected_alerts, 1)]
    explanations = json.loads((study_directory / "fraud.json").read_text())["explanations"]
    explained_scores = [explanation["alert"]["score"] for explanation in explanations]
    assert explained_scores == [alert["score"] for alert in expected_alerts[: len(explanations)]]
    assert all(explanation["cypher"].count("MATCH") == len(explanation["edges"]) for explanation in explanations)
    assert len(explanations) == expected_explanation_count
    assert (study_directory / "report.html").read_text().count("<details") == expected_explanation_count

    service.refresh_embedding_service()
    service.refresh_scoring_service()
    with pytest.raises(NotFoundError):
        service.get_embedding(node_id, "card", None)
    neighbors = service.find_similar_nodes("c1", "card", None, 100, None)["similar"]
    assert node_id not in [neighbor["id"] for neighbor in neighbors]
    payment = Transaction(("card", node_id), "PAID", ("merchant", "m6"), 5.0, 1_710_200_000_000, {})
    assert service.score_subject(payment, [], None, True)["new"] == [node_id]
    payment = payment._replace(source=("card", "c1"))
    assert node_id not in str(service.score_subject(payment, [], None, True))


def draw_released_folds(_, is_fraud, fold_count, rng):
    """Return the folds of a study without encoding.json, for 100 labelled accounts and then one other node."""
    folds = np.zeros(len(is_fraud), int)
    folds[np.lexsort((rng.random(100), is_fraud[:100]))] = np.arange(100) % fold_count
    return folds


def test_cross_validated_study_gives_the_same_scores_after_erasure(tmp_path, monkeypatch):
    """The folds and input widths must not change, although a99 has the only town Ely and the only edge of one type."""
    monkeypatch.setattr("graphsage_dist.fraud.experiment.assign_folds", draw_released_folds)
    rng = np.random.default_rng(0)
    account_ids = [f"a{index}" for index in range(100)]
    endpoints = [(source_id, f"a{rng.integers(99)}") for source_id in account_ids[:99] * 3] + [("a99", "z77")]
    rows = [(source_id, target_id, 5, index / 10) for index, (source_id, target_id) in enumerate(reversed(endpoints))]
    attributes = pa.table(
        {"id": account_ids, "type": ["a"] * 100, "is_fraud": np.arange(100) < 30, "town": ["York"] * 99 + ["Ely"]}
    )
    config = create_workspace(
        tmp_path,
        build_payment_table(*rows),
        attributes,
        features=FeaturesConfig(attributes=("town",)),
        fraud=FraudConfig(
            max_steps=2, num_neighbors=(3, 2), hidden=8, explained=1, property=None, folds="random", model="gnn"
        ),
        train=FAST_TRAINING,
    )
    study_directory = Path(pipeline.fraud(config)["folder"])
    config_without_encoding = replace(config, workspace=str(tmp_path / "without-encoding"))
    ignore_encoding_files = shutil.ignore_patterns("encoding.json", "folds.npy")
    shutil.copytree(config.workspace, config_without_encoding.workspace, symlinks=True, ignore=ignore_encoding_files)

    scored_ids = account_ids[:99:3]
    expected_scores = score_accounts(config, scored_ids)
    assert len(set(expected_scores)) > 5
    flows = np.load(study_directory / "flows.npy")
    erased_index = pipeline.open_snapshot(config).read_nodes("a")["id"].to_pylist().index("a99")
    for workspace_config in (config, config_without_encoding):
        erase_and_verify(workspace_config, "a99", "a")
        assert find_files_containing(workspace_config.workspace, "Ely") == set()
        assert score_accounts(workspace_config, scored_ids) == pytest.approx(expected_scores)
    np.testing.assert_array_equal(np.load(study_directory / "flows.npy"), np.delete(flows, erased_index, axis=0))
    assert pipeline.fraud(config)["study"] != study_directory.name
