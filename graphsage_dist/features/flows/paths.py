"""Motifs of two-step paths: cycles of four nodes, time-ordered cycles, and scatter-gather.

The paths follow major payments only, which bounds the work for each node. A node's major payments in a direction are
its largest payment with each counterparty, for the MAJOR_PAYMENT_COUNT counterparties where that is largest. A path
that leaves a node follows major sent payments, and one that reaches it is traced back along major received payments.
"""

from pathlib import Path

import numpy as np

from graphsage_dist.features.flows.payments import NO_SECONDS, RECEIVED, SENT, PaymentLists, compile_kernel
from graphsage_dist.utils.arrays import allocate_scratch_array, iter_chunk_slices
from graphsage_dist.utils.threads import map_with_prefetch

MAJOR_PAYMENT_COUNT = 8
MAJOR_RECORD = np.dtype([("counterparty", np.int32), ("seconds", np.int32)])  # the counterparty -1 ends a list
# A two-step path from or to a node. `next_path` chains the paths of one hash bucket, and -1 ends a chain.
PATH_RECORD = np.dtype([(name, np.int32) for name in ("middle", "end", "near_seconds", "far_seconds", "next_path")])
BUCKET_COUNT = 1 << 11  # a power of 2
TASK_NODE_COUNT = 1 << 15


def fill_path_motifs(features: np.ndarray, lists: PaymentLists, scratch_directory: Path) -> None:
    """Fill the four-cycle, time-ordered cycle, scatter and gather features in `features`."""
    majors = allocate_scratch_array(scratch_directory, MAJOR_RECORD, len(features), 2, MAJOR_PAYMENT_COUNT)

    def select_majors(nodes: slice) -> None:
        _select_major_payments(majors, *lists, nodes.start, nodes.stop, np.empty(MAJOR_PAYMENT_COUNT, np.float32))

    def count_motifs(nodes: slice) -> None:
        paths = np.empty((2, MAJOR_PAYMENT_COUNT**2), PATH_RECORD)
        _count_motifs(features, majors, nodes.start, nodes.stop, paths, np.full((2, BUCKET_COUNT), -1, np.int16))

    for task in (select_majors, count_motifs):
        list(map_with_prefetch(task, iter_chunk_slices(len(features), TASK_NODE_COUNT)))


@compile_kernel
def _select_major_payments(
    majors: np.ndarray, offsets: np.ndarray, payments: np.ndarray, start: int, stop: int, amounts: np.ndarray
) -> None:
    """Fill `majors` (nodes, direction, rank) for the nodes from `start` to `stop`, by insertion, largest first."""
    for node in range(start, stop):
        for direction in range(2):
            for rank in range(MAJOR_PAYMENT_COUNT):
                majors[node, direction, rank]["counterparty"] = -1
                amounts[rank] = 0
            for index in range(offsets[2 * node + direction], offsets[2 * node + direction + 1]):
                payment = payments[index]
                if payment["amount"] <= amounts[-1]:  # which includes every refund
                    continue
                # The payment replaces its counterparty's entry, or else an empty one, or else the smallest.
                rank = 0
                while rank < MAJOR_PAYMENT_COUNT - 1 and amounts[rank] > 0:
                    if majors[node, direction, rank]["counterparty"] == payment["counterparty"]:
                        break
                    rank += 1
                if payment["amount"] <= amounts[rank]:
                    continue
                while rank > 0 and amounts[rank - 1] < payment["amount"]:
                    majors[node, direction, rank] = majors[node, direction, rank - 1]
                    amounts[rank] = amounts[rank - 1]
                    rank -= 1
                majors[node, direction, rank]["counterparty"] = payment["counterparty"]
                majors[node, direction, rank]["seconds"] = payment["seconds"]
                amounts[rank] = payment["amount"]


@compile_kernel
def _count_motifs(
    features: np.ndarray, majors: np.ndarray, start: int, stop: int, paths: np.ndarray, first_paths: np.ndarray
) -> None:
    """Fill the `features` of the nodes from `start` to `stop`, by joining the paths that leave and reach each node.

    `paths` and `first_paths` are a chained hash table for each direction, whose key is a path's end.
    """
    for node in range(start, stop):
        row = features[node]
        # Numba would compile the function once for each constant direction, unless it is cast.
        outgoing_count, row["scatter_width"] = _index_paths(majors, node, np.int64(SENT), paths, first_paths)
        incoming_count, row["gather_width"] = _index_paths(majors, node, np.int64(RECEIVED), paths, first_paths)
        for outgoing_index in range(outgoing_count):
            outgoing = paths[SENT, outgoing_index]
            is_ordered = NO_SECONDS < outgoing["near_seconds"] <= outgoing["far_seconds"]
            for rank in range(MAJOR_PAYMENT_COUNT):
                last = majors[node, RECEIVED, rank]
                if last["counterparty"] == outgoing["end"] and is_ordered:
                    row["time_ordered_cycle_count"] += outgoing["far_seconds"] <= last["seconds"]
            incoming_index = first_paths[RECEIVED, outgoing["end"] & (BUCKET_COUNT - 1)]
            while incoming_index >= 0:
                incoming = paths[RECEIVED, incoming_index]
                if incoming["end"] == outgoing["end"] and incoming["middle"] != outgoing["middle"]:
                    row["four_cycle_count"] += 1
                    if is_ordered and outgoing["far_seconds"] <= incoming["far_seconds"] <= incoming["near_seconds"]:
                        row["time_ordered_cycle_count"] += 1
                incoming_index = incoming["next_path"]
        for direction, path_count in enumerate((incoming_count, outgoing_count)):
            for index in range(path_count):
                first_paths[direction, paths[direction, index]["end"] & (BUCKET_COUNT - 1)] = -1


@compile_kernel
def _index_paths(
    majors: np.ndarray, node: int, direction: np.int64, paths: np.ndarray, first_paths: np.ndarray
) -> tuple[int, int]:
    """Insert the node's two-step paths in `direction`. Return their number, and the most that have the same end."""
    path_count = 0
    for near_rank in range(MAJOR_PAYMENT_COUNT):
        near = majors[node, direction, near_rank]
        if near["counterparty"] < 0:
            break
        # A fixed trip count without branches lets the processor overlap the cache misses of these lists.
        for far_rank in range(MAJOR_PAYMENT_COUNT):
            far = majors[near["counterparty"], direction, far_rank]
            path = paths[direction, path_count]
            path["middle"] = near["counterparty"]
            path["end"] = far["counterparty"]
            path["near_seconds"] = near["seconds"]
            path["far_seconds"] = far["seconds"]
            path_count += (far["counterparty"] >= 0) & (far["counterparty"] != node)
    max_width = 0
    for index in range(path_count):
        path = paths[direction, index]
        bucket = path["end"] & (BUCKET_COUNT - 1)
        other_index = path["next_path"] = first_paths[direction, bucket]
        first_paths[direction, bucket] = index
        width = 1
        while other_index >= 0:
            width += paths[direction, other_index]["end"] == path["end"]
            other_index = paths[direction, other_index]["next_path"]
        max_width = max(max_width, width)
    return path_count, max_width
