"""The `train` and `embed` commands on a snapshot, in one process."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import build_payment_table, write_test_snapshot
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from graphsage_dist import pipeline
from graphsage_dist.config import ClusterConfig, Config, TrainConfig
from graphsage_dist.config.compose import compose_settings
from graphsage_dist.embeddings.search import find_nearest_neighbors
from graphsage_dist.embeddings.table import Embeddings
from graphsage_dist.errors import InputError
from graphsage_dist.inference.sage_model import GraphSageModel
from graphsage_dist.training.checkpoints import MetricsHistoryCallback
from graphsage_dist.utils.files import update_symlink
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.versioned_json import read_json

SHORT_TRAINING = TrainConfig(max_steps=50, validate_every=20, batch_size=64, negatives=32)


def prepare_workspace(directory, rows, attributes=None, **settings):
    """Return a config whose workspace has the transactions `rows` as its latest snapshot."""
    update_symlink(
        directory / "snapshots/latest", write_test_snapshot(directory / "snapshots", rows, attributes).directory
    )
    defaults = {"workspace": str(directory), "train": SHORT_TRAINING, "cluster": ClusterConfig(device="cpu")}
    return Config(**defaults | settings)


def compute_embeddings(config):
    return Embeddings.read(Path(pipeline.embed(config)["embeddings"]))


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_unsupervised_embeddings_recover_node_type_region_and_product(tmp_path, bank, bank_transactions, device):
    config = prepare_workspace(
        tmp_path,
        bank_transactions,
        train=TrainConfig(max_steps=200, batch_size=256),
        cluster=ClusterConfig(device=device),
    )
    result = pipeline.train(config)
    embeddings = compute_embeddings(config)
    assert result["auc"] > 0.65
    assert result["recall_at_100"] > result["recall_chance"] + 0.1
    assert result["score"] == pytest.approx((result["auc"] + result["auc_uniform"]) / 2 + result["recall_at_100"])
    estimate = read_json(tmp_path / "runs/latest/metrics.json")["history"][-1]["recall_at_100"]
    assert estimate == pytest.approx(result["recall_at_100"], abs=0.1)
    assert len(result["edge_types"]) == 7
    assert all(metrics["gap"] > 0.1 for metrics in result["edge_types"].values())
    (tmp_path / "runs/latest/embeddings.parquet").unlink()
    np.testing.assert_array_equal(embeddings.vectors, compute_embeddings(config).vectors)

    ground_truth = bank.attributes().to_pandas().set_index("id").loc[embeddings.nodes["id"].to_pylist()]
    _, rows = find_nearest_neighbors(embeddings.vectors, np.arange(len(ground_truth)), 10)
    assert (ground_truth.type.to_numpy()[rows] == ground_truth.type.to_numpy()[:, None]).mean() > 0.9
    is_core = (ground_truth.type == "core").to_numpy()
    _, rows = find_nearest_neighbors(embeddings.vectors[is_core], np.arange(is_core.sum()), 10)
    for name in ("region", "product"):
        values = ground_truth[name].to_numpy()[is_core]
        assert (values[rows] == values[:, None]).mean() > 0.8


def test_tensorboard_reads_loss_and_auc_curves(tmp_path, bank_transactions):
    pipeline.train(prepare_workspace(tmp_path, bank_transactions))
    curves = EventAccumulator(str(tmp_path / "runs/latest/tensorboard")).Reload()
    first, _, last = (event.value for event in curves.Scalars("loss"))
    assert last < first
    assert len(curves.Scalars("auc")) == 3


@pytest.mark.parametrize("is_collapsed", [True, False])
def test_train_warns_only_if_recall_is_at_chance(tmp_path, bank_transactions, monkeypatch, is_collapsed):
    if is_collapsed:
        monkeypatch.setattr(
            GraphSageModel, "compose_vectors", lambda _, view, __: np.ones((sum(view.topology.node_counts), 1))
        )
    monkeypatch.setattr(log, "warning", Mock())
    pipeline.train(prepare_workspace(tmp_path, bank_transactions))
    assert ("no better than chance" in str(log.warning.call_args_list)) == is_collapsed


def test_resumed_run_matches_uninterrupted_run(tmp_path, bank_transactions, monkeypatch):
    uninterrupted_config = prepare_workspace(tmp_path / "1", bank_transactions)
    interrupted_config = prepare_workspace(tmp_path / "2", bank_transactions)
    pipeline.train(uninterrupted_config)

    def interrupt_step_33(_, trainer, *__):
        if trainer.global_step == 33:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MetricsHistoryCallback, "on_train_batch_end", interrupt_step_33)
        pipeline.train(interrupted_config)
    [run_directory] = (tmp_path / "2/runs").glob("2*")
    assert pipeline.train(interrupted_config)["run"] == run_directory.name
    np.testing.assert_array_equal(
        compute_embeddings(interrupted_config).vectors, compute_embeddings(uninterrupted_config).vectors
    )
    assert [entry["step"] for entry in read_json(run_directory / "metrics.json")["history"]] == [20, 40, 50]


@pytest.mark.parametrize(
    "train", [SHORT_TRAINING, replace(SHORT_TRAINING, max_steps=500, validate_every=10, patience=1, lr=1e-7)]
)
def test_run_that_crashes_after_last_step_resumes_to_identical_result(tmp_path, bank_transactions, monkeypatch, train):
    config = prepare_workspace(tmp_path, bank_transactions[:5000], train=train)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("graphsage_dist.training.fit.save_tensors", None)
        pipeline.train(config)
    [run_directory] = (tmp_path / "runs").glob("2*")
    assert pipeline.train(config)["run"] == run_directory.name
    assert pipeline.repeat(config)["identical"]


def test_training_stops_early_when_validation_score_does_not_improve(tmp_path, bank_transactions):
    config = prepare_workspace(
        tmp_path, bank_transactions, train=replace(SHORT_TRAINING, max_steps=500, validate_every=2, patience=2, lr=1e-8)
    )
    assert pipeline.train(config)["steps"] == 6


def test_saved_model_embeds_later_snapshot_in_new_run(tmp_path, bank_transactions):
    config = prepare_workspace(tmp_path, bank_transactions.slice(0, 12_000))
    trained_run_name = pipeline.train(config)["run"]
    before = compute_embeddings(config)
    after = compute_embeddings(prepare_workspace(tmp_path, bank_transactions))
    assert len(after.nodes) > len(before.nodes)
    assert (tmp_path / "runs/latest").resolve().name != trained_run_name
    np.testing.assert_array_equal(
        Embeddings.read(tmp_path / "runs" / trained_run_name / "embeddings.parquet").vectors, before.vectors
    )
    shared_rows = [after.find_row(node, None) for node in before.nodes["id"].to_pylist()]
    assert np.median((before.vectors * after.vectors[shared_rows]).sum(1)) > 0.7

    cards = bank_transactions.filter(np.array(bank_transactions["channel"]) == "card")
    assert set(compute_embeddings(prepare_workspace(tmp_path, cards)).nodes["type"].to_pylist()) == {"core", "merchant"}
    with pytest.raises(InputError, match="never saw"):
        compute_embeddings(prepare_workspace(tmp_path, build_payment_table(("a1", "b1", 1, 0))))


@pytest.mark.parametrize(
    "overrides",
    [
        ["experiment=natwest"],
        ["model=gat", "model.num_neighbors=[4,3]"],
        ["features=totals", "features.attributes=[region,device]"],
    ],
    ids=lambda overrides: overrides[0],
)
def test_presets_reduce_loss_and_separate_linked_pairs(tmp_path, bank, bank_transactions, overrides):
    short_overrides = ["train.max_steps=60", "train.validate_every=30", "train.batch_size=64", "train.negatives=20"]
    preset = compose_settings([*overrides, *short_overrides, "model.hidden=64"]).config
    config = prepare_workspace(
        tmp_path, bank_transactions, bank.attributes(), features=preset.features, model=preset.model, train=preset.train
    )
    assert pipeline.train(config)["edge_types"]["core-PAID->merchant"]["gap"] > 0
    first, last = read_json(tmp_path / "runs/latest/metrics.json")["history"]
    assert last["loss"] < first["loss"]
    assert compute_embeddings(config).vectors.shape[1] == 32


@pytest.mark.parametrize(
    "rows",
    [
        [("a1", "a2", 1, 0)],
        [("a1", "a2", 0, 0), ("a3", "a3", 5, 0), ("b1", "b1", 5, 0)],
        [("a1", "a2", 1, 0), ("a2", "a3", 1, 0), ("a1", "a3", 1, 9), ("a1", "b1", 1, 9)],
        [(f"a{index}", "m1", 1, index) for index in range(100)],
    ],
    ids=["one edge", "isolated nodes", "a type that arrives late", "a star"],
)
def test_minimal_graphs_get_unit_vectors(tmp_path, rows):
    config = prepare_workspace(tmp_path, build_payment_table(*rows))
    pipeline.train(config)
    vectors = compute_embeddings(config).vectors
    assert len(vectors) == len({node for row in rows for node in row[:2]})
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-5)


def test_training_needs_neither_ray_hydra_nor_neo4j(tmp_path, bank_transactions):
    prepare_workspace(tmp_path, bank_transactions)
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["ray", "hydra", "omegaconf", "neo4j", "tensorboardX"]))
from graphsage_dist import pipeline
from graphsage_dist.config import Config, TrainConfig
config = Config(workspace={str(tmp_path)!r}, train=TrainConfig(max_steps=2, validation_share=0))
pipeline.train(config)
pipeline.embed(config)"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert (tmp_path / "runs/latest/embeddings.parquet").exists()
