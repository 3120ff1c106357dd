"""The two supervised GNNs of a train/test split, whose outputs are features of the last tree model.

They are cross-fitted: each trains on one half of the examples, and supplies the trees' inputs for the other half.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from graphsage_dist.config import TrainConfig
from graphsage_dist.features.scaling import fit_log_moments, standardize_logarithms
from graphsage_dist.fraud.classifier import OUTPUT_EMBEDDING_WIDTH, Classifier, ClassifierDimensions
from graphsage_dist.fraud.examples import ExampleSplit
from graphsage_dist.fraud.feature_store import FeatureStore
from graphsage_dist.fraud.folds import HALF_COUNT, NOT_VALIDATED
from graphsage_dist.fraud.task import ClassificationBatch, ClassificationTask
from graphsage_dist.fraud.temporal_sampler import KnownBadAccounts, TemporalSeeds
from graphsage_dist.models.weights import load_tensors
from graphsage_dist.training.fit import TrainingJob
from graphsage_dist.training.launch import launch_training
from graphsage_dist.utils.logging import log
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import Run, RunFile, RunSettings, RunStage

GNN_OUTPUT_WIDTH = 1 + OUTPUT_EMBEDDING_WIDTH
GNN_VALIDATION_INTERVAL = 50  # in steps


class GnnPair:
    """The trained GNNs in `directory`. GNN i never trained on half i. `record` has the keys of `to_json`."""

    def __init__(self, directory: Path, record: dict[str, Any]) -> None:
        self._tabular_moments = np.array(record["moments"], np.float32)
        self._dimensions = ClassifierDimensions(*record["shape"])
        self.gnns = [Classifier(self._dimensions).eval() for _ in range(HALF_COUNT)]
        for gnn_index, gnn in enumerate(self.gnns):
            gnn.load_state_dict(load_tensors(_get_gnn_run(directory, gnn_index).get_path(RunFile.WEIGHTS)))

    @classmethod
    def train(
        cls,
        feature_store: FeatureStore,
        seeds: TemporalSeeds,
        tabular_values: np.ndarray,
        split: ExampleSplit,
        settings: RunSettings,
        workspace: Workspace,
        directory: Path,
    ) -> Self:
        """Train on the split's training examples, which `seeds` and `tabular_values` hold, except a validation period.

        A finished GNN in `directory` is reused.
        """
        rows = np.flatnonzero((split.validation_folds == NOT_VALIDATED) | (not split.has_validation_period))
        tabular_moments = fit_log_moments(tabular_values[rows])
        task = ClassificationTask(
            config=feature_store.config,
            dimensions=_infer_classifier_dimensions(feature_store, seeds, tabular_values.shape[1], split.known_bad),
            relation_groups=feature_store.event_graph.relation_groups,
            known_bad=split.known_bad,
            seeds=seeds.take(rows),
            tabular_features=standardize_logarithms(tabular_values[rows], tabular_moments),
            labels=split.training_labels[rows],
            validation_mask=split.halves[rows] == 0,
        )
        for gnn_index in range(HALF_COUNT):
            log.info("  training supervised GNN %d of %d", gnn_index + 1, HALF_COUNT)
            gnn_task = replace(task, validation_mask=split.halves[rows] == gnn_index)
            _train_gnn(gnn_task, feature_store, settings, workspace, _get_gnn_run(directory, gnn_index))
        return cls(directory, {"moments": tabular_moments, "shape": task.dimensions})

    def to_json(self) -> dict[str, Any]:
        return {"moments": self._tabular_moments.tolist(), "shape": self._dimensions}

    @torch.inference_mode()
    def compute_outputs(
        self,
        feature_store: FeatureStore,
        seeds: TemporalSeeds,
        tabular_values: np.ndarray,
        known_bad: KnownBadAccounts,
        gnn_indices: slice = slice(None),
    ) -> np.ndarray:
        """Return the (GNNs, examples, GNN_OUTPUT_WIDTH) outputs for one batch of examples."""
        tabular_features = standardize_logarithms(tabular_values, self._tabular_moments)
        levels = feature_store.sample_levels(seeds, known_bad)
        batch = ClassificationBatch.from_arrays(levels, tabular_features, labels=np.zeros(0))
        return np.stack([gnn(batch.levels, batch.tabular_features).numpy() for gnn in self.gnns[gnn_indices]])


def _get_gnn_run(split_directory: Path, gnn_index: int) -> Run:
    return Run(split_directory / f"gnn-{gnn_index}")


def _infer_classifier_dimensions(
    feature_store: FeatureStore, seeds: TemporalSeeds, tabular_width: int, known_bad: KnownBadAccounts
) -> ClassifierDimensions:
    roots, first_hop, *_ = feature_store.sample_levels(seeds.take(slice(1)), known_bad)
    return ClassifierDimensions(
        node_width=roots.node_features.shape[1],
        edge_width=first_hop.edge_features.shape[1],
        relation_count=len(feature_store.event_graph.relation_groups),
        root_count=seeds.roots.shape[1],
        tabular_width=tabular_width,
        hidden_width=feature_store.config.hidden,
        layer_count=len(feature_store.config.num_neighbors),
    )


def _train_gnn(
    task: ClassificationTask, feature_store: FeatureStore, settings: RunSettings, workspace: Workspace, run: Run
) -> None:
    workspace.download_directory(run.directory)
    if run.has_completed(RunStage.OPTIMIZED):
        return
    run.directory.mkdir(parents=True, exist_ok=True)
    train_config = TrainConfig(
        max_steps=task.config.max_steps,
        batch_size=task.config.batch_size,
        validate_every=min(task.config.max_steps, GNN_VALIDATION_INTERVAL),
        patience=2,
        averaging=0.5,
    )
    job = TrainingJob(
        feature_store.graph.files, task, train_config, settings.seed, workspace.get_storage_directory(run.directory)
    )
    launch_training(job, settings.cluster, workspace.upload_directory)
    workspace.download_directory(run.directory)
