"""Encode a snapshot's nodes and transactions as tables of named numeric features, for export.

The encoders are fitted on a view (the graph before a cutoff time), but they apply to the whole snapshot. Scaled
features are standardized, and include a node's behavior features: the aggregates of its transactions and the means of
their columns. Raw features keep the user's numbers unchanged.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from graphsage_dist.config import FeaturesConfig
from graphsage_dist.features.column_encoder import ColumnEncoder, is_numeric
from graphsage_dist.features.edge_column_means import sample_columns
from graphsage_dist.features.node_features import (
    build_behavior_features,
    fit_feature_scaler,
    get_behavior_feature_names,
)
from graphsage_dist.features.scaling import FeatureScaler
from graphsage_dist.graph.columns import BUILTIN_COLUMNS
from graphsage_dist.graph.schema import AGGREGATE_FEATURE_COUNT
from graphsage_dist.graph.view import SnapshotView


class TableEncoder(NamedTuple):
    """The fitted encoding of one node type or edge type."""

    input_names: list[str]  # for each feature, the column that it is derived from
    # Returns the features of some rows, given their columns and, if they are nodes, their indices in the snapshot.
    encode: Callable[[pa.Table, np.ndarray], pa.Table]


class _FeatureName(NamedTuple):
    """The name of a feature, and of the column that it is derived from."""

    input_name: str
    output_name: str


def fit_node_table_encoders(view: SnapshotView, config: FeaturesConfig, raw: bool) -> list[TableEncoder]:
    """Return an encoder for each node type.

    Even with `raw`, a type without attribute values gets scaled features, since a table needs at least one column.
    """
    scaler = fit_feature_scaler(view, config)
    table_encoders = []
    for index, behavior_features in enumerate(build_behavior_features(view, config, scaler.transactions)):
        nodes = view.snapshot.read_nodes(view.schema.node_types[index])
        present_encoders = [encoder for encoder in scaler.attributes if nodes[encoder.name].null_count < len(nodes)]
        if raw and present_encoders:
            table_encoders.append(_build_raw_encoder(present_encoders, nodes))
        else:
            view_indices = np.full(len(nodes), -1)
            view_indices[view.get_node_indices(index)] = np.arange(len(behavior_features))
            table_encoders.append(_build_scaled_node_encoder(config, scaler, index, behavior_features, view_indices))
    return table_encoders


def fit_edge_table_encoders(view: SnapshotView, config: FeaturesConfig, raw: bool) -> list[TableEncoder]:
    """Return an encoder for each edge type: of the selected columns and, unless `raw`, of the amount and timestamp."""
    names = view.snapshot.select_feature_columns(config).transaction_column_names
    if not raw:
        names = list(dict.fromkeys([*BUILTIN_COLUMNS, *names]))
    sampled_names = ["amount", *(name for name in names if name != "amount")]  # a table needs at least one column
    table_encoders = []
    for index in range(len(view.schema.edge_types)):
        sample = sample_columns(view, [index], sampled_names).select(names)
        if raw:
            present_names = [name for name in names if sample[name].null_count < len(sample)]
            encoders = [ColumnEncoder.fit(name, sample[name]) for name in present_names]
            table_encoders.append(_build_raw_encoder(encoders, sample))
        else:
            table_encoders.append(_build_scaled_edge_encoder(FeatureScaler.fit_table(sample)))
    return table_encoders


def _build_scaled_node_encoder(
    config: FeaturesConfig,
    scaler: FeatureScaler,
    node_type_index: int,
    behavior_features: np.ndarray,
    view_indices: np.ndarray,
) -> TableEncoder:
    """Return an encoder that omits the constant features, but always keeps at least one.

    `view_indices` has the row of `behavior_features` of each of the snapshot's nodes, or -1 if the view lacks it.
    """
    behavior_names = get_behavior_feature_names(config, scaler.transactions)
    names = [_FeatureName(name, name) for name in behavior_names] + _list_encoded_names(scaler.attributes)
    kept_indices = np.flatnonzero(scaler.get_nonconstant_mask(node_type_index)).tolist() or [0]

    def encode_nodes(table: pa.Table, snapshot_indices: np.ndarray) -> pa.Table:
        features = _gather_behavior_features(behavior_features, view_indices[snapshot_indices])
        return _select_features(scaler.transform_nodes(node_type_index, features, table), names, kept_indices)

    return TableEncoder([names[index].input_name for index in kept_indices], encode_nodes)


def _build_scaled_edge_encoder(scaler: FeatureScaler) -> TableEncoder:
    """Return an encoder that omits the constant features. `scaler` treats the transactions as node type 0."""
    names = _list_encoded_names(scaler.attributes)
    kept_indices = np.flatnonzero(scaler.get_nonconstant_mask(0)).tolist()

    def encode_transactions(table: pa.Table, _: np.ndarray) -> pa.Table:
        return _select_features(scaler.transform_table(table), names, kept_indices)

    return TableEncoder([names[index].input_name for index in kept_indices], encode_transactions)


def _build_raw_encoder(encoders: Sequence[ColumnEncoder], sample: pa.Table) -> TableEncoder:
    """Return an encoder that keeps numbers, with NaN for missing ones, and encodes other columns without scaling."""
    names = []
    for encoder in encoders:
        if is_numeric(sample[encoder.name]):
            names.append(_FeatureName(encoder.name, encoder.name))
        else:
            names += _list_encoded_names([encoder])

    def encode_rows(table: pa.Table, _: np.ndarray) -> pa.Table:
        columns = []
        for encoder in encoders:
            column = table[encoder.name]
            if is_numeric(column):
                columns.append(column.cast(pa.float64(), safe=False).fill_null(np.nan))
            else:
                columns.extend(encoder.encode(column).T)
        return pa.table(columns, [name.output_name for name in names])

    return TableEncoder([name.input_name for name in names], encode_rows)


def _gather_behavior_features(behavior_features: np.ndarray, view_indices: np.ndarray) -> np.ndarray:
    """Return the rows `view_indices`. A node with index -1 has no transactions yet: zero aggregates, the rest NaN."""
    features = np.zeros((len(view_indices), behavior_features.shape[1]), np.float32)
    features[:, AGGREGATE_FEATURE_COUNT:] = np.nan
    is_in_view = view_indices >= 0
    features[is_in_view] = behavior_features[view_indices[is_in_view]]
    return features


def _list_encoded_names(encoders: Sequence[ColumnEncoder]) -> list[_FeatureName]:
    return [_FeatureName(encoder.name, name) for encoder in encoders for name in encoder.output_names]


def _select_features(values: np.ndarray, names: list[_FeatureName], indices: list[int]) -> pa.Table:
    return pa.table(list(values.T[indices]), [names[index].output_name for index in indices])
