"""The data-quality metrics of one period of transactions, and how far each may deviate from its expected value.

A metric's name is shown to users and stored in version.json.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.graph.schema import EdgeType
from graphsage_dist.graph.snapshot import Transactions
from graphsage_dist.graph.writer import GraphData
from graphsage_dist.utils.time import Period

TRANSACTION_COUNT_METRIC = "transactions"  # the name of the metric that counts all transactions

# Tolerances. A count or an amount may be as low as its ratio times the expected value, or as high as the inverse.
MIN_COUNT_RATIO = 0.6
MIN_AMOUNT_RATIO = 1 / 3
MAX_FRACTION_CHANGE = 0.25
MAX_Z_SCORE = 4  # a count is also tolerated within this many Poisson standard deviations
MAX_NOISE_COUNT = MAX_Z_SCORE**2  # so a count up to this cannot be distinguished from zero

MIN_AMOUNT_SAMPLE_SIZE = 10
MIN_FRACTION_SAMPLE_SIZE = 100
DEGREE_THRESHOLDS = (2, 8, 32)


class Metric(NamedTuple):
    """A measured value. Its `kind` selects the tolerance: a "rising fraction" may fall by any amount."""

    kind: Literal["count", "amount", "fraction", "rising fraction"]
    value: float

    def measure_deviation(self, expected: float) -> float:
        """Return the distance from `expected` in units of the tolerance, so that a result above 1 is an anomaly."""
        difference = self.value - expected
        if self.kind == "fraction":
            return abs(difference) / MAX_FRACTION_CHANGE
        if self.kind == "rising fraction":
            return max(difference, 0) / MAX_FRACTION_CHANGE
        log_ratio = abs(math.log(max(self.value, 1e-9) / max(expected, 1e-9)))
        if self.kind == "amount":
            return log_ratio / -math.log(MIN_AMOUNT_RATIO)
        z_score = abs(difference) / math.sqrt(max(expected, 1))
        return min(log_ratio / -math.log(MIN_COUNT_RATIO), z_score / MAX_Z_SCORE)

    def format_value(self, value: float) -> str:
        """Return `value`, which is this metric's or its expected one, as text for a message."""
        if self.kind == "count":
            return f"{value:,.0f}"
        if self.kind == "amount":
            return f"{value:,.2f}"
        return f"{value:.0%}"


def is_anomalous_count(count: float, expected: float) -> bool:
    """Return whether `count` is above or below `expected` by more than the tolerance."""
    return Metric("count", count).measure_deviation(expected) > 1


class NodeTypeIndex:
    """The type of each node of a graph, encoded as an index into `names`."""

    def __init__(self, nodes: pa.Table) -> None:
        self.names: list[str] = pc.unique(nodes["type"]).to_pylist()
        self.type_indices: np.ndarray = pc.index_in(nodes["type"], pa.array(self.names)).to_numpy()

    def count_by_type(self, node_mask: np.ndarray) -> list[int]:
        """Return, for each of `names`, how many nodes of that type `node_mask` selects."""
        return np.bincount(self.type_indices[node_mask], minlength=len(self.names)).tolist()

    def iter_edge_types(self, relationship: str, chunk: Transactions) -> Iterator[tuple[EdgeType, np.ndarray]]:
        """Yield each edge type that occurs in `chunk`, with a boolean mask of its transactions."""
        type_count = len(self.names)
        pair_codes = self.type_indices[chunk.source] * type_count + self.type_indices[chunk.target]
        for code in np.flatnonzero(np.bincount(pair_codes)):
            source_index, target_index = divmod(code, type_count)
            yield EdgeType(self.names[source_index], relationship, self.names[target_index]), pair_codes == code


def iter_period_metrics(
    graph: GraphData, period: Period, node_types: NodeTypeIndex, first_seen_times: np.ndarray
) -> Iterator[tuple[str, Metric]]:
    """Yield the name and value of each metric of `period`. `first_seen_times` has each node's earliest timestamp.

    A node is active if it has a transaction in the period. An amount or a fraction with too few samples is omitted.
    """
    chunks_by_edge_type = defaultdict[EdgeType, list[tuple[np.ndarray, ...]]](list)
    transaction_count = 0
    for relationship, full_chunk in graph.transaction_chunks():
        chunk = full_chunk.take(np.flatnonzero(period.contains(full_chunk.time)))
        transaction_count += len(chunk.time)
        for edge_type, mask in node_types.iter_edge_types(relationship, chunk):
            chunks_by_edge_type[edge_type].append((chunk.source[mask], chunk.target[mask], chunk.amount[mask]))
    yield TRANSACTION_COUNT_METRIC, Metric("count", transaction_count)

    degrees = np.zeros(len(graph.nodes), np.int64)
    # For each node type, how many nodes take each role: they "send" or "receive" an edge type.
    role_counts = defaultdict[str, dict[tuple[str, EdgeType], int]](dict)
    for edge_type in sorted(chunks_by_edge_type):
        sources, targets, amounts = map(np.concatenate, zip(*chunks_by_edge_type.pop(edge_type), strict=True))
        yield from _iter_edge_type_metrics(edge_type, amounts)
        for endpoints, node_type, verb in ((sources, edge_type.source, "send"), (targets, edge_type.target, "receive")):
            role_degrees = np.bincount(endpoints, minlength=len(degrees))
            degrees += role_degrees
            role_counts[node_type][verb, edge_type] = int(np.count_nonzero(role_degrees))

    for type_index, node_type in enumerate(node_types.names):
        is_active = (degrees > 0) & (node_types.type_indices == type_index)
        active_count = int(is_active.sum())
        yield f"active {node_type} nodes", Metric("count", active_count)
        if active_count < MIN_FRACTION_SAMPLE_SIZE:
            continue
        new_fraction = float(np.mean(first_seen_times[is_active] >= period.start))
        yield f"{node_type} nodes never seen before", Metric("rising fraction", new_fraction)
        for threshold in DEGREE_THRESHOLDS:
            fraction = float(np.mean(degrees[is_active] >= threshold))
            yield f"{node_type} nodes with {threshold} or more transactions", Metric("fraction", fraction)
        for (verb, edge_type), role_count in role_counts[node_type].items():
            yield f"{node_type} nodes that {verb} no {edge_type}", Metric("fraction", 1 - role_count / active_count)


def _iter_edge_type_metrics(edge_type: EdgeType, amounts: np.ndarray) -> Iterator[tuple[str, Metric]]:
    """Yield the metrics of one edge type's `amounts`, which are NaN where a transaction has none."""
    yield f"{edge_type} transactions", Metric("count", len(amounts))
    magnitudes = np.abs(amounts)
    magnitudes = magnitudes[magnitudes > 0]
    if len(magnitudes) >= MIN_AMOUNT_SAMPLE_SIZE:
        # Unlike the median, the geometric mean also moves if only a minority of the amounts has the wrong unit.
        geometric_mean = float(np.exp(np.log(magnitudes).mean()))
        yield f"{edge_type} typical amount", Metric("amount", geometric_mean)
    if len(amounts) >= MIN_FRACTION_SAMPLE_SIZE:
        yield f"{edge_type} without a positive amount", Metric("fraction", float(np.mean(~(amounts > 0))))
