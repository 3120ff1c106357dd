"""Select the examples (cases) of a fraud experiment, and split them into training, test and alert sets.

An example is a payment or an account at a decision time: the time at which it is scored. A fraud is known from the
time at which it was reported. Times are milliseconds since 1970.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphsage_dist.config import FraudConfig
from graphsage_dist.errors import InputError
from graphsage_dist.fraud.downsampling import compute_sampling_rates, compute_turnovers
from graphsage_dist.fraud.event_graph import EventGraph
from graphsage_dist.fraud.folds import (
    FOLD_COUNT,
    NOT_VALIDATED,
    assign_halves,
    assign_validation_folds,
    find_fold_groups,
)
from graphsage_dist.fraud.labels import FraudLabels, build_known_bad
from graphsage_dist.fraud.temporal_sampler import NEVER, KnownBadAccounts
from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.graph.time_range import DAY_MILLISECONDS
from graphsage_dist.utils.time import format_iso_timestamp, parse_datetime, to_epoch_milliseconds

MIN_TRAINING_EXAMPLES_PER_CLASS = 10
NO_FOLDS = np.zeros(0, np.int8)  # for labels with dates
HISTORY_FRACTION = 0.25  # by default, the earliest transactions serve only as the history of the first examples


class ExampleSplit(NamedTuple):
    """The examples that one set of models trains on and scores, as indices into `Examples`."""

    training_indices: np.ndarray
    training_labels: np.ndarray  # as far as they were known when the test period began
    sampling_rates: np.ndarray  # the probability that downsampling keeps each training example if it has no fraud
    halves: np.ndarray  # 0 or 1 for each training example, equal within an account or a ring
    # Each fold is predicted by models that train on all other training examples: the latest period, or both `halves`.
    validation_folds: np.ndarray
    scored_indices: np.ndarray
    known_bad: KnownBadAccounts  # the labels that the models may use as features of neighbors

    @property
    def has_validation_period(self) -> bool:
        return bool((self.validation_folds == NOT_VALIDATED).any())


class ExperimentPeriods(NamedTuple):
    train_start: int
    test_start: int
    test_end: int


@dataclass(frozen=True)
class Examples:
    """All examples of an experiment. Each array has a row for each example."""

    subject_index: np.ndarray  # the global index of the transaction or of the node
    decision_time: np.ndarray
    embedding_cutoff: np.ndarray  # embeddings and flow features use the graph before it; at most `decision_time`
    is_fraud: np.ndarray
    test_mask: np.ndarray  # the examples that the metrics are computed on
    alert_mask: np.ndarray  # the examples that are ranked in the alert list
    splits: list[ExampleSplit]  # one for a split by time, or one for each cross-validation fold
    training_cutoff: int  # the end of the training period
    periods: dict[str, str]  # ISO times, as keys of fraud.json


def select_examples(
    event_graph: EventGraph, labels: FraudLabels, config: FraudConfig, seed: int, folds: np.ndarray | None = None
) -> Examples:
    """Return the examples for `labels`. Raise InputError if there are too few to train or test on.

    `folds` gives each node's cross-validation fold, and is required if the labels have no dates.
    """
    rng = np.random.default_rng(seed)
    if labels.known_times is None:
        assert folds is not None
        examples = _select_undated_accounts(event_graph, labels, config, rng, folds)
    elif labels.is_on_payments:
        examples = _select_payments(event_graph, labels, labels.known_times, config, rng)
    else:
        examples = _select_dated_accounts(event_graph, labels, labels.known_times, config, rng)
    if not examples.is_fraud[examples.test_mask].any():
        raise InputError("There are no frauds to test on. Check fraud.label and fraud.test_from.")
    return examples


def _build_split(
    training_indices: np.ndarray,
    labels: np.ndarray,
    sampling_rates: np.ndarray,
    groups: np.ndarray,
    decision_times: np.ndarray,
    scored_indices: np.ndarray,
    known_bad: KnownBadAccounts,
    rng: np.random.Generator,
    label_delay: int = 0,
) -> ExampleSplit:
    """Return a split. The first five arguments have a row for each training example; `groups` share a half."""
    positive_count, negative_count = int(labels.sum()), int((~labels).sum())
    if min(positive_count, negative_count) < MIN_TRAINING_EXAMPLES_PER_CLASS:
        raise InputError(
            f"There are {positive_count:,} frauds and {negative_count:,} other examples to train on. "
            f"Training needs {MIN_TRAINING_EXAMPLES_PER_CLASS} of each. Check fraud.label and fraud.test_from."
        )
    halves = assign_halves(groups, labels, rng)
    validation_folds = assign_validation_folds(decision_times, labels, halves, label_delay)
    return ExampleSplit(training_indices, labels, sampling_rates, halves, validation_folds, scored_indices, known_bad)


def _select_payments(
    event_graph: EventGraph, labels: FraudLabels, known_times: np.ndarray, config: FraudConfig, rng: np.random.Generator
) -> Examples:
    """Return one example for each payment, with the payment's timestamp as its decision time.

    Training ends fraud.delay_days before the test, so that the training labels are known by then. Payments in the last
    fraud.delay_days of the data, or after the last labeled one, are scored but excluded from the metrics, since their
    labels may be incomplete.
    """
    last_labeled_time = event_graph.transactions.time.max(initial=NO_TIME, where=labels.has_label)
    train_start, test_start, test_end = _resolve_periods(event_graph, config, last_labeled_time)
    label_delay = round((config.delay_days or 0) * DAY_MILLISECONDS)
    train_end = test_start - label_delay
    times = event_graph.transactions.time
    labeled_edge_types = event_graph.edge_type_indices[labels.has_label]
    is_eligible = np.isin(event_graph.edge_type_indices, labeled_edge_types) & (times != NO_TIME)
    is_usable = labels.is_usable & (times <= last_labeled_time)

    training_payments = np.flatnonzero(is_eligible & is_usable & (times >= train_start) & (times < train_end))
    training_labels = known_times[training_payments] < test_start
    sampling_rates = compute_sampling_rates(training_labels, config.negatives)
    is_sampled = training_labels | (rng.random(len(sampling_rates)) < sampling_rates)
    training_payments = training_payments[is_sampled]
    # By default a payment with an outlying future date is scored too, but it is never in the test set.
    scoring_end = test_end if config.test_until else NEVER
    scored_payments = np.flatnonzero(is_eligible & (times >= test_start) & (times < scoring_end))

    payments = np.r_[training_payments, scored_payments]
    is_scored = np.arange(len(payments)) >= len(training_payments)
    has_final_label = is_usable[payments] & (times[payments] <= event_graph.latest_time - label_delay)
    split = _build_split(
        np.flatnonzero(~is_scored),
        training_labels[is_sampled],
        sampling_rates[is_sampled],
        event_graph.transactions.source[training_payments],
        times[training_payments],
        np.flatnonzero(is_scored),
        build_known_bad(labels, config, NO_FOLDS, 0),
        rng,
        label_delay,
    )
    return Examples(
        subject_index=payments,
        decision_time=times[payments],
        embedding_cutoff=np.where(is_scored, test_start, train_start),
        is_fraud=labels.is_fraud[payments],
        test_mask=is_scored & has_final_label,
        alert_mask=is_scored,
        splits=[split],
        training_cutoff=train_end,
        periods={
            "train_from": format_iso_timestamp(train_start),
            "train_until": format_iso_timestamp(train_end),
            "test_from": format_iso_timestamp(test_start),
        },
    )


def _select_dated_accounts(
    event_graph: EventGraph, labels: FraudLabels, known_times: np.ndarray, config: FraudConfig, rng: np.random.Generator
) -> Examples:
    """Return an example every fraud.horizon_days for each account that has a payment and is not yet known as fraud.

    An example is positive if its account is reported within the horizon. The alerts use the last decision time.
    """
    train_start, test_start, test_end = _resolve_periods(event_graph, config)
    horizon = round(config.horizon_days * DAY_MILLISECONDS)
    schedule = np.arange(test_end, train_start - 1, -horizon)[::-1]  # the decision times; the last is `test_end`
    # Round `test_start` up to a decision time, but keep it before the last one, whose outcomes are not known yet.
    latest_test_start = schedule[-2] if len(schedule) > 1 else schedule[-1]
    test_start = min(schedule[schedule >= test_start][0], latest_test_start)

    first_payment_times = _find_first_payment_times(event_graph)
    has_labeled_type = compute_labeled_type_mask(event_graph, labels)
    accounts_by_time = [
        np.flatnonzero(has_labeled_type & (first_payment_times < time) & (known_times >= time)) for time in schedule
    ]
    accounts = np.concatenate(accounts_by_time)
    times = np.repeat(schedule, list(map(len, accounts_by_time)))
    is_positive = known_times[accounts] < times + horizon

    # Omit an example whose account is reported after its horizon but before `test_start`: its label is ambiguous.
    training_rows = np.flatnonzero((times < test_start) & labels.is_usable[accounts])
    is_unreported = known_times[accounts[training_rows]] >= test_start
    training_rows = training_rows[is_positive[training_rows] | is_unreported]
    turnovers = np.zeros(len(accounts))
    for time in schedule[schedule < test_start]:
        turnovers[times == time] = compute_turnovers(event_graph, time)[accounts[times == time]]
    sampling_rates = compute_sampling_rates(is_positive[training_rows], config.negatives, turnovers[training_rows])
    is_sampled = is_positive[training_rows] | (rng.random(len(sampling_rates)) < sampling_rates)
    training_rows = training_rows[is_sampled]
    rows = np.r_[training_rows, np.flatnonzero(times >= test_start)]
    accounts = accounts[rows]
    times = times[rows]
    is_positive = is_positive[rows]

    is_scored = times >= test_start
    has_final_label = (times < test_end) & (is_positive | (known_times[accounts] == NEVER)) & labels.is_usable[accounts]
    split = _build_split(
        np.flatnonzero(~is_scored),
        is_positive[~is_scored],
        sampling_rates[is_sampled],
        accounts[~is_scored],
        times[~is_scored],
        np.flatnonzero(is_scored),
        build_known_bad(labels, config, NO_FOLDS, 0),
        rng,
    )
    return Examples(
        subject_index=accounts,
        decision_time=times,
        embedding_cutoff=times,
        is_fraud=is_positive,
        test_mask=is_scored & has_final_label,
        alert_mask=times == test_end,
        splits=[split],
        training_cutoff=int(test_start),
        periods={
            "train_from": format_iso_timestamp(schedule[0]),
            "test_from": format_iso_timestamp(test_start),
            "alerts_at": format_iso_timestamp(test_end),
        },
    )


def _select_undated_accounts(
    event_graph: EventGraph,
    labels: FraudLabels,
    config: FraudConfig,
    rng: np.random.Generator,
    folds: np.ndarray,
) -> Examples:
    """Return one example for each account at the end of the data, with a split for each of the nodes' `folds`."""
    accounts = np.flatnonzero(compute_labeled_type_mask(event_graph, labels))
    is_fraud = labels.is_fraud[accounts]
    is_usable = labels.is_usable[accounts]
    decision_time = max(event_graph.latest_time, 0) + 1
    times = np.full(len(accounts), decision_time)
    turnovers = compute_turnovers(event_graph, decision_time)[accounts]

    splits = []
    for fold in range(FOLD_COUNT):
        is_held_out = folds[accounts] == fold
        rows = np.flatnonzero(is_usable & ~is_held_out)
        sampling_rates = compute_sampling_rates(is_fraud[rows], config.negatives, turnovers[rows])
        is_sampled = is_fraud[rows] | (rng.random(len(rows)) < sampling_rates)
        rows = rows[is_sampled]
        groups = find_fold_groups(event_graph, labels.is_fraud & (folds != fold), config)[accounts[rows]]
        known_bad = build_known_bad(labels, config, folds, fold)
        scored_rows = np.flatnonzero(is_held_out)
        splits.append(
            _build_split(
                rows, is_fraud[rows], sampling_rates[is_sampled], groups, times[rows], scored_rows, known_bad, rng
            )
        )
    return Examples(
        subject_index=accounts,
        decision_time=times,
        embedding_cutoff=times,
        is_fraud=is_fraud,
        test_mask=is_usable,
        alert_mask=np.ones(len(accounts), bool),
        splits=splits,
        training_cutoff=int(decision_time),
        periods={},
    )


def _find_first_payment_times(event_graph: EventGraph) -> np.ndarray:
    """Return the time of each node's first payment, sent or received, or NEVER if it has none."""
    transactions = event_graph.transactions
    payment_times = np.where(transactions.time == NO_TIME, NEVER, transactions.time)
    first_times = np.full(event_graph.node_count, NEVER)
    for endpoints in (transactions.source, transactions.target):
        np.minimum.at(first_times, endpoints, payment_times)
    return first_times


def compute_labeled_type_mask(event_graph: EventGraph, labels: FraudLabels) -> np.ndarray:
    """Return a mask of the nodes whose node type has at least one labeled node."""
    node_type_indices = np.repeat(np.arange(len(event_graph.node_type_counts)), event_graph.node_type_counts)
    return np.isin(node_type_indices, node_type_indices[labels.has_label])


def _resolve_periods(event_graph: EventGraph, config: FraudConfig, last_labeled_time: int = NEVER) -> ExperimentPeriods:
    """Return the configured periods.

    An unset start defaults to a quantile of the payment times up to `last_labeled_time`, without outliers.
    """
    if not event_graph.regular_range:
        raise InputError("The transactions have no times, so labels with dates cannot be used. Remove fraud.known.")
    times = event_graph.transactions.time[event_graph.regular_range.contains(event_graph.transactions.time)]
    default_train_start, default_test_start = np.quantile(
        times[times <= max(last_labeled_time, times.min())], [HISTORY_FRACTION, 1 - config.test_share], method="higher"
    )
    periods = ExperimentPeriods(
        _parse_time_setting("fraud.train_from", config.train_from, default_train_start),
        _parse_time_setting("fraud.test_from", config.test_from, default_test_start),
        _parse_time_setting("fraud.test_until", config.test_until, times.max() + 1),
    )
    if not times.min() < periods.train_start < periods.test_start < periods.test_end:
        listed_times = ", ".join(map(format_iso_timestamp, (times.min(), *periods)))
        raise InputError(
            "The data's start, fraud.train_from, fraud.test_from and fraud.test_until are out of order: "
            f"{listed_times}. Each must be later than the one before."
        )
    return periods


def _parse_time_setting(key: str, text: str | None, default_time: int) -> int:
    given_time = parse_datetime(key, text)
    return to_epoch_milliseconds(given_time) if given_time else int(default_time)
