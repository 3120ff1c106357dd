"""Compute a view's flow features, and cache them."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from graphsage_dist.features.aggregates import compute_signed_log
from graphsage_dist.features.cache import build_node_tables
from graphsage_dist.features.flows.counterparties import fill_counterparty_statistics
from graphsage_dist.features.flows.names import FLOW_FEATURE_DESCRIPTIONS, FLOW_FEATURE_NAMES, FLOW_RECORD
from graphsage_dist.features.flows.pair_statistics import fill_pair_statistics
from graphsage_dist.features.flows.pairs import merge_payments
from graphsage_dist.features.flows.paths import fill_path_motifs
from graphsage_dist.features.flows.payments import build_payment_lists, compute_type_offsets
from graphsage_dist.features.flows.rank import fill_ranks
from graphsage_dist.features.flows.timing import fill_timing
from graphsage_dist.features.flows.triangles import fill_triangles
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.utils.arrays import allocate_scratch_array
from graphsage_dist.utils.cache_keys import compute_cache_key
from graphsage_dist.utils.threads import map_with_prefetch

__all__ = ["FLOW_FEATURE_DESCRIPTIONS", "FLOW_FEATURE_NAMES", "build_flow_features", "select_log_features"]


def build_flow_features(view: SnapshotView) -> list[np.ndarray]:
    """Return one memory-mapped (nodes, FLOW_FEATURE_NAMES) float32 table per node type, cached.

    The values are finite, and in the units of FLOW_FEATURE_DESCRIPTIONS. A ratio without a denominator is 0.
    """

    def write_tables(directory: Path) -> None:
        table = _compute_flow_features(view)
        for index, (start, stop) in enumerate(pairwise(compute_type_offsets(view))):
            np.save(directory / f"{index}.npy", table[start:stop])

    return build_node_tables(view, f"flows-{compute_cache_key(FLOW_FEATURE_NAMES)}", write_tables)


def select_log_features(flow_features: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return the signed logarithms of the columns `names`, for some rows of a table from `build_flow_features`."""
    return compute_signed_log(flow_features[:, [FLOW_FEATURE_NAMES.index(name) for name in names]])


def _compute_flow_features(view: SnapshotView) -> np.ndarray:
    """Return the features of the nodes of all types. No value depends on how the threads are scheduled."""
    type_offsets = compute_type_offsets(view)
    table = allocate_scratch_array(view.directory, np.float32, type_offsets[-1], len(FLOW_FEATURE_NAMES))
    table[:] = 0
    features = table.reshape(-1).view(FLOW_RECORD)

    lists = build_payment_lists(view)
    fill_timing(features, lists)
    fill_path_motifs(features, lists, view.directory)

    graph = merge_payments(lists)
    degrees = np.diff(graph.offsets).astype(np.int32)
    for start, stop in pairwise(type_offsets):
        fill_pair_statistics(features, *graph, start, stop)
    tasks = (  # each writes its own columns
        lambda: fill_triangles(features, graph, degrees, view.directory),
        lambda: fill_ranks(features, graph),
        lambda: fill_counterparty_statistics(features, graph, degrees),
    )
    list(map_with_prefetch(lambda task: task(), tasks))
    return table
