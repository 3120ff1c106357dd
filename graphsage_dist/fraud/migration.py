"""Derive the `StudyEncoding` of a study that an earlier release stored without one.

These rules must keep giving the folds and the training cutoff that such a study was trained with.
"""

from typing import Any

import numpy as np

from graphsage_dist.config import FeaturesConfig, FraudConfig, from_json
from graphsage_dist.fraud.encoding import StudyEncoding, fit_scalers
from graphsage_dist.fraud.event_graph import EventGraph
from graphsage_dist.fraud.examples import compute_labeled_type_mask
from graphsage_dist.fraud.labels import FraudLabels
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.graph.time_range import DAY_MILLISECONDS
from graphsage_dist.utils.time import parse_iso_timestamp

FOLD_COUNT = 5


def derive_encoding(snapshot: Snapshot, record: dict[str, Any]) -> StudyEncoding:
    """Return the encoding of the study whose fraud.json is `record`, from the `snapshot` that it was trained on."""
    config = from_json(FraudConfig, record["settings"]["fraud"])
    labels = FraudLabels.read(snapshot, config)
    event_graph = EventGraph(snapshot, labels.payment_known_times)
    folds = np.zeros(event_graph.node_count, np.int8)
    if labels.known_times is None:
        training_cutoff = max(event_graph.latest_time, 0) + 1
        accounts = _shuffle_accounts(event_graph, labels, record["seed"])
        folds[accounts] = np.arange(len(accounts)) % FOLD_COUNT
    else:
        training_cutoff = _find_training_cutoff(event_graph, labels, config, record)
    scalers = fit_scalers(snapshot, training_cutoff, from_json(FeaturesConfig, record["settings"]["features"]))
    return StudyEncoding(scalers, event_graph.event_lists, folds)


def _shuffle_accounts(event_graph: EventGraph, labels: FraudLabels, seed: int) -> np.ndarray:
    """Return the nodes of the labelled types, ordered by their label and then at random."""
    accounts = np.flatnonzero(compute_labeled_type_mask(event_graph, labels))
    has_explicit_negatives = (labels.has_label & ~labels.is_fraud).any()
    is_usable = labels.has_label[accounts] | ~has_explicit_negatives
    random_keys = np.random.default_rng(seed).random(len(accounts))
    return accounts[np.lexsort((random_keys, labels.is_fraud[accounts], is_usable))]


def _find_training_cutoff(
    event_graph: EventGraph, labels: FraudLabels, config: FraudConfig, record: dict[str, Any]
) -> int:
    """Return the end of the training period, including the milliseconds that the times in `record` omit."""
    if not labels.is_on_payments:
        test_end = parse_iso_timestamp(config.test_until) if config.test_until else event_graph.latest_time + 1
        horizon = round(config.horizon_days * DAY_MILLISECONDS)
        return test_end - round((test_end - parse_iso_timestamp(record["test_from"])) / horizon) * horizon
    if config.test_from:
        test_start = parse_iso_timestamp(config.test_from)
    else:
        assert event_graph.regular_range
        times = event_graph.transactions.time[event_graph.regular_range.contains(event_graph.transactions.time)]
        test_start = int(np.quantile(times, 1 - config.test_share, method="higher"))
    return test_start - round((config.delay_days or 0) * DAY_MILLISECONDS)
