"""Features of whom a node trades with: whether its money goes to and comes from small nodes and pass-through nodes."""

import numpy as np

from graphsage_dist.features.flows.pairs import PairGraph
from graphsage_dist.features.flows.payments import compile_kernel, compute_fraction


def fill_counterparty_statistics(features: np.ndarray, graph: PairGraph, degrees: np.ndarray) -> None:
    """Fill the counterparty features in `features`, which must already have the pair statistics of all nodes."""
    # A narrow copy of the columns that are read at random fits in a cache.
    summaries = np.stack([degrees, features["pass_through_fraction"]], axis=1, dtype=np.float32)
    _fill_counterparty_statistics(features, *graph, summaries)


@compile_kernel
def _fill_counterparty_statistics(
    features: np.ndarray, offsets: np.ndarray, pairs: np.ndarray, summaries: np.ndarray
) -> None:
    for node in range(len(features)):
        degree = offsets[node + 1] - offsets[node]
        if not degree:
            continue
        layered_amount = normalized_amount = main_amount = 0.0
        exclusive_count = 0
        main = node
        for index in range(offsets[node], offsets[node + 1]):
            pair = pairs[index]
            amount = np.float64(pair["received"]) + pair["sent"]
            other_degree = summaries[pair["counterparty"], 0]
            exclusive_count += other_degree == 1
            normalized_amount += amount / np.sqrt(other_degree)
            layered_amount += amount * summaries[pair["counterparty"], 1]
            if amount > main_amount:
                main_amount = amount
                main = pair["counterparty"]
        row = features[node]
        row["exclusive_counterparty_fraction"] = exclusive_count / degree
        row["degree_normalized_amount"] = normalized_amount / np.sqrt(degree)
        row["layered_amount"] = layered_amount
        row["layered_fraction"] = compute_fraction(layered_amount, row["inflow"] + row["outflow"])
        row["main_counterparty_amount"] = main_amount
        row["main_counterparty_degree"] = summaries[main, 0]
        row["main_counterparty_pass_through_fraction"] = summaries[main, 1]
        row["main_counterparty_turnover"] = features[main]["inflow"] + features[main]["outflow"]
