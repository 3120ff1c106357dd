"""Train GraphSAGE or DeepTrax on a snapshot, and write it to a run with its metrics."""

import textwrap
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from graphsage_dist.config import ClusterConfig, FeaturesConfig, ModelConfig
from graphsage_dist.deeptrax.fit import fit_deeptrax
from graphsage_dist.deeptrax.model import DeepTrax
from graphsage_dist.embeddings.alignment import MAX_ALIGNMENT_ROWS, fit_rotation
from graphsage_dist.embeddings.table import Embeddings, find_node_rows
from graphsage_dist.errors import InputError
from graphsage_dist.features.node_features import (
    build_raw_features,
    build_training_tables,
    fit_feature_scaler,
    read_node_columns,
)
from graphsage_dist.graph.schema import ALL_PAIRS, VALIDATION_PAIRS
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.graph.view import SnapshotView, build_training_view
from graphsage_dist.inference.fixed_terms import compute_unvalidated_local_share, select_local_share
from graphsage_dist.inference.registry import check_edge_types, read_model
from graphsage_dist.inference.sage_model import GraphSageModel
from graphsage_dist.models.encoder import build_convolution
from graphsage_dist.sampling.files import GraphFiles
from graphsage_dist.training.fit import TrainingJob
from graphsage_dist.training.launch import create_ray_session_if_needed, launch_training
from graphsage_dist.training.link_prediction_task import LinkPredictionTask
from graphsage_dist.utils.device import select_local_device, select_training_dtype
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.utils.packages import get_package_versions
from graphsage_dist.utils.time import format_iso_timestamp
from graphsage_dist.utils.versioned_json import read_json, write_json
from graphsage_dist.workspace.run import Run, RunFile, RunSettings, RunStage

MIN_VALIDATION_PAIRS = 200  # with fewer, the AUC is too noisy to compare runs
MAX_LOGGED_CHARACTERS = 80
# Computing features and embeddings needs much memory, so the parallel trials of a sweep do it one at a time.
_full_graph_lock = threading.Lock()


class RunStore(Protocol):
    """What training needs of a workspace: earlier runs, and the storage that it shares with other machines."""

    def get_run(self, name: str) -> Run:
        """Return a run by name, with its files downloaded."""

    def get_storage_directory(self, directory: Path, /) -> StorageDirectory:
        """Return the storage's directory for a local one."""

    def upload_directory(self, directory: Path, /) -> StorageDirectory:
        """Upload a local directory, and return the storage's directory."""

    def download_directory(self, directory: Path, /) -> Path:
        """Download the storage's files into a local directory, and return that directory."""


def check_training_settings(model: ModelConfig, cluster: ClusterConfig) -> None:
    """Raise InputError if this machine lacks the devices for `cluster`, or if `model.conv` is not a usable layer."""
    select_local_device(cluster)
    create_ray_session_if_needed(cluster)
    build_convolution(model, 3, model.hidden)  # only a check, so the input width is arbitrary


def log_selected_features(snapshot: Snapshot, features: FeaturesConfig, model: ModelConfig) -> None:
    """Log the selected features, and the snapshot's columns that `features` does not select.

    `train` does not reuse the `features` settings of earlier commands, so this reveals one that the user omitted.
    """
    selected_names = [name for names in snapshot.select_feature_columns(features) for name in names]
    candidate_names = [name for name in snapshot.attributes + snapshot.columns if name not in snapshot.labels]
    unselected_names = [name for name in candidate_names if name not in selected_names]
    if unselected_names and model.method == "sage":
        builtin_names = ["totals", "money flows"] if features.flows else ["totals"]
        log.info(
            "  features: %s. Not in features.attributes or features.transactions: %s",
            textwrap.shorten(", ".join([*builtin_names, *selected_names]), MAX_LOGGED_CHARACTERS),
            textwrap.shorten(", ".join(unselected_names), MAX_LOGGED_CHARACTERS),
        )


def train_model(snapshot: Snapshot, settings: RunSettings, run: Run, store: RunStore) -> None:
    """Train the model that `settings` describe on `snapshot`, and write it and its metrics to `run`."""
    previous_model = None
    if settings.train.previous:
        previous_model = _read_previous_model(store.get_run(settings.train.previous), snapshot, settings)
    if settings.model.method == "deeptrax":
        assert previous_model is None or isinstance(previous_model, DeepTrax)
        metrics = fit_deeptrax(
            snapshot, settings.model, settings.seed, run.directory, previous_model, is_warm_start=settings.train.warm
        )
    else:
        assert previous_model is None or isinstance(previous_model, GraphSageModel)
        metrics = _fit_sage(snapshot, settings, run, store, previous_model)
    metrics |= {"snapshot": snapshot.fingerprint, "versions": get_package_versions()}
    write_json(run.get_path(RunFile.METRICS), metrics)


def _read_previous_model(previous_run: Run, snapshot: Snapshot, settings: RunSettings) -> GraphSageModel | DeepTrax:
    """Return the model of `train.previous`. Raise InputError if the new model cannot share its embedding space."""
    name = previous_run.name
    if not previous_run.has_completed(RunStage.EMBEDDED):
        raise InputError(f"train.previous={name} has no vectors. Run `embed run={name}`.")
    model = read_model(previous_run.directory)
    assert isinstance(model, GraphSageModel | DeepTrax)
    if model.config.method != settings.model.method or model.config.dimensions != settings.model.dimensions:
        raise InputError(f"train.previous={name} has another model.method or model.dimensions.")
    if settings.train.warm:
        check_edge_types(model, snapshot)
        has_other_features = isinstance(model, GraphSageModel) and model.features != settings.features
        if has_other_features or model.config != settings.model:
            raise InputError(f"train.warm needs the features and model settings of run {name}.")
    return model


def _fit_sage(
    snapshot: Snapshot, settings: RunSettings, run: Run, store: RunStore, previous_model: GraphSageModel | None
) -> dict[str, Any]:
    """Train and evaluate GraphSAGE, write it to `run`, and return its metrics."""
    device = select_local_device(settings.cluster)
    dtype = select_training_dtype(settings.train, device)
    initial_model = previous_model if settings.train.warm else None
    with _full_graph_lock:
        schema = initial_model.schema if initial_model else None
        view = build_training_view(snapshot, settings.train.validation_share, schema)
        if not view.topology.pair_counts[ALL_PAIRS]:
            raise InputError("Every transaction is from a node to itself, so there is nothing to learn from.")
        build_raw_features(view, settings.features, device)
        scaler = initial_model.scaler if initial_model else fit_feature_scaler(view, settings.features)
        graph = GraphFiles.from_topology(
            view.topology, build_training_tables(view, settings.features, settings.model, scaler, dtype)
        )
    _warn_about_validation_pairs(view, settings.train.validation_share)

    model = GraphSageModel(run.directory, view.schema, settings.features, settings.model, scaler)
    if not run.has_completed(RunStage.OPTIMIZED):
        initial_weights = initial_model.load_weights() if initial_model else None
        task = LinkPredictionTask(model.input_dimensions, settings.model, initial_weights)
        job = TrainingJob(graph, task, settings.train, settings.seed, store.get_storage_directory(run.directory))
        launch_training(job, settings.cluster, store.upload_directory)
        store.download_directory(run.directory)

    with _full_graph_lock:
        trained_parts = model.compute_trained_parts(view, device)

        @cache
        def compute_metrics(local_share: float) -> dict[str, Any]:
            candidate_vectors = replace(model, local_share=local_share).compose_vectors(view, trained_parts)
            return model.compute_link_metrics(view, candidate_vectors)

        local_share = (
            initial_model.local_share if initial_model else _select_local_share(view, settings, compute_metrics)
        )
        link_metrics = compute_metrics(local_share)
        model = replace(model, local_share=local_share)
        if previous_model:
            vectors = model.compose_vectors(view, trained_parts)
            model = replace(model, rotation=_fit_rotation(view, vectors, Run(previous_model.run_directory)).tolist())
    model.write()
    return {
        **read_json(run.get_path(RunFile.TRAINING)),
        "dtype": str(dtype).removeprefix("torch."),
        "validation_from": None if view.cutoff is None else format_iso_timestamp(view.cutoff),
        "local_share": local_share,
        **link_metrics,
    }


def _select_local_share(
    view: SnapshotView, settings: RunSettings, compute_metrics: Callable[[float], dict[str, Any]]
) -> float:
    """Return `model.local_share`, or select its default. `compute_metrics` evaluates the model with a given share."""
    if settings.model.local_share is not None:
        return settings.model.local_share
    if not settings.features.sketch_width:
        return 0.0
    if sum(view.topology.pair_counts[VALIDATION_PAIRS].values()) < MIN_VALIDATION_PAIRS:
        return compute_unvalidated_local_share(sum(view.topology.node_counts))
    return select_local_share(lambda share: compute_metrics(share)["score"])


def _warn_about_validation_pairs(view: SnapshotView, validation_fraction: float) -> None:
    # Validation pairs are node pairs whose first transaction is in the validation period.
    pair_counts = view.topology.pair_counts[VALIDATION_PAIRS]
    if not pair_counts and validation_fraction:
        is_dated = view.snapshot.manifest["first"] != view.snapshot.manifest["last"]
        cause = "the latest transactions have no new pair of known nodes" if is_dated else "no two timestamps differ"
        log.warning("  %s, so training is not validated", cause)
    pair_count = sum(pair_counts.values())
    if 0 < pair_count < MIN_VALIDATION_PAIRS:
        log.warning("  only %d new pairs are held out, so the AUC is rough. Raise train.validation_share.", pair_count)


def _fit_rotation(view: SnapshotView, vectors: np.ndarray, previous_run: Run) -> np.ndarray:
    """Return the orthogonal matrix that best maps `vectors` of the view's nodes onto those of `previous_run`."""
    previous_embeddings = Embeddings.read(previous_run.get_path(RunFile.EMBEDDINGS))
    node_type_indices = range(len(view.schema.node_types))
    nodes = pa.concat_tables(read_node_columns(view, type_index, ["id", "type"]) for type_index in node_type_indices)
    previous_rows = find_node_rows(previous_embeddings.nodes, nodes)
    shared_rows = np.flatnonzero(previous_rows >= 0)
    shared_rows = shared_rows[:: len(shared_rows) // MAX_ALIGNMENT_ROWS + 1]
    return fit_rotation(vectors[shared_rows], previous_embeddings.vectors[previous_rows[shared_rows]])
