"""Triangles and directed cycles of three nodes, by degree-ordered enumeration.

Each pair is oriented towards its node of higher degree, and each triangle is found once, from its node of lowest
degree. A hub therefore has few forward pairs, and costs no more than another node. The counts are exact unless a node
has more than MAX_FORWARD_PAIRS counterparties of at least its own degree. Its further pairs then close no triangle,
which keeps the work linear in the number of pairs.
"""

from pathlib import Path

import numpy as np

from graphsage_dist.features.flows.pairs import PairGraph
from graphsage_dist.features.flows.payments import compile_kernel, compute_fraction
from graphsage_dist.utils.arrays import allocate_scratch_array

MAX_FORWARD_PAIRS = 128
BUCKET_COUNT = 1 << 12  # a power of 2, small enough for the hash table to stay in the first-level cache


def fill_triangles(features: np.ndarray, graph: PairGraph, degrees: np.ndarray, scratch_directory: Path) -> None:
    """Fill the triangle, three-cycle and round-trip features in `features`, which must have the pair statistics."""
    offsets = np.zeros_like(graph.offsets)
    capacity = len(graph.pairs) // 2 + 1
    counterparties = allocate_scratch_array(scratch_directory, np.int32, capacity)
    pair_ranks = allocate_scratch_array(scratch_directory, np.int32, capacity)
    is_in_triangle = allocate_scratch_array(scratch_directory, np.bool, capacity)
    is_in_triangle[:] = False
    _orient_pairs(*graph, degrees, offsets, counterparties, pair_ranks)
    hash_table = np.full(BUCKET_COUNT, -1, np.int16), np.empty(MAX_FORWARD_PAIRS, np.int16)
    _count_triangles(features, *graph, offsets, counterparties, pair_ranks, is_in_triangle, *hash_table)
    _sum_triangle_flows(features, *graph, degrees, offsets, pair_ranks, is_in_triangle)


@compile_kernel
def _orient_pairs(
    pair_offsets: np.ndarray,
    pairs: np.ndarray,
    degrees: np.ndarray,
    offsets: np.ndarray,
    counterparties: np.ndarray,
    pair_ranks: np.ndarray,
) -> None:
    """Fill the forward lists: their `offsets`, `counterparties`, and each pair's index among its node's `pairs`."""
    count = 0
    for node in range(len(degrees)):
        for rank in range(degrees[node]):
            other = pairs[pair_offsets[node] + rank]["counterparty"]
            # Writing before the test avoids a branch that cannot be predicted.
            counterparties[count] = other
            pair_ranks[count] = rank
            count += degrees[other] + (other > node) > degrees[node]
            if count - offsets[node] == MAX_FORWARD_PAIRS:
                break
        offsets[node + 1] = count


@compile_kernel
def _count_triangles(
    features: np.ndarray,
    pair_offsets: np.ndarray,
    pairs: np.ndarray,
    offsets: np.ndarray,
    counterparties: np.ndarray,
    pair_ranks: np.ndarray,
    is_in_triangle: np.ndarray,
    first_slots: np.ndarray,
    next_slots: np.ndarray,
) -> None:
    """Add each triangle (a, b, c) to its nodes' `features`, and set `is_in_triangle` for its forward pairs.

    `first_slots` and `next_slots` are a chained hash table of a's forward list, in which -1 ends a chain.
    """
    for a in range(len(features)):
        start = offsets[a]
        for ac in range(start, offsets[a + 1]):
            bucket = counterparties[ac] & (BUCKET_COUNT - 1)
            next_slots[ac - start] = first_slots[bucket]
            first_slots[bucket] = ac - start
        for ab in range(start, offsets[a + 1]):
            b = counterparties[ab]
            for bc in range(offsets[b], offsets[b + 1]):
                c = counterparties[bc]
                slot = first_slots[c & (BUCKET_COUNT - 1)]
                while slot >= 0 and counterparties[start + slot] != c:
                    slot = next_slots[slot]
                if slot < 0:
                    continue
                is_in_triangle[ab] = is_in_triangle[bc] = is_in_triangle[start + slot] = True
                pair_ab = pairs[pair_offsets[a] + pair_ranks[ab]]
                pair_bc = pairs[pair_offsets[b] + pair_ranks[bc]]
                pair_ac = pairs[pair_offsets[a] + pair_ranks[start + slot]]
                smallest_side = min(
                    pair_ab["sent"] + pair_ab["received"],
                    pair_bc["sent"] + pair_bc["received"],
                    pair_ac["sent"] + pair_ac["received"],
                )
                cycle_amount = min(pair_ab["sent"], pair_bc["sent"], pair_ac["received"])
                reverse_cycle_amount = min(pair_ab["received"], pair_bc["received"], pair_ac["sent"])
                for node in (np.int32(a), b, c):
                    row = features[node]
                    row["triangle_count"] += 1
                    row["triangle_amount"] += smallest_side
                    row["three_cycle_count"] += int(cycle_amount > 0) + int(reverse_cycle_amount > 0)
                    row["three_cycle_amount"] += cycle_amount + reverse_cycle_amount
        for ac in range(start, offsets[a + 1]):
            first_slots[counterparties[ac] & (BUCKET_COUNT - 1)] = -1


@compile_kernel
def _sum_triangle_flows(
    features: np.ndarray,
    pair_offsets: np.ndarray,
    pairs: np.ndarray,
    degrees: np.ndarray,
    offsets: np.ndarray,
    pair_ranks: np.ndarray,
    is_in_triangle: np.ndarray,
) -> None:
    """Add the amounts of the forward pairs that are in a triangle to both nodes, and fill the fractions."""
    for node in range(len(features)):
        for index in range(offsets[node], offsets[node + 1]):
            if is_in_triangle[index]:
                pair = pairs[pair_offsets[node] + pair_ranks[index]]
                features[node]["triangle_inflow"] += pair["received"]
                features[node]["triangle_outflow"] += pair["sent"]
                features[pair["counterparty"]]["triangle_inflow"] += pair["sent"]
                features[pair["counterparty"]]["triangle_outflow"] += pair["received"]
    for node in range(len(features)):
        row = features[node]
        row["clustering_coefficient"] = compute_fraction(row["triangle_count"], degrees[node] * (degrees[node] - 1) / 2)
        row["triangle_inflow_fraction"] = compute_fraction(row["triangle_inflow"], row["inflow"])
        row["triangle_outflow_fraction"] = compute_fraction(row["triangle_outflow"], row["outflow"])
        row["round_trip_amount"] = row["reciprocal_amount"] + row["three_cycle_amount"]
        row["round_trip_fraction"] = compute_fraction(row["round_trip_amount"], row["inflow"] + row["outflow"])
