"""Amount-weighted means of the features of each node's senders and of its receivers, computed on demand."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from graphsage_dist.features.aggregates import build_aggregates, get_aggregate_names
from graphsage_dist.features.flows.pairs import merge_payments
from graphsage_dist.features.flows.payments import (
    RECEIVED,
    SENT,
    build_payment_lists,
    compile_kernel,
    compute_type_offsets,
)
from graphsage_dist.features.flows.table import build_flow_features, select_log_features
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.utils.arrays import map_array, write_array
from graphsage_dist.utils.cache_keys import compute_cache_key
from graphsage_dist.utils.files import build_directory_once

# Trees ranked alerts worse with the means of all features than with none, so only a few are averaged.
AVERAGED_FLOW_NAMES = (
    "pass_through_amount",
    "pass_through_fraction",
    "round_trip_amount",
    "clustering_coefficient",
    "inflow_concentration",
    "outflow_concentration",
)
AVERAGED_AGGREGATE_NAMES = ("sent high", "received high", "sent repeats", "received repeats")
AVERAGED_NAMES = (
    *(f"log_{name}" for name in AVERAGED_FLOW_NAMES),
    *(name.replace(" ", "_") for name in AVERAGED_AGGREGATE_NAMES),
)
FLOW_NEIGHBOR_MEAN_NAMES = tuple(f"{side}_mean_{name}" for side in ("senders", "receivers") for name in AVERAGED_NAMES)


def iter_flow_neighbor_means(view: SnapshotView, node_type_index: int) -> Iterator[np.ndarray]:
    """Yield (nodes, FLOW_NEIGHBOR_MEAN_NAMES) float32 arrays, one for each range of `topology.iter_node_chunks`.

    A flow feature x is averaged as sign(x) * log(1 + |x|), so that one hub does not dominate, and an aggregate as it
    is. The means over no senders or no receivers are 0. The first call caches the pair graph in the view's directory.
    """

    def write_inputs(directory: Path) -> None:
        aggregate_columns = [get_aggregate_names().index(name) for name in AVERAGED_AGGREGATE_NAMES]
        chunks = (
            np.hstack([select_log_features(flows[rows], AVERAGED_FLOW_NAMES), aggregates[rows, aggregate_columns]])
            for index, (flows, aggregates) in enumerate(
                zip(build_flow_features(view), build_aggregates(view), strict=True)
            )
            for rows in view.topology.iter_node_chunks(index)
        )
        write_array(directory / "values.npy", chunks, np.float32, len(AVERAGED_NAMES))
        for name, array in merge_payments(build_payment_lists(view))._asdict().items():
            np.save(directory / f"{name}.npy", array)

    directory = build_directory_once(view.directory / f"flow-pairs-{compute_cache_key(AVERAGED_NAMES)}", write_inputs)
    offsets, pairs, values = (map_array(directory / f"{name}.npy") for name in ("offsets", "pairs", "values"))
    type_offsets = offsets[compute_type_offsets(view)[node_type_index] :]
    for rows in view.topology.iter_node_chunks(node_type_index):
        means = np.zeros((rows.stop - rows.start, 2, len(AVERAGED_NAMES)))
        _average_counterparties(means, type_offsets[rows.start :], pairs, values)
        yield means.reshape(len(means), -1).astype(np.float32)


@compile_kernel
def _average_counterparties(means: np.ndarray, offsets: np.ndarray, pairs: np.ndarray, values: np.ndarray) -> None:
    """Fill `means` (nodes, direction, width), which starts as zeros, from the (all nodes, width) table `values`."""
    for node in range(len(means)):
        for direction in (RECEIVED, SENT):
            total_amount = 0.0
            for index in range(offsets[node], offsets[node + 1]):
                pair = pairs[index]
                amount = np.float64(pair["sent"] if direction == SENT else pair["received"])
                if amount:
                    total_amount += amount
                    for column in range(values.shape[1]):
                        means[node, direction, column] += amount * values[pair["counterparty"], column]
            if total_amount:
                for column in range(values.shape[1]):
                    means[node, direction, column] /= total_amount
