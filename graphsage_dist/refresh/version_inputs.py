"""Select the data of one embedding version, and carry over the embeddings of nodes that are not in it.

A version is built from a sliding time window of the graph. A node without a transaction in the window is idle, and
keeps its previous embedding. Once it has been inactive for `refresh.retire`, it is retired and loses the embedding.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from graphsage_dist.config import RefreshConfig, SnapshotConfig
from graphsage_dist.embeddings.table import Embeddings, find_node_rows
from graphsage_dist.errors import InputError
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.graph.writer import GraphData, write_snapshot
from graphsage_dist.refresh.monitor import CheckResult
from graphsage_dist.refresh.window import Window, count_node_transactions
from graphsage_dist.utils.time import Period, add_duration, format_iso_timestamp
from graphsage_dist.workspace.snapshot_selection import write_selection

MAX_COMPARED_NODES = 100_000  # the sample size of the median cosine


@dataclass(frozen=True)
class VersionInputs:
    """Everything that building a version needs from the graph, so that the graph's lock can be released."""

    snapshot: Snapshot
    window: Period
    new_period_start: int  # transactions from this time on are new in this version
    check_result: CheckResult  # the result of the data-quality checks
    nodes: pa.Table  # id, type and attributes of every node of the graph
    activity: pa.Table  # for each of `nodes`, its counts in the window (`transactions`) and the new period (`new`)
    is_retained: np.ndarray  # for each of `nodes`, whether it has a transaction within `refresh.retire`

    @classmethod
    def build(
        cls,
        graph: GraphData,
        new_period: Period,
        check_result: CheckResult,
        refresh: RefreshConfig,
        selection: SnapshotConfig,
        snapshots_directory: Path,
    ) -> Self:
        """Write a snapshot of the `refresh.window` that ends with `new_period`, and return the inputs.

        `selection` holds the settings that `graph` was read with, which are recorded with the snapshot.
        """
        window_start = add_duration(new_period.end, refresh.durations["window"], -1)
        idle_since = add_duration(new_period.end, refresh.durations["retire"], -1)
        window = Window.from_graph(graph, Period(window_start, new_period.end), idle_since)
        window_graph = window.filter_graph(graph)
        counts = {
            "transactions": count_node_transactions(window_graph, window.period),
            "new": count_node_transactions(window_graph, new_period),
        }
        if not counts["transactions"].any():
            raise InputError(f"No transaction lies in the window from {window.period}. Check refresh.end.")

        snapshot = write_snapshot(snapshots_directory, window_graph)
        graph_transaction_count = sum(len(chunk.time) for _, chunk in graph.transaction_chunks())
        if snapshot.size.transactions < graph_transaction_count:
            selection = replace(
                selection, start=format_iso_timestamp(window.period.start), end=format_iso_timestamp(window.period.end)
            )
        write_selection(snapshot.directory, selection)
        is_retained = count_node_transactions(graph, Period(idle_since, new_period.end)) > 0
        return cls(snapshot, window.period, new_period.start, check_result, graph.nodes, pa.table(counts), is_retained)


class VersionEmbeddings(NamedTuple):
    """A version's embeddings, and how they relate to the previous version's."""

    embeddings: Embeddings
    idle_count: int = 0  # of nodes that keep their previous embedding
    retired_count: int = 0  # of the previous version's nodes that lose their embedding
    median_cosine: float | None = None  # between the new and the previous embedding of a node


def carry_over_idle_nodes(new: Embeddings, previous: Embeddings, inputs: VersionInputs) -> VersionEmbeddings:
    """Return the `new` embeddings, and the `previous` ones of nodes that have left the window but are not retired."""
    new_rows = find_node_rows(new.nodes, previous.nodes)
    graph_rows = find_node_rows(inputs.nodes, previous.nodes)
    has_left_window = new_rows < 0
    is_idle = has_left_window & (graph_rows >= 0) & inputs.is_retained[graph_rows]

    stride = len(new_rows) // MAX_COMPARED_NODES + 1
    compared_rows = np.flatnonzero(~has_left_window)[::stride]
    cosines = np.einsum("ij,ij->i", previous.vectors[compared_rows], new.vectors[new_rows[compared_rows]])

    embeddings = new
    if is_idle.any():
        nodes = pa.concat_tables([new.nodes, previous.nodes.filter(is_idle).cast(new.nodes.schema)])
        embeddings = Embeddings(nodes, np.concatenate([new.vectors, previous.vectors[is_idle]]))
    return VersionEmbeddings(
        embeddings,
        idle_count=int(is_idle.sum()),
        retired_count=int((has_left_window & ~is_idle).sum()),
        median_cosine=round(float(np.median(cosines)), 4) if len(cosines) else None,
    )
