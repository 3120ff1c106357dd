"""Write the unscaled features of a snapshot's nodes as one Parquet file, with a row for each node."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from graphsage_dist.config import FeaturesConfig
from graphsage_dist.exchange.feature_descriptions import describe_features
from graphsage_dist.features.aggregates import build_aggregates
from graphsage_dist.features.column_encoder import ColumnEncoder
from graphsage_dist.features.edge_column_means import iter_edge_column_means, sample_columns
from graphsage_dist.features.flows.neighbor_means import iter_flow_neighbor_means
from graphsage_dist.features.flows.table import build_flow_features
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.utils.files import atomic_write

KEY_DESCRIPTIONS = {"id": "The node's id, which is unique within its type.", "type": "The node's type."}


def write_parquet_features(snapshot: Snapshot, config: FeaturesConfig, path: Path) -> list[str]:
    """Write `id`, `type` and a float32 column for each feature to `path`, and return the names of the features.

    Each field's metadata has a `description`. Only the file's owner may read it.
    """
    column_names = snapshot.select_feature_columns(replace(config, attributes=())).transaction_column_names
    view = SnapshotView(snapshot)
    encoders = _fit_unclipped_encoders(view, column_names)
    descriptions = describe_features(config.flows, encoders)
    schema = pa.schema(
        pa.field(name, pa.string() if name in KEY_DESCRIPTIONS else pa.float32(), metadata={"description": description})
        for name, description in (KEY_DESCRIPTIONS | descriptions).items()
    )
    with atomic_write(path) as temporary_path:
        temporary_path.touch(0o600)
        with pq.ParquetWriter(temporary_path, schema, compression="zstd", use_dictionary=["type"]) as writer:
            for node_type_index, node_type in enumerate(view.schema.node_types):
                keys = snapshot.read_nodes(node_type, list(KEY_DESCRIPTIONS))
                for rows, values in _iter_feature_chunks(view, node_type_index, config.flows, encoders):
                    columns = [pa.array(column, from_pandas=True) for column in values.T]  # converts NaN to null
                    writer.write_table(pa.table([*keys[rows].columns, *columns], schema=schema))
    return list(descriptions)


def _fit_unclipped_encoders(view: SnapshotView, column_names: Sequence[str]) -> list[ColumnEncoder]:
    """Return encoders that keep numbers unchanged, so that a mean has the same unit in every snapshot."""
    if not column_names:
        return []
    sample = sample_columns(view, range(len(view.schema.edge_types)), column_names)
    encoders = [ColumnEncoder.fit(name, sample[name]) for name in column_names]
    return [
        ColumnEncoder(encoder.name, "number" if encoder.kind == "skewed" else encoder.kind, encoder.categories)
        for encoder in encoders
    ]


def _iter_feature_chunks(
    view: SnapshotView, node_type_index: int, include_flows: bool, encoders: Sequence[ColumnEncoder]
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield ranges of a type's nodes, each with its (nodes, features) values in the order of `describe_features`."""
    node_ranges = list(view.topology.iter_node_chunks(node_type_index))

    def slice_table(tables: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [tables[node_type_index][rows] for rows in node_ranges]

    blocks: list[Iterable[np.ndarray]] = [slice_table(build_aggregates(view))]
    if include_flows:
        blocks += [slice_table(build_flow_features(view)), iter_flow_neighbor_means(view, node_type_index)]
    if encoders:
        blocks.append(iter_edge_column_means(view, node_type_index, encoders))
    for rows, *chunks in zip(node_ranges, *blocks, strict=True):
        yield rows, np.hstack(chunks, dtype=np.float32)
