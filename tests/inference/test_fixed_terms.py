"""The untrained terms of an embedding: the local sketch, the activity and the flow coordinates."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from conftest import write_test_snapshot

from graphsage_dist.config import Config, FeaturesConfig, ModelConfig, TrainConfig, from_json
from graphsage_dist.features.aggregates import build_aggregates
from graphsage_dist.features.flows.table import build_flow_features
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.inference.fixed_terms import (
    append_coordinates,
    compute_activity,
    compute_flow_coordinates,
    compute_unvalidated_local_share,
    mix_local_sketch,
    select_local_share,
)
from graphsage_dist.inference.registry import read_model
from graphsage_dist.training.train_model import train_model
from graphsage_dist.utils.device import CPU
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import Run, RunSettings

COMMUNITY_SIZE = 40
REGION_SIZE = 50 * COMMUNITY_SIZE
DAY_SECONDS = 86_400


def build_payments(sources, targets, seconds):
    account_types = pa.repeat("account", len(sources))
    return pa.table(
        {
            "source": pa.array(sources).cast(pa.string()),
            "source_type": account_types,
            "target": pa.array(targets).cast(pa.string()),
            "target_type": account_types,
            "amount": np.random.default_rng(0).lognormal(3, 1, len(sources)).round(2),
            "timestamp": pa.array(seconds, pa.timestamp("s")),
        }
    )


def write_community_snapshot(directory, node_count):
    """70% of the payments stay within a community, and the others within its region."""
    rng = np.random.default_rng(0)
    sources = rng.integers(node_count, size=8 * node_count)
    group_sizes = np.where(rng.random(len(sources)) < 0.7, COMMUNITY_SIZE, REGION_SIZE)
    targets = sources // group_sizes * group_sizes + rng.integers(group_sizes)
    seconds = 1_700_000_000 + rng.integers(365 * DAY_SECONDS, size=len(sources))
    return write_test_snapshot(directory, build_payments(sources, targets, seconds))


def train_run(snapshot, workspace_directory, name, **sections):
    config = Config(workspace=str(workspace_directory), **sections)
    workspace = Workspace.from_config(config)
    run = Run(workspace.runs / name)
    run.directory.mkdir(parents=True)
    train_model(snapshot, RunSettings.from_config(config), run, workspace)
    return run


def measure_precision(snapshot, vectors, group_size):
    """Return the fraction of the 10 nearest neighbors that are in a node's own group."""
    groups = snapshot.read_nodes("account")["id"].cast(pa.int64()).to_numpy() // group_size
    vectors = torch.tensor(vectors)
    nearest = (vectors[:300] @ vectors.T).topk(11).indices[:, 1:].numpy()
    return (groups[nearest] == groups[:300, None]).mean()


@pytest.mark.parametrize("validation_share", [0.05, 0])
def test_default_model_keeps_communities_that_graphsage_alone_merges(tmp_path, validation_share):
    snapshot = write_community_snapshot(tmp_path / "snapshots", 60_000)
    train = TrainConfig(max_steps=100, batch_size=256, validation_share=validation_share)
    run = train_run(snapshot, tmp_path / "workspace", "default", train=train)
    model = read_model(run.directory)
    view = SnapshotView(snapshot)
    assert model.local_share == run.read_metrics()["local_share"] > 0
    trained_parts = model.compute_trained_parts(view, CPU)
    vectors = model.compose_vectors(view, trained_parts)
    vectors_without_sketch = replace(model, local_share=0).compose_vectors(view, trained_parts)
    assert measure_precision(snapshot, vectors, COMMUNITY_SIZE) > 0.85
    assert measure_precision(snapshot, vectors, REGION_SIZE) > 0.98
    assert measure_precision(snapshot, vectors_without_sketch, COMMUNITY_SIZE) < 0.6


@pytest.mark.parametrize(
    ("scores", "expected_share"),
    [((1.0, 0.9, 2.0), 0), ((1.0, 1.001, 1.002), 0), ((1.0, 1.2, 1.2), 0.3), ((1.0, 1.2, 1.3), 0.6)],
)
def test_local_share_rises_only_while_the_score_clearly_improves(scores, expected_share):
    assert select_local_share(dict(zip((0, 0.3, 0.6), scores, strict=True)).get) == expected_share


def test_unvalidated_local_share_grows_with_the_graph():
    assert [compute_unvalidated_local_share(count) for count in (1000, 25_000, 10**7)] == [0, 0.3, 0.6]


@pytest.mark.parametrize("width", [2, 16, 40])
def test_mixing_keeps_the_length_of_the_structural_part_at_any_width(width):
    structural = 0.9 * F.normalize(torch.randn(5, width))
    sketch = np.random.default_rng(0).normal(size=(5, 16)).astype(np.float32)
    sketch[0] = 0  # an isolated node
    mixed = mix_local_sketch(structural, sketch, 0.6)
    torch.testing.assert_close(mixed.norm(dim=1), torch.full((5,), 0.9))
    torch.testing.assert_close(mixed[0], structural[0])
    assert not torch.allclose(mixed[1:], structural[1:])


def test_activity_rises_with_recency_and_with_counterparties(tmp_path):
    sources = ["dormant", "recent", "busy", "busy", "busy"]
    seconds = 1_700_000_000 + DAY_SECONDS * np.array([0, 10, 10, 10, 10])
    snapshot = write_test_snapshot(tmp_path, build_payments(sources, list("abcde"), seconds))
    [aggregates] = build_aggregates(SnapshotView(snapshot))
    activity = dict(zip(snapshot.read_nodes("account")["id"].to_pylist(), compute_activity(aggregates), strict=True))
    assert [activity[name] for name in ("dormant", "recent", "busy")] == pytest.approx([np.exp(-3) / 4, 1 / 4, 1 / 2])


def test_flow_coordinates_separate_a_cycle_from_a_single_payment(tmp_path):
    snapshot = write_test_snapshot(tmp_path, build_payments(list("abcx"), list("bcay"), [1_700_000_000] * 4))
    [flow_features] = build_flow_features(SnapshotView(snapshot))
    coordinates = dict(
        zip(snapshot.read_nodes("account")["id"].to_pylist(), compute_flow_coordinates(flow_features), strict=True)
    )
    assert all((coordinates[name] > 0).all() for name in "abc")
    assert not any(coordinates[name].any() for name in "xy")


def test_appended_coordinate_keeps_unit_length():
    embeddings = append_coordinates(torch.tensor([[3.0, 4.0], [0.0, 1.0]]), np.array([[0.0], [0.6]]))
    torch.testing.assert_close(embeddings, torch.tensor([[0.6, 0.8, 0.0], [0.0, 0.8, 0.6]]))


def test_stored_settings_without_the_newer_keys_keep_their_meaning():
    model = from_json(ModelConfig, {"hidden": 64})
    assert (model.local_share, model.activity_share, model.type_encoding) == (0, 0, "circle")
    assert not from_json(FeaturesConfig, {}).flows
