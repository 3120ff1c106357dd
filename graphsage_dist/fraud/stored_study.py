"""Load a study, the output directory of a finished fraud experiment, to score new examples with its models."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphsage_dist.config import ClusterConfig, FeaturesConfig, FraudConfig, ModelConfig, TrainConfig, from_json
from graphsage_dist.embeddings.table import find_node_rows
from graphsage_dist.errors import InputError
from graphsage_dist.fraud.encoding import StudyEncoding
from graphsage_dist.fraud.event_graph import EventGraph
from graphsage_dist.fraud.feature_store import FeatureStore, PaymentInputs, open_feature_store
from graphsage_dist.fraud.features import build_embedding_features, build_flow_block
from graphsage_dist.fraud.labels import FraudLabels, build_known_bad
from graphsage_dist.fraud.live_model import read_scoring_state
from graphsage_dist.fraud.migration import derive_encoding
from graphsage_dist.fraud.point_in_time import cache_final_features
from graphsage_dist.fraud.projected_snapshot import project_snapshot
from graphsage_dist.fraud.scorer import ExampleInputs, FraudScorer
from graphsage_dist.fraud.study_files import EMBEDDINGS_FILE, FLOWS_FILE, count_splits, get_split_directory
from graphsage_dist.fraud.temporal_sampler import TemporalSeeds
from graphsage_dist.graph.columns import BUILTIN_COLUMNS
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.utils.arrays import map_array
from graphsage_dist.utils.locks import DirectoryLease
from graphsage_dist.utils.versioned_json import read_json
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.record_files import FRAUD_RECORD_FILE
from graphsage_dist.workspace.run import RunSettings

DEFAULT_SETTINGS = RunSettings(0, FeaturesConfig(), ModelConfig(), TrainConfig(), ClusterConfig())


class StoredStudy:
    """The settings and trained models of the study in `directory`, with the features of one snapshot.

    By default that is the snapshot of `workspace` that the model last scored with while it was live, or else its own.
    On another `snapshot`, a model of accounts gets its embeddings and flow features at the end of that data, computed
    with the `model` and `cluster` of `settings`. A model of payments keeps those of the study's last cutoff.
    """

    def __init__(
        self,
        directory: Path,
        workspace: Workspace,
        snapshot: Snapshot | None = None,
        settings: RunSettings | None = None,
    ) -> None:
        result = read_json(directory / FRAUD_RECORD_FILE)
        self._lease = DirectoryLease(directory)  # prevents `prune` from deleting the study while this object exists
        self.config = from_json(FraudConfig, result["settings"]["fraud"])
        self.features = from_json(FeaturesConfig, result["settings"]["features"])
        self.labeled_node_types: list[str] = result["node_types"]  # empty if the labels are on payments

        own_snapshot = Snapshot(workspace.get_snapshot_directory(result["snapshot"]))
        if snapshot is None:
            state = read_scoring_state(workspace, directory.name)
            snapshot = Snapshot(workspace.get_snapshot_directory((state and state.snapshot) or result["snapshot"]))
        _check_columns(snapshot, self.features, result["label"])
        snapshot = project_snapshot(snapshot, own_snapshot.schema)
        encoding = StudyEncoding.read(directory) or derive_encoding(own_snapshot, result)
        self.labels = FraudLabels.read(snapshot, replace(self.config, label=result["label"]))
        event_graph = EventGraph(snapshot, self.labels.payment_known_times, encoding.event_lists)
        self.feature_store = open_feature_store(event_graph, self.config, self.labels.name, encoding.scalers)

        own_rows = None  # each node's row in the study's arrays, if the snapshot is not the study's own
        if snapshot.directory != own_snapshot.directory:
            own_nodes = [own_snapshot.read_nodes(name, ["id", "type"]) for name in own_snapshot.schema.node_types]
            own_rows = find_node_rows(pa.concat_tables(own_nodes), self.feature_store.node_ids)
        self._folds = _align_rows(encoding.folds, own_rows, 0)
        array_directory = directory
        if own_rows is not None and not self.labels.is_on_payments:
            array_directory = cache_final_features(event_graph, settings or DEFAULT_SETTINGS, directory)
            own_rows = None
        self.embeddings = _align_rows(map_array(array_directory / EMBEDDINGS_FILE), own_rows, np.nan)
        self.flows = None  # like `embeddings`, it has a row for each node
        if self.features.flows:
            self.flows = _align_rows(map_array(array_directory / FLOWS_FILE), own_rows, np.nan)
        self.scorers = [
            FraudScorer.read(
                get_split_directory(directory, index),
                build_known_bad(self.labels, self.config, self._folds, index),
                result.get("calibration"),
            )
            for index in range(count_splits(directory))
        ]

    def build_inputs(
        self,
        feature_store: FeatureStore,
        seeds: TemporalSeeds,
        payments: PaymentInputs | None,
        baseline_scores: np.ndarray | None,
    ) -> ExampleInputs:
        """Return the model's inputs for `seeds`. `feature_store` is this study's, or an overlay on it."""
        is_stored = seeds.roots < len(self.embeddings)

        def gather_root_values(node_values: np.ndarray) -> np.ndarray:
            """Return the (seeds, roots, width) rows of `node_values`, with NaN for a new node."""
            return np.where(is_stored[..., None], node_values[np.where(is_stored, seeds.roots, 0)], np.nan)

        return ExampleInputs(
            seeds=seeds,
            tabular=feature_store.build_tabular_features(seeds, payments, baseline_scores),
            flows=None if self.flows is None else build_flow_block(seeds, gather_root_values(self.flows)),
            embeddings=build_embedding_features(seeds, gather_root_values(self.embeddings)),
        )

    def predict_probabilities(self, feature_store: FeatureStore, inputs: ExampleInputs) -> np.ndarray:
        """Return each example's calibrated probability of fraud."""
        split_indices = self._find_split_indices(inputs.seeds.roots[:, 0])
        probabilities = np.empty(len(split_indices))
        for split_index in np.unique(split_indices):
            rows = np.flatnonzero(split_indices == split_index)
            scorer = self.scorers[split_index]
            logits = scorer.predict_logits(feature_store, inputs.take(rows))
            probabilities[rows] = scorer.calibration.to_probability(logits)
        return probabilities

    def get_scorer(self, node_index: int) -> FraudScorer:
        """Return the models for the account, or the payment's sender, `node_index`."""
        return self.scorers[self._find_split_indices(np.array([node_index]))[0]]

    def _find_split_indices(self, node_indices: np.ndarray) -> np.ndarray:
        """Return the index in `scorers` of the models that never saw each node's label. A new node gets the first."""
        is_stored = node_indices < len(self._folds)
        return np.where(is_stored, self._folds[np.where(is_stored, node_indices, 0)], 0)


def _check_columns(snapshot: Snapshot, features: FeaturesConfig, label_name: str) -> None:
    """Raise InputError if `snapshot` lacks the label or a column that the model was trained on."""
    missing_names = set(features.attributes) - set(snapshot.attributes)
    missing_names |= set(features.transactions) - {*snapshot.columns, *BUILTIN_COLUMNS}
    missing_names |= {label_name} - {*snapshot.columns, *snapshot.attributes}
    if missing_names:
        raise InputError(
            f"The fraud model needs the column {min(missing_names)!r}, which the graph no longer has. "
            "Load data that has it, or run `fraud` again."
        )


def _align_rows(values: np.ndarray, rows: np.ndarray | None, default: float) -> np.ndarray:
    """Return the `rows` of `values`, with `default` where the index is -1. None selects all rows."""
    if rows is None:
        return values
    aligned_values = values[rows]
    aligned_values[rows < 0] = default
    return aligned_values
