"""Restricting a graph to the time window of a version."""

import numpy as np
import pyarrow as pa
import pytest

from graphsage_dist.graph.snapshot import NO_TIME, Transactions
from graphsage_dist.graph.writer import GraphData
from graphsage_dist.refresh.window import Window
from graphsage_dist.utils.time import Period


@pytest.mark.parametrize(("idle_since", "expected_sources"), [(0, [2, 3, 3]), (20, [3, 3])])
def test_window_excludes_later_transactions_and_retired_nodes(idle_since, expected_sources):
    nodes = pa.table({"id": list(map(str, range(10))), "type": ["account"] * 10})
    rows = [(0, 1, 5), (2, 1, 15), (3, 1, 25), (4, 1, 30), (3, 9, NO_TIME), (4, 8, NO_TIME)]
    sources, targets, times = np.array(rows).T
    graph = GraphData(nodes, lambda: [("PAID", Transactions(sources, targets, np.ones(len(rows)), times))])
    window = Window.from_graph(graph, Period(10, 30), idle_since)
    [(_, chunk)] = window.filter_graph(graph).transaction_chunks()
    assert chunk.source.tolist() == expected_sources
