"""Unsupervised embeddings and flow features that use no transaction from after an example's decision time."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from graphsage_dist.features.flows.table import build_flow_features
from graphsage_dist.fraud.default_budgets import limit_default_steps
from graphsage_dist.fraud.event_graph import EventGraph
from graphsage_dist.fraud.study_files import EMBEDDING_RUN_DIRECTORY, EMBEDDINGS_FILE, FLOWS_FILE
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.graph.writer import GraphData, write_snapshot
from graphsage_dist.inference.sage_model import GraphSageModel
from graphsage_dist.training.train_model import train_model
from graphsage_dist.utils.cache_keys import compute_cache_key
from graphsage_dist.utils.device import select_local_device
from graphsage_dist.utils.files import atomic_write, build_directory_once
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.versioned_json import FORMAT_VERSION
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import Run, RunSettings, RunStage


def compute_point_in_time_features(
    event_graph: EventGraph,
    roots: np.ndarray,
    cutoffs: np.ndarray,
    settings: RunSettings,
    workspace: Workspace,
    study_directory: Path,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the embeddings and the flow features of `roots`, from the graph before each example's time in `cutoffs`.

    `roots` has each example's node indices: an account, or a payment's endpoints. Both results are (examples, roots,
    width), with NaN for a node that first appears after the cutoff. The second is None without `features.flows`.
    One model, trained on the graph before the earliest cutoff, is used throughout. The values of all nodes at the last
    cutoff are saved in `study_directory` for serving.
    """
    run = Run(study_directory / EMBEDDING_RUN_DIRECTORY)
    if not run.has_completed(RunStage.TRAINED):
        _train_before_cutoff(event_graph, int(cutoffs.min()), settings, workspace, run)
    compute_functions = _load_feature_functions(event_graph, settings, study_directory, settings.features.flows)

    def gather_root_values(file_name: str) -> np.ndarray:
        root_values = None
        for cutoff in np.unique(cutoffs).tolist():
            node_values = compute_functions[file_name](cutoff)
            if root_values is None:
                root_values = np.empty((*roots.shape, node_values.shape[1]), np.float32)
            has_cutoff = cutoffs == cutoff
            root_values[has_cutoff] = node_values[roots[has_cutoff]]
        with atomic_write(study_directory / file_name) as temporary_path:
            np.save(temporary_path, node_values)
        assert root_values is not None
        return root_values

    return gather_root_values(EMBEDDINGS_FILE), gather_root_values(FLOWS_FILE) if settings.features.flows else None


def cache_final_features(event_graph: EventGraph, settings: RunSettings, study_directory: Path) -> Path:
    """Return a directory with the study's node arrays, recomputed at the end of `event_graph` by its stored model.

    Only the `model` and the `cluster` of `settings` are used, to allow a custom convolution and to select a device.
    """
    snapshot = event_graph.snapshot

    def write_arrays(directory: Path) -> None:
        log.info("  computing the embeddings and money flows at the end of the data")
        has_flows = (study_directory / FLOWS_FILE).exists()
        for file_name, compute in _load_feature_functions(event_graph, settings, study_directory, has_flows).items():
            np.save(directory / file_name, compute(max(event_graph.latest_time, 0) + 1))

    cache_key = compute_cache_key(FORMAT_VERSION, study_directory.name, snapshot.erased_node_count)
    return build_directory_once(snapshot.directory / "views" / f"fraud-{cache_key}", write_arrays)


def _load_feature_functions(
    event_graph: EventGraph, settings: RunSettings, study_directory: Path, has_flows: bool
) -> dict[str, Callable[[int], np.ndarray]]:
    """Return, by file name, the functions from a cutoff to the (nodes, width) values, with NaN for later nodes."""
    model = GraphSageModel.read(study_directory / EMBEDDING_RUN_DIRECTORY)
    model.config.check_convolution_is_trusted(settings.model)
    snapshot = event_graph.snapshot
    offsets = [event_graph.node_offsets[snapshot.schema.node_types.index(name)] for name in model.schema.node_types]

    def compute_node_values(compute: Callable[[SnapshotView], np.ndarray], cutoff: int) -> np.ndarray:
        """`compute` returns the (nodes, width) values of a view's nodes, ordered by type."""
        view = SnapshotView(snapshot, cutoff, model.schema)
        view_values = compute(view)
        node_values = np.full((event_graph.node_count, view_values.shape[1]), np.nan, np.float32)
        nodes_by_type = [offset + view.get_node_indices(type_index) for type_index, offset in enumerate(offsets)]
        node_values[np.concatenate(nodes_by_type)] = view_values
        return node_values

    compute_vectors = partial(model.compute_vectors, device=select_local_device(settings.cluster))
    functions: dict[str, Callable[[int], np.ndarray]] = {EMBEDDINGS_FILE: partial(compute_node_values, compute_vectors)}
    if has_flows:
        functions[FLOWS_FILE] = partial(compute_node_values, lambda view: np.vstack(build_flow_features(view)))
    return functions


def _train_before_cutoff(
    event_graph: EventGraph, cutoff: int, settings: RunSettings, workspace: Workspace, run: Run
) -> None:
    """Train `run` on a new snapshot of the transactions before `cutoff`, ignoring `features.transactions`."""
    run.directory.mkdir(exist_ok=True)
    log.info("  training embeddings on the transactions before the first example")
    settings = replace(settings, features=replace(settings.features, transactions=()))
    graph_data = _select_graph_before(event_graph, cutoff, settings.features.attributes)
    early_snapshot = write_snapshot(workspace.snapshots, graph_data)
    del graph_data  # frees the copied transactions before training
    train_model(early_snapshot, limit_default_steps(early_snapshot, settings), run, workspace)


def _select_graph_before(event_graph: EventGraph, cutoff: int, attribute_names: tuple[str, ...]) -> GraphData:
    is_early = event_graph.transactions.time < cutoff
    chunks = []
    for edge_type_index, edge_type in enumerate(event_graph.snapshot.schema.edge_types):
        transactions = event_graph.transactions.take(is_early & (event_graph.edge_type_indices == edge_type_index))
        if len(transactions.time):
            chunks.append((edge_type.relationship, transactions))
    return GraphData(event_graph.read_nodes(["id", "type", *attribute_names]), lambda: iter(chunks))
