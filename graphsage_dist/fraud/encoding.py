"""The preprocessing state that a fraud experiment derives from its snapshot, and that its trained models depend on.

It is stored, since deriving it again after an erasure could give other input widths and other folds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from graphsage_dist.config import FeaturesConfig
from graphsage_dist.features.edge_column_means import sample_columns
from graphsage_dist.features.scaling import FeatureScaler
from graphsage_dist.fraud.event_graph import EventGraph
from graphsage_dist.fraud.examples import Examples
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.utils.files import atomic_write
from graphsage_dist.utils.versioned_json import read_json, write_json

ENCODING_FILE = "encoding.json"
FOLDS_FILE = "folds.npy"


@dataclass(frozen=True)
class StudyEncoding:
    """The feature scalers, event lists and cross-validation folds of a study."""

    scalers: tuple[FeatureScaler, FeatureScaler]  # of the node attributes, and of the transaction columns
    event_lists: list[int]  # ids of the sampler's edge types: each is one edge type's payments or links, or the reports
    folds: np.ndarray  # (nodes,) int8: the cross-validation fold in which each node is scored, by default 0

    @classmethod
    def fit(cls, event_graph: EventGraph, examples: Examples, features: FeaturesConfig) -> Self:
        """Return the encoding of `examples`, with scalers that see only the graph before the training cutoff."""
        folds = np.zeros(event_graph.node_count, np.int8)
        for split_index, split in enumerate(examples.splits[1:], 1):
            folds[examples.subject_index[split.scored_indices]] = split_index
        return cls(
            fit_scalers(event_graph.snapshot, examples.training_cutoff, features), event_graph.event_lists, folds
        )

    @classmethod
    def read(cls, study_directory: Path) -> Self | None:
        """Return the stored encoding, or None for a study that an earlier release wrote without one."""
        if not (study_directory / ENCODING_FILE).exists():
            return None
        record = read_json(study_directory / ENCODING_FILE)
        node_scaler, transaction_scaler = map(FeatureScaler.from_json, record["scalings"])
        return cls((node_scaler, transaction_scaler), record["event_lists"], np.load(study_directory / FOLDS_FILE))

    def to_json(self) -> dict[str, Any]:
        return {"scalings": [scaler.to_json() for scaler in self.scalers], "event_lists": self.event_lists}

    def write(self, study_directory: Path) -> None:
        with atomic_write(study_directory / FOLDS_FILE) as temporary_path:
            np.save(temporary_path, self.folds)
        write_json(study_directory / ENCODING_FILE, self.to_json())


def fit_scalers(snapshot: Snapshot, cutoff: int, features: FeaturesConfig) -> tuple[FeatureScaler, FeatureScaler]:
    """Return the scalers of the node attributes and of the transaction columns, from the graph before `cutoff`."""
    view = SnapshotView(snapshot, cutoff)
    return _fit_node_scaler(view, features.attributes), _fit_transaction_scaler(view, features.transactions)


def _fit_node_scaler(view: SnapshotView, attribute_names: Sequence[str]) -> FeatureScaler:
    nodes = pa.concat_tables(
        view.snapshot.read_nodes(node_type, ["id", *attribute_names]).take(view.get_node_indices(node_type_index))
        for node_type_index, node_type in enumerate(view.schema.node_types)
    )
    return FeatureScaler.fit_table(nodes.drop_columns("id"))


def _fit_transaction_scaler(view: SnapshotView, column_names: Sequence[str]) -> FeatureScaler:
    unique_names = list(dict.fromkeys(["timestamp", *column_names]))
    return FeatureScaler.fit_table(sample_columns(view, range(len(view.schema.edge_types)), unique_names))
