"""Amount-weighted PageRank, along the payments and against them.

Ranks are not normalized to a sum of 1, so a node's rank does not depend on the size of the graph.
"""

import numpy as np

from graphsage_dist.features.flows.pairs import PairGraph
from graphsage_dist.features.flows.payments import RECEIVED, SENT, compile_kernel

DAMPING = 0.85
ITERATION_COUNT = 5


def fill_ranks(features: np.ndarray, graph: PairGraph) -> None:
    """Fill the two ranks in `features`, which must already have the inflow and the outflow."""
    # The inflow rank is divided among a node's receivers, and the outflow rank among its senders.
    totals = np.stack([features["outflow"], features["inflow"]], axis=1)
    totals[totals == 0] = np.inf
    ranks = np.ones_like(totals)
    for _ in range(ITERATION_COUNT):
        _propagate_ranks(ranks, ranks / totals, *graph)
    features["inflow_rank"] = ranks[:, RECEIVED]
    features["outflow_rank"] = ranks[:, SENT]


@compile_kernel
def _propagate_ranks(ranks: np.ndarray, ranks_per_amount: np.ndarray, offsets: np.ndarray, pairs: np.ndarray) -> None:
    for node in range(len(ranks)):
        inflow_rank = outflow_rank = 0.0
        for index in range(offsets[node], offsets[node + 1]):
            pair = pairs[index]
            inflow_rank += pair["received"] * ranks_per_amount[pair["counterparty"], RECEIVED]
            outflow_rank += pair["sent"] * ranks_per_amount[pair["counterparty"], SENT]
        ranks[node, RECEIVED] = 1 - DAMPING + DAMPING * inflow_rank
        ranks[node, SENT] = 1 - DAMPING + DAMPING * outflow_rank
