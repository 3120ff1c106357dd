"""Train the models of one train/test split, and select and calibrate one of them on the validation examples."""

from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import lightgbm
import numpy as np
import torch

from graphsage_dist.fraud.examples import ExampleSplit
from graphsage_dist.fraud.feature_store import FeatureStore
from graphsage_dist.fraud.features import FeatureBlock
from graphsage_dist.fraud.folds import HALF_COUNT, IN_GAP
from graphsage_dist.fraud.gnn_pair import GNN_OUTPUT_WIDTH, GnnPair
from graphsage_dist.fraud.metrics import compare_models, fit_calibration
from graphsage_dist.fraud.model_names import GNN_MODEL, MODELS_BY_SETTING
from graphsage_dist.fraud.scorer import (
    GNN_FEATURE_GROUP,
    SCORER_FILE,
    ExampleInputs,
    FraudScorer,
    iter_model_blocks,
    map_batches,
)
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.threads import map_with_prefetch
from graphsage_dist.utils.versioned_json import write_json
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import RunSettings

BOOSTING_ROUNDS = 200
# Frauds are rare, so leaves may be small. `min_gain_to_split` and `max_delta_step` limit the resulting overfitting.
LIGHTGBM_PARAMETERS = {
    "objective": "binary",
    "learning_rate": 0.05,
    "num_leaves": 16,
    "min_data_in_leaf": 10,
    "min_gain_to_split": 1,
    "max_delta_step": 1.5,
    "lambda_l2": 5,
    "feature_fraction": 0.4,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,  # several models train at once, which scales better
    "verbose": -1,
}
MIN_GNN_FRACTION = 0.1  # the GNNs score at least this fraction of the examples, the highest-ranked ones
GNN_EXAMPLES_PER_FRAUD = 5  # and at least this many times the fraud rate
STANDARD_ERRORS_PER_INTERVAL = 3.92  # the width of a 95% interval


class Validation(NamedTuple):
    """The outcome of one split's model selection."""

    selected_model: str
    pr_auc_by_model: dict[str, float]
    example_count: int  # before downsampling
    fraud_count: int
    is_later_period: bool  # otherwise it is a cross-validation over the two halves


def train_scorer(
    feature_store: FeatureStore,
    inputs: ExampleInputs,
    split: ExampleSplit,
    settings: RunSettings,
    workspace: Workspace,
    directory: Path,
) -> tuple[FraudScorer, Validation]:
    """Train all models on the split's rows of `inputs`, and write them to `directory`. A finished GNN is reused.

    Each tree model is first trained without the validation examples, which select the model and fit its calibration.
    The stored trees are then trained on all examples, because the latest frauds are the most informative.
    """
    config = feature_store.config
    inputs = inputs.take(split.training_indices)
    gnn_pair = None
    if config.model in ("auto", "gnn"):
        gnn_pair = GnnPair.train(
            feature_store, inputs.seeds, inputs.tabular.values, split, settings, workspace, directory
        )

    log.info("  training the tree models")
    features, widths = _build_training_features(feature_store, inputs, split, gnn_pair)
    weights = np.where(split.training_labels, 1, 1 / split.sampling_rates)
    trees, validation_logits = _train_trees(features.values, widths, split, weights, settings.seed)

    is_validation = split.validation_folds >= 0
    labels = split.training_labels[is_validation]
    validation_weights = weights[is_validation]
    gnn_record = {}
    if gnn_pair:
        *_, previous_logits, gnn_logits = validation_logits.values()
        threshold = _compute_gnn_threshold(previous_logits, labels, validation_weights)
        validation_logits[GNN_MODEL] = np.where(previous_logits >= threshold, gnn_logits, previous_logits)
        gnn_record = gnn_pair.to_json() | {"gnn_threshold": threshold}
    accounts = inputs.seeds.roots[is_validation, 0]
    metrics = compare_models(validation_logits, labels, accounts, 0, settings.seed, validation_weights)
    selected_model = MODELS_BY_SETTING.get(config.model) or select_model(metrics)
    log.info("  selected the model %r", selected_model)

    record = {
        "origins": features.group_names,
        "features": [description.name for description in features.descriptions],
        "typical": _compute_typical_values(features.values[~split.training_labels], weights[~split.training_labels]),
        "derived_features": True,
        "models": list(widths),
        "selected": selected_model,
        "calibration": fit_calibration(validation_logits[selected_model], labels, validation_weights),
        "trees": trees,
    }
    directory.mkdir(exist_ok=True)
    write_json(directory / SCORER_FILE, record | gnn_record)
    validation = Validation(
        selected_model=selected_model,
        pr_auc_by_model={name: model_metrics["pr_auc"] for name, model_metrics in metrics.items()},
        example_count=round(validation_weights.sum()),
        fraud_count=int(labels.sum()),
        is_later_period=split.has_validation_period,
    )
    return FraudScorer.read(directory, split.known_bad), validation


def select_model(metrics: dict[str, dict]) -> str:
    """Return the first model whose PR-AUC is within one standard error of the best. See `compare_models`."""
    best_name = max(metrics, key=lambda name: metrics[name]["pr_auc"])
    for name, gains in metrics[best_name]["gains"].items():
        lower_bound, upper_bound = gains["pr_auc"]
        standard_error = (upper_bound - lower_bound) / STANDARD_ERRORS_PER_INTERVAL
        if metrics[best_name]["pr_auc"] - metrics[name]["pr_auc"] <= standard_error:
            return name
    return best_name


def _build_training_features(
    feature_store: FeatureStore,
    inputs: ExampleInputs,
    split: ExampleSplit,
    gnn_pair: GnnPair | None,
) -> tuple[FeatureBlock, dict[str, int]]:
    """Return the last model's features, and each model's number of leading columns.

    An example gets the outputs of the GNN that did not train on it.
    """

    def build_blocks(rows: np.ndarray) -> dict[str, FeatureBlock]:
        batch = inputs.take(rows)
        blocks = dict(iter_model_blocks(feature_store, batch, split.known_bad))
        if gnn_pair:
            outputs = np.empty((len(rows), GNN_OUTPUT_WIDTH), np.float32)
            for half in range(HALF_COUNT):
                if (mask := split.halves[rows] == half).any():
                    seeds, tabular_values = batch.seeds.take(mask), batch.tabular.values[mask]
                    [outputs[mask]] = gnn_pair.compute_outputs(
                        feature_store, seeds, tabular_values, split.known_bad, slice(half, half + 1)
                    )
            blocks[GNN_MODEL] = FeatureBlock.from_group(GNN_FEATURE_GROUP, outputs)
        return blocks

    first_blocks = build_blocks(np.arange(1))
    widths = accumulate(block.values.shape[1] for block in first_blocks.values())
    values = map_batches(
        lambda rows: FeatureBlock.concatenate(list(build_blocks(rows).values())).values, inputs.seeds, "features"
    )
    features = FeatureBlock.concatenate(list(first_blocks.values()))._replace(values=values)
    return features, dict(zip(first_blocks, widths, strict=True))


def _train_trees(
    values: np.ndarray, widths: dict[str, int], split: ExampleSplit, weights: np.ndarray, seed: int
) -> tuple[list[str], dict[str, np.ndarray]]:
    """Return each model in LightGBM's text format, and by model name, the held-out logits of the validation examples.

    A logit is relative to that of the fraud rate. The initial scores undo the downsampling, which raises an example's
    odds by the inverse of its sampling rate.
    """
    labels, folds = split.training_labels, split.validation_folds
    initial_scores = np.log(labels.sum() / weights[~labels].sum() / split.sampling_rates)
    parameters = LIGHTGBM_PARAMETERS | {"seed": seed % 2**31}  # LightGBM's seed is a signed 32-bit integer

    def train_model(width: int) -> tuple[str, np.ndarray]:
        dataset = lightgbm.Dataset(values[:, :width], labels, init_score=initial_scores, params=parameters)
        trees = lightgbm.train(parameters, dataset, BOOSTING_ROUNDS).model_to_string()
        logits = np.empty(len(labels))
        for fold in np.unique(folds[folds >= 0]):
            subset = dataset.subset(np.flatnonzero((folds != fold) & (folds != IN_GAP)).tolist())
            booster = lightgbm.train(parameters, subset, BOOSTING_ROUNDS)
            logits[folds == fold] = booster.predict(values[folds == fold, :width], raw_score=True, num_threads=1)
        return trees, logits[folds >= 0]

    results = list(map_with_prefetch(train_model, widths.values(), torch.get_num_threads()))
    return [trees for trees, _ in results], {name: logits for name, (_, logits) in zip(widths, results, strict=True)}


def _compute_gnn_threshold(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """Return the logit of the model before the GNNs' from which an example is scored by the GNNs."""
    fraction = np.clip(GNN_EXAMPLES_PER_FRAUD * np.average(labels, weights=weights), MIN_GNN_FRACTION, 1)
    return float(np.quantile(logits, 1 - fraction, weights=weights, method="inverted_cdf"))


def _compute_typical_values(values: np.ndarray, weights: np.ndarray) -> list[float | None]:
    """Return each column's weighted median without NaN, or None if it has no other values."""
    medians: list[float | None] = []
    for column in values.T:
        is_valid = np.isfinite(column)
        has_values = is_valid.any()
        median = (
            np.quantile(column[is_valid], 0.5, weights=weights[is_valid], method="inverted_cdf") if has_values else None
        )
        medians.append(None if median is None else float(median))
    return medians
