"""Build the model's input tables from a view (a snapshot before a cutoff time), with caches in the view's directory.

The model has a structural part, which embeds a node's position in the graph, and an optional behavior part, which
embeds how it transacts. Their inputs are made from:

- the behavior features: aggregates of a node's transactions, then flow features if `features.flows` is set, then means
  of selected transaction columns;
- the selected node attributes;
- the positional encoding, which the settings call the sketch.

The scaled features are the first two of these, in that order, standardized by a `FeatureScaler`.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from graphsage_dist.config import FeaturesConfig, ModelConfig
from graphsage_dist.features.aggregates import build_aggregates, get_aggregate_names
from graphsage_dist.features.cache import build_node_tables
from graphsage_dist.features.column_encoder import ColumnEncoder
from graphsage_dist.features.edge_column_means import get_edge_column_mean_names, iter_edge_column_means, sample_columns
from graphsage_dist.features.flows.model_inputs import get_flow_input_names
from graphsage_dist.features.flows.table import build_flow_features, select_log_features
from graphsage_dist.features.positional_encoding import PositionalEncoding
from graphsage_dist.features.scaling import FeatureScaler
from graphsage_dist.graph.columns import resolve_feature_columns
from graphsage_dist.graph.schema import AGGREGATE_FEATURE_COUNT, list_relation_indices
from graphsage_dist.graph.topology import Topology
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.utils.arrays import write_array
from graphsage_dist.utils.cache_keys import compute_cache_key
from graphsage_dist.utils.device import CPU
from graphsage_dist.utils.files import build_directory_once
from graphsage_dist.utils.hashing import hash_text_rows
from graphsage_dist.utils.tensors import NUMPY_STORAGE_DTYPES, to_array, to_tensor


class NodeInputs(NamedTuple):
    """The inputs of the model's two parts, each as one (nodes, width) float32 tensor per node type."""

    structural: Sequence[Tensor]
    behavior: Sequence[Tensor] = ()  # empty if the model has no behavior part


class RawNodeFeatures(NamedTuple):
    """The features that need no fitted scaler, each as one memory-mapped (nodes, width) array per node type."""

    aggregates: list[np.ndarray]
    positional_encodings: list[np.ndarray]


class NodeInputWidths(NamedTuple):
    """The number of input columns of each part of the model."""

    structural_width: int
    behavior_width: int


def build_raw_features(view: SnapshotView, config: FeaturesConfig, device: torch.device = CPU) -> RawNodeFeatures:
    """Return the aggregates and the positional encoding, and cache them and the flow features that `config` needs.

    The encoding is computed on `device` if it fits.
    """
    node_type_indices = range(len(view.schema.node_types))
    width = config.sketch_width

    def write_positional_encodings(directory: Path) -> None:
        node_hashes = [
            hash_text_rows(*read_node_columns(view, index, ["type", "id"]).columns) for index in node_type_indices
        ]
        topology = view.get_topology_on_device(device, 2 * width * torch.bfloat16.itemsize)  # two tables of encodings
        encoding = PositionalEncoding(topology, node_hashes, width, config.sketch_rounds)
        for index in node_type_indices:
            write_array(directory / f"{index}.npy", map(to_array, encoding.iter_chunks(index)), np.float32, width)

    aggregates = build_aggregates(view)
    if config.flows:
        build_flow_features(view)
    if not width:
        return RawNodeFeatures(aggregates, [table[:, :0] for table in aggregates])
    encodings = build_node_tables(view, f"sketch-{width}-{config.sketch_rounds}", write_positional_encodings)
    return RawNodeFeatures(aggregates, encodings)


def fit_feature_scaler(view: SnapshotView, config: FeaturesConfig) -> FeatureScaler:
    """Return a scaler that is fitted to the view's behavior features and to the attributes that `config` selects."""
    attribute_names, column_names = view.snapshot.select_feature_columns(config)
    encoders = []
    if column_names:
        sample = sample_columns(view, range(len(view.schema.edge_types)), column_names)
        encoders = [ColumnEncoder.fit(name, sample[name]) for name in column_names]
    behavior_features = build_behavior_features(view, config, encoders)
    attribute_tables = [read_node_columns(view, index, attribute_names) for index in range(len(behavior_features))]
    return FeatureScaler.fit(behavior_features, attribute_tables, encoders)


def build_behavior_features(
    view: SnapshotView, config: FeaturesConfig, encoders: Sequence[ColumnEncoder]
) -> list[np.ndarray]:
    """Return the unscaled behavior features of each node type, cached. `encoders` encode the transaction columns."""
    aggregates = build_aggregates(view)
    flow_names = get_flow_input_names(config)
    if not encoders and not flow_names:
        return aggregates

    def write_features(directory: Path) -> None:
        width = len(get_behavior_feature_names(config, encoders))
        for index, table in enumerate(aggregates):
            node_ranges = list(view.topology.iter_node_chunks(index))
            blocks: list[Iterable[np.ndarray]] = [[table[rows] for rows in node_ranges]]
            if flow_names:
                flow_features = build_flow_features(view)[index]
                blocks.append(select_log_features(flow_features[rows], flow_names) for rows in node_ranges)
            if encoders:
                blocks.append(iter_edge_column_means(view, index, encoders))
            write_array(directory / f"{index}.npy", map(np.hstack, zip(*blocks, strict=True)), np.float32, width)

    return build_node_tables(view, f"history-{compute_cache_key(encoders, *flow_names)}", write_features)


def get_behavior_feature_names(config: FeaturesConfig, encoders: Sequence[ColumnEncoder]) -> list[str]:
    """Return the names of the columns of `build_behavior_features`."""
    return [*get_aggregate_names(), *get_flow_input_names(config), *get_edge_column_mean_names(encoders)]


def compute_input_widths(config: FeaturesConfig, model: ModelConfig, scaler: FeatureScaler) -> NodeInputWidths:
    """Return the input width of each part of the model.

    The behavior part reads all scaled features. The structural part reads them too, followed by the positional
    encoding, but without the aggregates and the flow features if there is a behavior part.
    """
    if not model.behaviour_dimensions:
        return NodeInputWidths(scaler.width + config.sketch_width, 0)
    selected_width = scaler.width - AGGREGATE_FEATURE_COUNT - len(get_flow_input_names(config))
    return NodeInputWidths(selected_width + config.sketch_width, scaler.width)


def build_node_inputs(
    view: SnapshotView, config: FeaturesConfig, model: ModelConfig, scaler: FeatureScaler
) -> NodeInputs:
    """Return the inputs of both parts of the model, for all of the view's nodes."""
    return NodeInputs(
        build_structural_inputs(view, config, model, scaler), build_behavior_inputs(view, config, model, scaler)
    )


def build_structural_inputs(
    view: SnapshotView, config: FeaturesConfig, model: ModelConfig, scaler: FeatureScaler
) -> list[Tensor]:
    """Return the structural part's input for each node type. `compute_input_widths` describes its columns."""
    width = compute_input_widths(config, model, scaler).structural_width
    encodings = build_raw_features(view, config).positional_encodings
    scaled_width = width - config.sketch_width
    if not scaled_width:
        return [to_tensor(encoding) for encoding in encodings]
    tables = [view.topology.allocate_table(index, width) for index in range(len(encodings))]
    for index, rows, scaled in iter_scaled_features(view, config, scaler):
        tables[index].numpy()[rows] = np.hstack([scaled[:, -scaled_width:], encodings[index][rows]])
    return tables


def build_behavior_inputs(
    view: SnapshotView, config: FeaturesConfig, model: ModelConfig, scaler: FeatureScaler
) -> list[Tensor]:
    """Return the scaled features of each node type, or an empty list if the model has no behavior part."""
    if not model.behaviour_dimensions:
        return []
    tables = [view.topology.allocate_table(index, scaler.width) for index in range(len(view.schema.node_types))]
    for index, rows, scaled in iter_scaled_features(view, config, scaler):
        tables[index].numpy()[rows] = scaled
    return tables


def iter_scaled_features(
    view: SnapshotView, config: FeaturesConfig, scaler: FeatureScaler
) -> Iterator[tuple[int, slice, np.ndarray]]:
    """Yield (node type index, range of nodes, their scaled features) for all of the view's nodes.

    Raise `InputError` if the snapshot lacks a column that `scaler` was fitted on.
    """
    attribute_names = tuple(encoder.name for encoder in scaler.attributes)
    column_names = tuple(encoder.name for encoder in scaler.transactions)
    required_columns = FeaturesConfig(attributes=attribute_names, transactions=column_names)
    resolve_feature_columns(required_columns, view.snapshot.attributes, view.snapshot.columns)
    for index, behavior_features in enumerate(build_behavior_features(view, config, scaler.transactions)):
        attributes = read_node_columns(view, index, attribute_names)
        for rows in view.topology.iter_node_chunks(index):
            yield index, rows, scaler.transform_nodes(index, behavior_features[rows], attributes[rows])


def append_neighbor_means(topology: Topology, inputs: Sequence[Tensor], node_type_index: int, rows: slice) -> Tensor:
    """Return the `rows` of one node type's inputs, followed by their neighbors' mean input under each relation.

    `inputs` has one (nodes, width) tensor per node type. The result is (rows, width * (1 + the type's relations)).
    """
    means = []
    for relation_index in list_relation_indices(topology.relations, node_type_index):
        neighbor_inputs = inputs[topology.relations[relation_index].neighbor_type]
        means.append(topology.get_adjacency(relation_index).slice_nodes(rows).average_neighbors(neighbor_inputs))
    return torch.cat([inputs[node_type_index][rows], *means], dim=1)


def build_training_tables(
    view: SnapshotView, config: FeaturesConfig, model: ModelConfig, scaler: FeatureScaler, dtype: torch.dtype
) -> Path:
    """Return the cache directory with the result of `write_training_tables`, which is built if it does not exist."""

    def write_tables(directory: Path) -> None:
        write_training_tables(
            directory, view.topology, build_node_inputs(view, config, model, scaler), model.precomputes_outer_hop, dtype
        )

    key = compute_cache_key(
        config, scaler, tuple(compute_input_widths(config, model, scaler)), model.precomputes_outer_hop, dtype
    )
    return build_directory_once(view.directory / f"rows-{key}", write_tables)


def write_training_tables(
    directory: Path, topology: Topology, inputs: NodeInputs, precomputed: bool, dtype: torch.dtype
) -> None:
    """Write the tables from which training batches gather their rows: one for each model part and node type.

    The behavior tables always include the neighbor means. The structural ones, whose files are named `place`, include
    them if `precomputed` is true, which saves sampling the outermost hop.
    """
    parts = (("place", inputs.structural, precomputed), ("behaviour", inputs.behavior, True))
    for name, tables, include_means in parts:
        for index, table in enumerate(tables):
            width = table.shape[1]
            node_ranges = topology.iter_node_chunks(index)
            if include_means:
                width *= 1 + len(list_relation_indices(topology.relations, index))
                chunks = (append_neighbor_means(topology, tables, index, rows) for rows in node_ranges)
            else:
                chunks = (table[rows] for rows in node_ranges)
            arrays = (to_array(chunk.to(dtype)) for chunk in chunks)
            write_array(directory / f"{name}-{index}.npy", arrays, NUMPY_STORAGE_DTYPES[dtype], width)


def read_node_columns(view: SnapshotView, node_type_index: int, names: Sequence[str]) -> pa.Table:
    """Return the columns `names` (`id`, `type` or attributes) of the view's nodes of a type, in the view's order."""
    table = view.snapshot.read_nodes(view.schema.node_types[node_type_index], list(names))
    return table.take(view.get_node_indices(node_type_index)) if names else table
