"""The classification of accounts or payments, as a `Task` for the training loop that also trains the embeddings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphsage_dist.config import FraudConfig, TrainConfig
from graphsage_dist.fraud.classifier import Classifier, ClassifierDimensions
from graphsage_dist.fraud.temporal_sampler import KnownBadAccounts, SampledLevel, TemporalSampler, TemporalSeeds
from graphsage_dist.models.ranking import Ranking
from graphsage_dist.sampling.batch import copy_to_device
from graphsage_dist.sampling.files import GraphFiles
from graphsage_dist.sampling.rng import hash_random, hash_random_below
from graphsage_dist.sampling.sampler import GraphBackend, SamplingCoroutine
from graphsage_dist.training.task import TaskModule

POSITIVE_FRACTION = 0.25  # the fraction of frauds in each batch, so the negatives are downsampled
WEIGHT_DECAY = 0.1
MIN_ERROR_PROBABILITY = 1e-6  # keeps the gradient of the focal weight finite


class ClassificationBatch(NamedTuple):
    """The sampled neighborhoods of some examples, their standardized tabular features and their labels, as tensors."""

    levels: list[SampledLevel]
    tabular_features: Tensor
    labels: Tensor

    @classmethod
    def from_arrays(
        cls, levels: list[SampledLevel], tabular_features: np.ndarray, labels: np.ndarray
    ) -> "ClassificationBatch":
        tensor_levels = [_map_arrays(level, torch.from_numpy) for level in levels]
        return cls(tensor_levels, torch.from_numpy(tabular_features), torch.from_numpy(labels))

    def to(self, device: torch.device) -> "ClassificationBatch":
        levels = [_map_arrays(level, partial(copy_to_device, device=device)) for level in self.levels]
        levels[-1] = levels[-1]._replace(node_inputs=levels[-1].node_inputs.to(device))
        return ClassificationBatch(
            levels, copy_to_device(self.tabular_features, device), copy_to_device(self.labels, device)
        )


def _map_arrays(level: SampledLevel, convert: Callable[[Any], Tensor]) -> SampledLevel:
    """Return `level` with `convert` applied to each field except `node_inputs`."""
    return SampledLevel._make([*map(convert, level[:-1]), level.node_inputs])


@dataclass(frozen=True)
class ClassificationTask:
    """Trains a `Classifier` on the examples outside `validation_mask`, with early stopping on validation PR-AUC."""

    config: FraudConfig
    dimensions: ClassifierDimensions
    relation_groups: np.ndarray
    known_bad: KnownBadAccounts
    # The remaining fields have a row for each example.
    seeds: TemporalSeeds
    tabular_features: np.ndarray
    labels: np.ndarray
    validation_mask: np.ndarray

    supports_gpu_sampling = False  # the temporal sampler uses NumPy

    def has_validation_data(self, files: GraphFiles) -> bool:
        return True

    def build_module(self, graph: GraphBackend, train: TrainConfig) -> "ClassificationModule":
        return ClassificationModule(self)

    def build_sampler(self, graph: GraphBackend, train: TrainConfig) -> "BalancedSampler":
        return BalancedSampler(self, graph)


class BalancedSampler:
    """Samples batches with replacement, in which `POSITIVE_FRACTION` of the examples are frauds."""

    def __init__(self, task: ClassificationTask, graph: GraphBackend) -> None:
        self.task = task
        self.graph = graph
        self._neighbor_sampler = TemporalSampler(graph, task.config, task.relation_groups, task.known_bad)
        self._example_pools = {
            (is_validation, label): np.flatnonzero((task.validation_mask == is_validation) & (task.labels == label))
            for is_validation in (False, True)
            for label in (False, True)
        }

    def build_batch_coroutine(self, key: int, validation: bool) -> SamplingCoroutine[ClassificationBatch]:
        """Sample the training or validation batch that the random `key` determines."""
        task = self.task
        rows_by_class = []
        for label, fraction in ((True, POSITIVE_FRACTION), (False, 1 - POSITIVE_FRACTION)):
            pool = self._example_pools[validation, label]
            count = max(round(fraction * task.config.batch_size), 1)
            class_key = hash_random(key, int(label))
            rows_by_class.append(pool[hash_random_below(class_key, np.arange(count), len(pool))])
        rows = np.concatenate(rows_by_class)
        levels = yield from self._neighbor_sampler.sample_levels(task.seeds.take(rows))
        labels = task.labels[rows].astype(np.float32)
        return ClassificationBatch.from_arrays(levels, task.tabular_features[rows], labels)


class ClassificationModule(TaskModule):
    """The Lightning module that trains a `Classifier` with the focal loss, and validates it by PR-AUC."""

    def __init__(self, task: ClassificationTask) -> None:
        super().__init__()
        self.config = task.config
        self.classifier = Classifier(task.dimensions)
        fraud_rate = task.labels[task.validation_mask].mean()
        # This weight undoes the downsampling, so that validation measures PR-AUC at the examples' own fraud rate.
        self._negative_weight = (1 - fraud_rate) / fraud_rate * POSITIVE_FRACTION / (1 - POSITIVE_FRACTION)
        self._validation_outputs: list[Tensor] = []  # (2, batch size) each: the logits and the labels

    @property
    def saved_module(self) -> torch.nn.Module:
        return self.classifier

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.config.lr, weight_decay=WEIGHT_DECAY, fused=True)

    def compute_training_loss(self, batch: ClassificationBatch) -> Tensor:
        """Return the mean focal loss, which is the logistic loss if fraud.focal_gamma is 0."""
        losses = F.binary_cross_entropy_with_logits(self._compute_logits(batch), batch.labels, reduction="none")
        error_probabilities = (1 - (-losses).exp()).clamp(min=MIN_ERROR_PROBABILITY)
        return (losses * error_probabilities**self.config.focal_gamma).mean()

    def validation_step(self, batch: ClassificationBatch) -> None:
        self._validation_outputs.append(torch.stack([self._compute_logits(batch), batch.labels]))

    def on_validation_epoch_end(self) -> None:
        logits, labels = torch.cat(self._validation_outputs, dim=1).numpy(force=True)
        self._validation_outputs.clear()
        is_fraud = labels > 0
        metrics = Ranking(logits, is_fraud).compute_metrics(np.where(is_fraud, 1, self._negative_weight), 0)
        self.log("score", metrics["pr_auc"], sync_dist=True)

    def _compute_logits(self, batch: ClassificationBatch) -> Tensor:
        return self.classifier(batch.levels, batch.tabular_features)[:, 0]
