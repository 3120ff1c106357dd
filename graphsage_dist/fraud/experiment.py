"""The fraud experiment: train models with and without graph features, compare them, and rank and explain alerts.

An example is a payment or an account at a decision time. The experiment's output directory is called a study.
"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.config import FeaturesConfig, FraudConfig, GraphConfig
from graphsage_dist.errors import InputError
from graphsage_dist.fraud.alerts import ScoredSubjects, build_subject_table, check_alert_columns, write_alerts
from graphsage_dist.fraud.default_budgets import compute_default_fanouts
from graphsage_dist.fraud.encoding import StudyEncoding
from graphsage_dist.fraud.evaluation import ScoredTestExamples, evaluate_experiment, summarize_validation
from graphsage_dist.fraud.event_graph import EventGraph
from graphsage_dist.fraud.examples import select_examples
from graphsage_dist.fraud.explanations import explain_example
from graphsage_dist.fraud.feature_store import FeatureStore, PaymentInputs, open_feature_store
from graphsage_dist.fraud.features import build_embedding_features, build_flow_block
from graphsage_dist.fraud.folds import FOLD_COUNT, assign_folds, find_fold_groups, resolve_fold_setting
from graphsage_dist.fraud.labels import FraudLabels
from graphsage_dist.fraud.leak_check import check_for_leaking_columns
from graphsage_dist.fraud.point_in_time import compute_point_in_time_features
from graphsage_dist.fraud.scorer import ExampleInputs, FraudScorer
from graphsage_dist.fraud.scorer_training import train_scorer
from graphsage_dist.fraud.study_files import get_split_directory
from graphsage_dist.fraud.temporal_sampler import EVENT_TABLE
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.utils.cache_keys import compute_cache_key
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.versioned_json import FORMAT_VERSION, write_json
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.record_files import FRAUD_RECORD_FILE
from graphsage_dist.workspace.run import RunSettings

MISSING_BASELINE_SCORE = -1e300  # ranks last
FOLD_METHODS = {
    "rings": "cross-validation with each ring in one fold",
    "random": "cross-validation, which is optimistic",
}


class FraudExperiment:
    """One experiment on one snapshot. The constructor validates the settings and selects the examples.

    `run_settings` configure the unsupervised embeddings, the features, the seed and the cluster. `folds` gives each
    node's cross-validation fold if the labels have no dates, and by default follows fraud.folds.
    """

    # These are set by `run`.
    inputs: ExampleInputs
    scorers: list[FraudScorer]  # one for each split
    model_names: list[str]  # one for each column of `logits`
    logits: np.ndarray  # (examples, models), NaN for an example that is only trained on
    scores: np.ndarray  # (examples,) the calibrated probabilities from the selected model, likewise

    def __init__(
        self, snapshot: Snapshot, config: FraudConfig, run_settings: RunSettings, folds: np.ndarray | None = None
    ) -> None:
        self.labels = FraudLabels.read(snapshot, config)
        features = _resolve_features(snapshot, run_settings.features, self.labels.name, config)
        self.run_settings = replace(run_settings, features=features)
        check_alert_columns(snapshot, self.labels, config)
        check_for_leaking_columns(snapshot, self.labels, features, config)
        if config.model == "flows" and not features.flows:
            raise InputError("fraud.model=flows needs the money-flow features. Remove features.flows=false.")
        self.config = replace(config, num_neighbors=config.num_neighbors or compute_default_fanouts(snapshot))
        self.event_graph = EventGraph(snapshot, self.labels.payment_known_times)
        self.name = _compute_study_name(snapshot, self.config, self.run_settings, folds)
        if self.labels.known_times is None and folds is None:
            self.config = resolve_fold_setting(self.event_graph, self.labels.is_fraud, self.config)
            groups = find_fold_groups(self.event_graph, self.labels.is_fraud, self.config)
            folds = assign_folds(groups, self.labels.is_fraud, FOLD_COUNT, np.random.default_rng(run_settings.seed))
        self.examples = select_examples(self.event_graph, self.labels, self.config, run_settings.seed, folds)
        self._encoding: StudyEncoding | None = None

    @property
    def encoding(self) -> StudyEncoding:
        if self._encoding is None:
            self._encoding = StudyEncoding.fit(self.event_graph, self.examples, self.run_settings.features)
        return self._encoding

    def run(self, directory: Path, workspace: Workspace, graph_config: GraphConfig) -> dict[str, Any]:
        """Write the study to `directory`, which is in `workspace`, and return the content of its fraud.json.

        Trained networks in `directory` are reused. `graph_config` is for the Cypher query in each explanation.
        """
        directory.mkdir(parents=True, exist_ok=True)
        feature_store = self.build_feature_store()
        self.inputs = self._build_inputs(feature_store, workspace, directory)
        self._train_and_predict(feature_store, workspace, directory)

        log.info("  comparing the models, and explaining the top alerts")
        examples = self.examples
        alert_indices = np.flatnonzero(examples.alert_mask)
        alert_scores = self.scores[alert_indices]
        subjects = ScoredSubjects(
            examples.subject_index[alert_indices], examples.decision_time[alert_indices], alert_scores
        )
        explanations = write_alerts(
            directory,
            feature_store,
            self.labels,
            subjects,
            lambda row: self._explain_alert(feature_store, int(alert_indices[row]), graph_config),
        )
        self.encoding.write(directory)
        result = {
            "study": self.name,
            "snapshot": self.event_graph.snapshot.fingerprint,
            "label": self.labels.name,
            "node_types": self._list_labeled_node_types(),
            "method": "a later period" if self.labels.known_times is not None else FOLD_METHODS[self.config.folds],
            **examples.periods,
            **evaluate_experiment(self._collect_test_results(), self.config.alert_share, self.run_settings.seed),
            **summarize_validation(self._validations),
            "explanations": explanations,
            "seed": self.run_settings.seed,
            "settings": {
                "fraud": asdict(self.config),
                "features": asdict(self.run_settings.features),
                "model": asdict(self.run_settings.model),
                "train": asdict(self.run_settings.train),
            },
        }
        write_json(directory / FRAUD_RECORD_FILE, result)
        return result

    def build_example_table(self, example_indices: np.ndarray) -> pa.Table:
        """Return the ids and labels of some examples, in the columns of alerts.parquet without the score."""
        return build_subject_table(self.event_graph, self.labels, self.examples.subject_index[example_indices])

    def _list_labeled_node_types(self) -> list[str]:
        if self.labels.is_on_payments:
            return []
        node_types = self.event_graph.read_nodes(["type"])["type"]
        return sorted(pc.unique(node_types.filter(self.labels.has_label)).to_pylist())

    def build_feature_store(self) -> FeatureStore:
        """Return a feature store of the snapshot, after writing its cached files if they do not exist."""
        return open_feature_store(self.event_graph, self.config, self.labels.name, self.encoding.scalers)

    def _build_inputs(self, feature_store: FeatureStore, workspace: Workspace, directory: Path) -> ExampleInputs:
        event_graph = self.event_graph
        subject_indices = self.examples.subject_index
        if self.labels.is_on_payments:
            sources, targets, amounts, _ = event_graph.transactions.take(subject_indices)
            roots = np.stack([sources, targets], axis=1)
            # Select each transaction's first event. A fraud has a second event, at the time that it became known.
            event_indices = np.unique(event_graph.event_transactions, return_index=True)[1][subject_indices]
            payments = PaymentInputs(amounts, feature_store.read_inputs(EVENT_TABLE, event_indices))
        else:
            roots = subject_indices[:, None]
            amounts = np.zeros(len(subject_indices))
            payments = None
        seeds = event_graph.build_seeds(roots, self.examples.decision_time, amounts, self.config.window_days)
        root_embeddings, root_flows = compute_point_in_time_features(
            event_graph, roots, self.examples.embedding_cutoff, self.run_settings, workspace, directory
        )
        embedding_features = build_embedding_features(seeds, root_embeddings)
        del root_embeddings  # `embedding_features` is a copy
        flow_features = None if root_flows is None else build_flow_block(seeds, root_flows)
        baseline_scores = None if self.labels.baseline_scores is None else self.labels.baseline_scores[subject_indices]
        tabular_features = feature_store.build_tabular_features(seeds, payments, baseline_scores)
        return ExampleInputs(seeds, tabular_features, flow_features, embedding_features)

    def _train_and_predict(self, feature_store: FeatureStore, workspace: Workspace, directory: Path) -> None:
        self.scorers = []
        self._validations = []
        for split_index, split in enumerate(self.examples.splits):
            labels = split.training_labels
            log.info("  %s examples to train on, %s of them frauds", f"{len(labels):,}", f"{labels.sum():,}")
            split_directory = get_split_directory(directory, split_index)
            scorer, validation = train_scorer(
                feature_store, self.inputs, split, self.run_settings, workspace, split_directory
            )
            self.scorers.append(scorer)
            self._validations.append(validation)

        self.model_names = self.scorers[0].model_names
        self.logits = np.full((len(self.examples.subject_index), len(self.model_names)), np.nan)
        self.scores = np.full(len(self.logits), np.nan)
        for scorer, split in zip(self.scorers, self.examples.splits, strict=True):
            rows = split.scored_indices
            self.logits[rows] = scorer.predict_all_logits(feature_store, self.inputs.take(rows))
            self.scores[rows] = scorer.calibration.to_probability(self.logits[rows, scorer.selected_index])

    def _collect_test_results(self) -> ScoredTestExamples:
        """Return the test examples' scores from each model, after the user's existing score if there is one."""
        test_mask = self.examples.test_mask
        scores_by_model = {}
        if self.labels.baseline_scores is not None:
            baseline_scores = self.labels.baseline_scores[self.examples.subject_index[test_mask]]
            scores_by_model["existing score"] = np.nan_to_num(baseline_scores, nan=MISSING_BASELINE_SCORE)
        scores_by_model.update(zip(self.model_names, self.logits[test_mask].T, strict=True))
        return ScoredTestExamples(
            scores_by_model=scores_by_model,
            probabilities=self.scores[test_mask],
            is_fraud=self.examples.is_fraud[test_mask],
            has_label=self.labels.has_label[self.examples.subject_index[test_mask]],
            accounts=self.inputs.seeds.roots[test_mask, 0],
        )

    def _explain_alert(
        self, feature_store: FeatureStore, example_index: int, graph_config: GraphConfig
    ) -> dict[str, Any]:
        [split_index] = [
            index for index, split in enumerate(self.examples.splits) if example_index in split.scored_indices
        ]
        example = self.inputs.take(np.array([example_index]))
        return explain_example(self.scorers[split_index], feature_store, example, graph_config, self.labels)


def _resolve_features(
    snapshot: Snapshot, features: FeaturesConfig, label_name: str, config: FraudConfig
) -> FeaturesConfig:
    """Return `features` with wildcards expanded to all columns but those that would leak the label."""
    leaking_names = {label_name, config.known} - {None}
    for name in (*features.attributes, *features.transactions, config.baseline):
        if name in leaking_names:
            raise InputError(
                f"The column {name!r} reveals the label, so it cannot be a feature. "
                "Remove it from features.attributes, features.transactions and fraud.baseline."
            )
    attribute_names, column_names = snapshot.select_feature_columns(features)
    return replace(
        features,
        attributes=tuple(name for name in attribute_names if name not in leaking_names),
        transactions=tuple(name for name in column_names if name not in leaking_names),
    )


def _compute_study_name(
    snapshot: Snapshot, config: FraudConfig, settings: RunSettings, folds: np.ndarray | None
) -> str:
    """Return the cache key of everything that determines the results. A command with the same key resumes the study."""
    name = compute_cache_key(
        FORMAT_VERSION,
        snapshot.fingerprint,
        settings.seed,
        settings.features,
        settings.model,
        settings.train,
        replace(config, property=None, live=True),
        settings.cluster.trainers,
        None if folds is None else folds.tobytes(),
    )
    if snapshot.erased_node_count:  # the models from before the erasure had other examples and folds
        return compute_cache_key(name, snapshot.erased_node_count)
    return name
