"""The files, JSON fields and weight names of trained models, and the weights of one short training run."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from conftest import write_test_snapshot
from golden_inputs import MODEL, TRAIN, build_config, build_snapshot, link_latest_snapshot
from golden_values import (
    assert_matches_expected,
    list_file_names,
    list_key_paths,
    load_expected,
    read_json_file,
    replace_floats,
)
from graphsage_dist.loaders.synthetic import SyntheticBank

from graphsage_dist import pipeline
from graphsage_dist.config import FeaturesConfig, FraudConfig, ModelConfig
from graphsage_dist.fraud.experiment import FraudExperiment
from graphsage_dist.inference.registry import read_model
from graphsage_dist.sweeps.space import Space
from graphsage_dist.sweeps.sweep import sweep
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import RunSettings

MODEL_CONFIGS = {
    "sage": MODEL,
    "gat": replace(MODEL, conv={"_target_": "torch_geometric.nn.GATConv", "add_self_loops": False}),
    "deeptrax": ModelConfig(method="deeptrax", dimensions=8, behaviour_dimensions=0, walks=2, walk_length=4),
}
# The absolute tolerance of a weight tensor's norm and projection, and of a vector's coordinate.
TOLERANCE = 1e-3
LOCAL_SKETCH_TOLERANCE = 0.03  # its 14 rounds in bfloat16 can round differently on another processor


@pytest.fixture(autouse=True)
def use_one_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def read_weight_shapes(path):
    return {name: list(tensor.shape) for name, tensor in torch.load(path).items()}


def describe_checkpoint(path):
    """Return the names by which Lightning restores the modules and callbacks, without the callbacks' arguments."""
    checkpoint = torch.load(path)
    return {
        "modules": sorted({".".join(name.split(".")[:2]) for name in checkpoint["state_dict"]}),
        "callbacks": sorted(name.partition("{")[0] for name in checkpoint["callbacks"]),
        "history": list_key_paths(checkpoint["callbacks"]["History"]),
    }


def summarize_tensor(tensor):
    """Return the norm, and the dot product with a fixed vector, which also depends on the order of the elements."""
    values = tensor.double().flatten().numpy()
    return [round(float(np.linalg.norm(values)), 6), round(float(values @ np.cos(np.arange(len(values)))), 6)]


@pytest.mark.parametrize("model_name", MODEL_CONFIGS)
def test_run_has_the_recorded_files_fields_and_weight_names(tmp_path, model_name):
    config = build_config(tmp_path, model=MODEL_CONFIGS[model_name])
    link_latest_snapshot(config, build_snapshot(tmp_path / "snapshots"))
    train_summary, embed_summary = pipeline.train(config), pipeline.embed(config)
    run_directory = tmp_path / "runs" / train_summary["run"]
    model_text = (run_directory / "model.json").read_text()
    actual = {
        "files": list_file_names(run_directory, "**/*"),
        "train_summary": list(train_summary),
        "embed_summary": list(embed_summary),
        "model.json": list_key_paths(read_json_file(run_directory / "model.json")),
        "config.json": list(read_json_file(run_directory / "config.json")),
        "metrics.json": list(read_json_file(run_directory / "metrics.json")),
        "schema": read_json_file(run_directory / "model.json")["schema"],
        **{path.name: pq.read_schema(path).names for path in sorted(run_directory.glob("*.parquet"))},
    }
    if model_name != "deeptrax":
        actual["weights.pt"] = read_weight_shapes(run_directory / "weights.pt")
        actual["checkpoint"] = describe_checkpoint(run_directory / "checkpoints/last.ckpt")
        read_model(run_directory).write()
        assert (run_directory / "model.json").read_text() == model_text
    assert_matches_expected(f"run_{model_name}", actual)


def test_fraud_study_has_the_recorded_name_files_fields_and_weight_names(tmp_path):
    fraud = FraudConfig(delay_days=3, num_neighbors=(3, 2), hidden=4, max_steps=51, batch_size=8, explained=1)
    snapshot = build_snapshot(tmp_path / "snapshots")
    config = build_config(tmp_path, fraud=fraud)
    study = FraudExperiment(snapshot, config.fraud, RunSettings.from_config(config))
    directory = tmp_path / "fraud" / study.name
    study.run(directory, Workspace.from_config(config), config.graph)
    result, scorer = read_json_file(directory / "fraud.json"), read_json_file(directory / "split-0/scorer.json")
    [events_directory] = (snapshot.directory / "views").glob("events-*")
    assert_matches_expected(
        "fraud",
        {
            "directory": study.name,
            "files": list_file_names(directory, "**/*"),
            "event_files": list_file_names(events_directory, "**/*"),
            "fraud.json": list(result),
            "model_metrics": list(result["models"]["tabular"]),
            "explanation": list(result["explanations"][0]),
            "encoding.json": replace_floats(read_json_file(directory / "encoding.json")),
            "scorer.json": list(scorer),
            "classifier_dimensions": scorer["shape"],
            "alerts.csv": (directory / "alerts.csv").read_text().splitlines()[0],
            "weights.pt": read_weight_shapes(directory / "split-0/gnn-0/weights.pt"),
            "checkpoint": describe_checkpoint(directory / "split-0/gnn-0/checkpoints/last.ckpt"),
        },
    )


def test_sweep_has_the_recorded_resume_key_and_columns(tmp_path):
    link_latest_snapshot(build_config(tmp_path), build_snapshot(tmp_path / "snapshots"))
    overrides = ["cluster.engine=local", "cluster.device=cpu", "train.max_steps=2", "train.batch_size=16"]
    sweep(Space.of([f"workspace={tmp_path}", *overrides, "model.hidden=4,8"]))
    [trials_path] = (tmp_path / "sweeps").glob("*/trials.csv")
    assert_matches_expected(
        "sweep",
        {
            "config.json": read_json_file(trials_path.with_name("config.json")),
            "trials.csv": trials_path.read_text().splitlines()[0],
        },
    )


@pytest.mark.parametrize(
    ("record_name", "has_flows", "model_settings"),
    [
        ("training", False, {"local_share": 0.0, "activity_share": 0.0, "type_encoding": "circle"}),
        ("training_all_parts", True, {"local_share": 0.3, "dimensions": 16, "behaviour_dimensions": 8}),
    ],
)
def test_short_training_run_gives_the_recorded_weights_and_embeddings(tmp_path, record_name, has_flows, model_settings):
    bank = SyntheticBank(nodes=500, regions=2)
    transactions = pa.concat_tables(batch for batch, _ in bank.transactions())
    config = build_config(
        tmp_path,
        # More rounds would amplify bfloat16 rounding.
        features=FeaturesConfig(sketch_width=16, sketch_rounds=1, flows=has_flows),
        model=replace(MODEL, hidden=16, **model_settings),
        train=replace(TRAIN, max_steps=30, batch_size=64, validate_every=10, averaging=0.5),
    )
    link_latest_snapshot(config, write_test_snapshot(tmp_path / "snapshots", transactions))
    pipeline.train(config)
    embeddings_path = Path(pipeline.embed(config)["embeddings"])
    weights = torch.load(embeddings_path.with_name("weights.pt"))
    history = read_json_file(embeddings_path.with_name("training.json"))["history"]
    actual = {name: summarize_tensor(tensor) for name, tensor in weights.items()}
    actual["losses"] = [entry["loss"] for entry in history]
    for node in pq.read_table(embeddings_path).to_pylist()[::100]:
        actual[f"embedding of {node['type']} {node['id']}"] = [round(value, 6) for value in node["embedding"]]
    expected = load_expected(record_name, actual)
    tolerance = LOCAL_SKETCH_TOLERANCE if config.model.local_share else TOLERANCE
    assert actual == {name: pytest.approx(values, abs=tolerance) for name, values in expected.items()}
