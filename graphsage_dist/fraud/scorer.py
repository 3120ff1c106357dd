"""Score examples with the stored models of one train/test split.

Each tree model sees one more block of features than the one before. The last also sees the outputs of a GNN, and its
logit is the mean over the two GNNs. The GNNs are costly, so they run only on the examples that the model before ranks
highest. The other examples keep that model's logit.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import lightgbm
import numpy as np
import torch

from graphsage_dist.fraud.amount_trends import build_amount_trend_features
from graphsage_dist.fraud.exact_neighborhoods import build_exact_neighborhood_features
from graphsage_dist.fraud.feature_store import FeatureStore
from graphsage_dist.fraud.features import FeatureBlock
from graphsage_dist.fraud.gnn_pair import GnnPair
from graphsage_dist.fraud.history_descriptions import PAYMENT_AMOUNT
from graphsage_dist.fraud.metrics import Calibration
from graphsage_dist.fraud.model_names import EMBEDDING_MODEL, FLOW_MODEL, GNN_MODEL, NEIGHBOR_MODEL, TABULAR_MODEL
from graphsage_dist.fraud.temporal_sampler import KnownBadAccounts, TemporalSeeds
from graphsage_dist.utils.arrays import iter_chunk_slices
from graphsage_dist.utils.logging import create_progress_bar
from graphsage_dist.utils.threads import map_with_prefetch
from graphsage_dist.utils.versioned_json import read_json

SCORER_FILE = "scorer.json"
GNN_FEATURE_GROUP = "supervised GNN"
BATCH_SIZE = 512
# What a scorer.json without these keys means.
VALUES_IF_NOT_STORED: dict[str, Any] = {
    "models": (TABULAR_MODEL, NEIGHBOR_MODEL, EMBEDDING_MODEL, GNN_MODEL),
    "selected": GNN_MODEL,
    "gnn_threshold": -np.inf,
    "derived_features": False,  # the amount trends of payments, or the exact neighborhoods of accounts
    "typical": None,
}


class ExampleInputs(NamedTuple):
    """The inputs of some examples that do not depend on neighbor sampling."""

    seeds: TemporalSeeds
    tabular: FeatureBlock
    flows: FeatureBlock | None  # None without `features.flows`
    embeddings: FeatureBlock

    def take(self, rows: np.ndarray | slice) -> "ExampleInputs":
        flows = self.flows.take(rows) if self.flows else None
        return ExampleInputs(self.seeds.take(rows), self.tabular.take(rows), flows, self.embeddings.take(rows))


class FeatureContributions(NamedTuple):
    """Why one example has its logit. Each array has an entry for each column of `features`."""

    features: FeatureBlock  # one row
    shap_values: np.ndarray
    typical_values: np.ndarray | None  # the medians of the training examples without fraud, if the study has them


class FraudScorer:
    """Predicts fraud logits with the trained models in `directory`. `record` is the content of its scorer.json."""

    def __init__(self, directory: Path, known_bad: KnownBadAccounts, record: dict[str, Any]) -> None:
        record = VALUES_IF_NOT_STORED | record
        self.known_bad = known_bad
        self.group_names: list[str] = record["origins"]  # the feature group of each feature column
        self.model_names: list[str] = list(record["models"])  # one for each booster
        self.boosters = [lightgbm.Booster(model_str=text) for text in record["trees"]]
        self.selected_index = self.model_names.index(record["selected"])
        self.calibration = Calibration(*record["calibration"])  # of the selected model
        self.gnn_pair = GnnPair(directory, record) if GNN_MODEL in self.model_names else None
        self._gnn_threshold: float = record["gnn_threshold"]
        self._has_derived_features: bool = record["derived_features"]
        self._typical_values = None if record["typical"] is None else np.array(record["typical"], np.float32)

    @classmethod
    def read(cls, directory: Path, known_bad: KnownBadAccounts, study_calibration: list[float] | None = None) -> Self:
        """Return the scorer in `directory`. `study_calibration` is from fraud.json, for a scorer without its own."""
        return cls(directory, known_bad, {"calibration": study_calibration} | read_json(directory / SCORER_FILE))

    def predict_logits(self, feature_store: FeatureStore, inputs: ExampleInputs) -> np.ndarray:
        """Return the selected model's logit for each example."""
        return self._predict(feature_store, inputs, [self.selected_index])[:, 0]

    def predict_all_logits(self, feature_store: FeatureStore, inputs: ExampleInputs) -> np.ndarray:
        """Return the (examples, models) logits of every model."""
        return self._predict(feature_store, inputs, range(len(self.boosters)))

    def compute_contributions(self, feature_store: FeatureStore, example: ExampleInputs) -> FeatureContributions:
        """Return the features of one example, and what each contributes to the selected model's logit."""
        features = self._build_features(feature_store, example, self.selected_index)
        model_index = self.selected_index - (self.model_names[self.selected_index] == GNN_MODEL)
        matrices = features.values[None]
        if model_index < self.selected_index and self._run_booster(model_index, matrices) >= self._gnn_threshold:
            model_index = self.selected_index
            matrices = self._append_gnn_outputs(feature_store, example, features.values)
            gnn_block = FeatureBlock.from_group(GNN_FEATURE_GROUP, matrices[0, :, features.values.shape[1] :])
            features = FeatureBlock.concatenate([features, gnn_block])
        [contributions] = self._run_booster(model_index, matrices, pred_contrib=True)
        shap_values = contributions[:-1]  # LightGBM appends the expected value
        typical_values = None if self._typical_values is None else self._typical_values[: len(shap_values)]
        return FeatureContributions(features, shap_values, typical_values)

    def _predict(self, feature_store: FeatureStore, inputs: ExampleInputs, model_indices: Sequence[int]) -> np.ndarray:
        """Return the (examples, models) logits of the models at the ascending `model_indices`."""
        last_index = model_indices[-1]
        runs_gnns = self.model_names[last_index] == GNN_MODEL

        def predict_batch(rows: np.ndarray) -> np.ndarray:
            batch = inputs.take(rows)
            features = self._build_features(feature_store, batch, last_index)
            tree_indices = [min(index, last_index - runs_gnns) for index in model_indices]
            logits_by_index = {index: self._run_booster(index, features.values[None]) for index in set(tree_indices)}
            logits = np.stack([logits_by_index[index] for index in tree_indices], axis=1)
            if runs_gnns and (is_top := logits[:, -1] >= self._gnn_threshold).any():
                matrices = self._append_gnn_outputs(feature_store, batch.take(is_top), features.values[is_top])
                logits[is_top, -1] = self._run_booster(last_index, matrices)
            return logits

        if not inputs.seeds.example_count:
            return np.zeros((0, len(model_indices)))
        return map_batches(predict_batch, inputs.seeds, "score")

    def _build_features(self, feature_store: FeatureStore, inputs: ExampleInputs, model_index: int) -> FeatureBlock:
        """Return the features of the model at `model_index`, without any GNN outputs."""
        blocks = iter_model_blocks(feature_store, inputs, self.known_bad, self._has_derived_features)
        return FeatureBlock.concatenate([block for _, block in islice(blocks, model_index + 1)])

    def _append_gnn_outputs(self, feature_store: FeatureStore, inputs: ExampleInputs, values: np.ndarray) -> np.ndarray:
        """Return the (GNNs, examples, columns) features of the last model. `values` are those of the model before."""
        assert self.gnn_pair
        outputs = self.gnn_pair.compute_outputs(feature_store, inputs.seeds, inputs.tabular.values, self.known_bad)
        return np.stack([np.c_[values, gnn_outputs] for gnn_outputs in outputs])

    def _run_booster(self, model_index: int, matrices: np.ndarray, **options: Any) -> np.ndarray:
        """Return a model's outputs, averaged over the variants in the (variants, examples, columns) `matrices`."""
        booster = self.boosters[model_index]
        values = np.concatenate(matrices[..., : booster.num_feature()])
        predictions = booster.predict(values, raw_score=True, num_threads=1, **options)
        return np.mean(np.split(predictions, len(matrices)), axis=0)


def iter_model_blocks(
    feature_store: FeatureStore, inputs: ExampleInputs, known_bad: KnownBadAccounts, has_derived_features: bool = True
) -> Iterator[tuple[str, FeatureBlock]]:
    """Yield the name of each model without a GNN, and the features that it adds, for one batch of examples."""
    seeds = inputs.seeds
    is_on_accounts = seeds.roots.shape[1] == 1
    blocks = [inputs.tabular]
    if has_derived_features and not is_on_accounts:
        amounts = inputs.tabular.values[:, inputs.tabular.descriptions.index(PAYMENT_AMOUNT)]
        blocks.append(build_amount_trend_features(feature_store, seeds, amounts))
    yield TABULAR_MODEL, FeatureBlock.concatenate(blocks)

    blocks = [feature_store.build_neighbor_features(seeds, known_bad)]
    if has_derived_features and is_on_accounts:
        blocks.append(build_exact_neighborhood_features(feature_store, seeds, known_bad))
    yield NEIGHBOR_MODEL, FeatureBlock.concatenate(blocks)

    if inputs.flows:
        yield FLOW_MODEL, inputs.flows
    yield EMBEDDING_MODEL, inputs.embeddings


def map_batches(compute: Callable[[np.ndarray], np.ndarray], seeds: TemporalSeeds, stage_name: str) -> np.ndarray:
    """Return the rows that `compute` gives for batches of indices into `seeds`, in the order of `seeds`.

    Batches run on as many threads as torch has. Those of accounts run one decision time after another, since only one
    `CounterpartyGraph` is cached.
    """
    indices = np.arange(seeds.example_count)
    if len(indices) <= BATCH_SIZE:
        return compute(indices)
    is_on_accounts = seeds.roots.shape[1] == 1
    times = seeds.decision_time * is_on_accounts
    groups = [indices[times == time] for time in np.unique(times)]
    results = []
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # otherwise each thread would start its own OpenMP threads
    try:
        with create_progress_bar(stage_name, len(indices), "examples") as progress:
            for group in groups:
                batches = (group[rows] for rows in iter_chunk_slices(len(group), BATCH_SIZE))
                for result in map_with_prefetch(compute, batches, thread_count):
                    results.append(result)
                    progress.update(len(result))
    finally:
        torch.set_num_threads(thread_count)
    values = np.concatenate(results)
    return values[np.concatenate(groups).argsort()] if len(groups) > 1 else values
