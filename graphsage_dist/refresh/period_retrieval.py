"""The monitor's retrieval metric: the previous version's embeddings against the pairs that are new since then.

A version is trained on its whole window, so only the next period has pairs that its embeddings have not seen. The
metric therefore describes the previous version. It causes warnings, but no refusal, which would keep that version live.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa

from graphsage_dist.embeddings.table import Embeddings, find_node_rows
from graphsage_dist.features.node_features import read_node_columns
from graphsage_dist.graph.schema import VALIDATION_PAIRS
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.models.retrieval import (
    MIN_RECALL_PAIRS,
    RECALL,
    NewPairs,
    compute_retrieval_metrics,
    describe_recall,
    is_recall_at_chance,
)
from graphsage_dist.refresh.monitor import MAX_BASELINE_PERIODS
from graphsage_dist.utils.arrays import allocate_scratch_array

MIN_RECALL_RATIO = 0.5  # the lowest ratio to the median recall of the earlier periods that causes no warning
MIN_SHORTFALL_DEVIATIONS = 4  # a smaller shortfall of retrieved pairs, in Poisson standard deviations, is noise


def compute_period_retrieval(snapshot: Snapshot, previous: Embeddings, previous_end: int) -> dict[str, Any]:
    """Return the overall retrieval metrics of `previous` on the pairs that first transact at or after `previous_end`.

    The pairs and the candidates are limited to nodes that are in `previous`, and that have a transaction in `snapshot`
    before `previous_end`, which is in milliseconds.
    """
    view = SnapshotView(snapshot, previous_end)
    nodes_by_type = [read_node_columns(view, index, ["id", "type"]) for index in range(len(view.schema.node_types))]
    previous_rows = find_node_rows(previous.nodes, pa.concat_tables(nodes_by_type))
    vectors_by_type = []
    candidate_indices_by_type = []  # for each of the view's nodes, its row in `vectors_by_type`, or -1
    for rows in np.split(previous_rows, np.cumsum(view.topology.node_counts)[:-1]):
        has_vector = rows >= 0
        vectors = allocate_scratch_array(view.directory, np.float32, int(has_vector.sum()), previous.vectors.shape[1])
        # The default `mode` would buffer the whole result in memory.
        vectors_by_type.append(previous.vectors.take(rows[has_vector], axis=0, out=vectors, mode="clip"))
        candidate_indices_by_type.append(np.where(has_vector, has_vector.cumsum() - 1, -1))

    pairs_by_type = {}
    for relation_index in view.topology.pair_counts[VALIDATION_PAIRS]:
        source_type, target_type, _ = view.topology.relations[relation_index]
        sources, targets = view.topology.get_pairs(VALIDATION_PAIRS, relation_index).T
        pairs = np.c_[candidate_indices_by_type[source_type][sources], candidate_indices_by_type[target_type][targets]]
        pairs_by_type[str(relation_index)] = NewPairs(
            pairs[(pairs >= 0).all(1)],
            vectors_by_type[source_type],
            vectors_by_type[target_type],
            has_one_node_type=source_type == target_type,
        )
    metrics, _ = compute_retrieval_metrics(pairs_by_type)
    return metrics


def check_period_retrieval(metrics: Mapping[str, Any], earlier_metrics: Sequence[Mapping[str, Any]]) -> list[str]:
    """Report a recall that is far below its median in `earlier_metrics` (oldest first), or no better than chance.

    Metrics of fewer than MIN_RECALL_PAIRS pairs are ignored, as are earlier ones without a recall.
    """
    pair_count = metrics["recall_pairs"]
    baseline_values = [item[RECALL] for item in earlier_metrics if item.get("recall_pairs", 0) >= MIN_RECALL_PAIRS]
    if baseline_values and pair_count >= MIN_RECALL_PAIRS:
        expected = median(baseline_values[-MAX_BASELINE_PERIODS:])
        is_significant = expected - metrics[RECALL] > MIN_SHORTFALL_DEVIATIONS * math.sqrt(expected / pair_count)
        if is_significant and metrics[RECALL] < MIN_RECALL_RATIO * expected:
            return [f"{describe_recall(metrics)}, usually {expected:.3g}"]
    if is_recall_at_chance(metrics):
        return [f"{describe_recall(metrics)}, which is no better than chance"]
    return []
