"""Score many payments or all accounts with a stored model. Each gets the score that `serve` gives it on that graph."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.embeddings.table import find_node_rows
from graphsage_dist.features.scaling import FeatureScaler
from graphsage_dist.fraud.event_graph import scale_amounts
from graphsage_dist.fraud.feature_store import PaymentInputs
from graphsage_dist.fraud.payments import Payments
from graphsage_dist.fraud.scorer import ExampleInputs
from graphsage_dist.fraud.stored_study import StoredStudy
from graphsage_dist.fraud.temporal_sampler import EVENT_TABLE
from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.utils.arrays import iter_chunk_slices
from graphsage_dist.utils.logging import create_progress_bar, log

EXAMPLES_PER_CHUNK = 1 << 15  # bounds the memory of the feature matrices


def score_payments(study: StoredStudy, payments: Payments) -> pa.Table:
    """Return `payments` with their `score`, each as of its own time. Their endpoints must be in the study's graph.

    The score is null for a link, and for a payment of an edge type that the model never saw.
    """
    feature_store = study.feature_store
    event_graph = feature_store.event_graph
    is_scored = payments.has_edge_types(event_graph.snapshot.schema.edge_types) & (
        payments.transactions.time != NO_TIME
    )
    scored_payments = payments.take(np.flatnonzero(is_scored))
    _warn_about_unseen_categories(feature_store.scalers[EVENT_TABLE], scored_payments.columns)
    node_indices = find_node_rows(feature_store.node_ids, payments.nodes).astype(np.int64)

    def build_inputs(rows: slice) -> ExampleInputs:
        sources, targets, amounts, times = scored_payments.transactions.take(rows)
        columns = scored_payments.columns[rows]
        seeds = event_graph.build_seeds(node_indices[np.c_[sources, targets]], times, amounts, study.config.window_days)
        event_inputs = np.c_[scale_amounts(amounts), feature_store.scalers[EVENT_TABLE].transform_table(columns)]
        baseline_scores = None
        if study.config.baseline:
            baseline_scores = columns[study.config.baseline].cast(pa.float64(), safe=False).to_numpy()
        return study.build_inputs(feature_store, seeds, PaymentInputs(amounts, event_inputs), baseline_scores)

    scores = np.zeros(payments.row_count)
    scores[is_scored] = _predict_in_chunks(study, scored_payments.row_count, build_inputs)
    return payments.to_table().append_column("score", pa.array(scores, mask=~is_scored))


def score_accounts(study: StoredStudy) -> pa.Table:
    """Return the `id`, `type`, `score` and `known_bad` of all nodes of the labelled types, at the end of the data."""
    feature_store = study.feature_store
    event_graph = feature_store.event_graph
    has_labeled_type = np.isin(event_graph.snapshot.schema.node_types, study.labeled_node_types)
    accounts = np.flatnonzero(np.repeat(has_labeled_type, event_graph.node_type_counts))

    def build_inputs(rows: slice) -> ExampleInputs:
        roots = accounts[rows]
        times = np.full(len(roots), max(event_graph.latest_time, 0) + 1)
        seeds = event_graph.build_seeds(roots[:, None], times, np.zeros(len(roots)), study.config.window_days)
        baseline_scores = None if study.labels.baseline_scores is None else study.labels.baseline_scores[roots]
        return study.build_inputs(feature_store, seeds, None, baseline_scores)

    scores = _predict_in_chunks(study, len(accounts), build_inputs)
    table = feature_store.node_ids.take(accounts).append_column("score", [scores])
    return table.append_column("known_bad", [study.labels.is_fraud[accounts]])


def _warn_about_unseen_categories(scaler: FeatureScaler, columns: pa.Table) -> None:
    for encoder in scaler.attributes:
        if encoder.kind != "category":
            continue
        values = columns[encoder.name].cast(pa.string()).drop_null()
        unseen_values = values.filter(pc.invert(pc.is_in(values, pa.array(encoder.categories, pa.string()))))
        if len(unseen_values):
            log.warning(
                "  %s payments have a value in the column %r that did not occur in training, such as %r. "
                "The model knows %s.",
                f"{len(unseen_values):,}",
                encoder.name,
                unseen_values[0].as_py(),
                ", ".join(map(repr, encoder.categories)),
            )


def _predict_in_chunks(
    study: StoredStudy, example_count: int, build_inputs: Callable[[slice], ExampleInputs]
) -> np.ndarray:
    scores = np.empty(example_count)
    with create_progress_bar("score", example_count, "examples") as progress:
        for rows in iter_chunk_slices(example_count, EXAMPLES_PER_CHUNK):
            scores[rows] = study.predict_probabilities(study.feature_store, build_inputs(rows))
            progress.update(rows.stop - rows.start)
    return scores
