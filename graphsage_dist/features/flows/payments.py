"""The payments of each node, over all edge types. Nodes are indexed across types, in the order of the types.

A payment is a transaction with an amount other than 0 between two different nodes. A negative one is a refund. If a
view has no positive payment, its amounts are negated, and if it has none at all, each transaction counts as 1.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numba
import numpy as np

from graphsage_dist.graph.snapshot import NO_TIME, Transactions
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.utils.arrays import allocate_scratch_array
from graphsage_dist.utils.threads import map_with_prefetch

RECEIVED = 0
SENT = 1
# Magnitudes below the minimum count as 0, and those above the maximum are clipped, so that float32 cannot overflow.
MIN_AMOUNT = 1e-20
MAX_AMOUNT = 1e25
EPOCH_SECONDS = 946_684_800  # 2000-01-01. As int32 seconds from then, times are clipped to the years 1932 to 2068.
MAX_SECONDS = 2**31 - 1
NO_SECONDS = -(2**31)  # the time of a payment without a timestamp
PAYMENT_RECORD = np.dtype([("counterparty", np.int32), ("amount", np.float32), ("seconds", np.int32)])

type AmountTransform = Callable[[np.ndarray], np.ndarray]

compile_kernel = numba.njit(cache=True, nogil=True, error_model="numpy")


class PaymentLists(NamedTuple):
    """Two lists for each node. List `2 * node + direction` is `payments[offsets[list] : offsets[list + 1]]`."""

    offsets: np.ndarray  # (2 * nodes + 1,) int64
    payments: np.ndarray  # PAYMENT_RECORD; each payment is in its sender's SENT and its receiver's RECEIVED list


def compute_type_offsets(view: SnapshotView) -> np.ndarray:
    """Return the index of each node type's first node, followed by the total number of nodes."""
    return np.cumsum([0, *view.topology.node_counts])


def build_payment_lists(view: SnapshotView) -> PaymentLists:
    """Return the view's payments by node and direction. A refund keeps its direction and its negative amount."""
    node_count = compute_type_offsets(view)[-1]
    transform = _select_amount_transform(view)
    counts = np.zeros((2, node_count), np.int64)
    for chunk in _iter_payment_chunks(view, transform):
        _count_payments(counts, chunk.source, chunk.target)
    offsets = np.r_[0, counts.T.cumsum()]
    payments = allocate_scratch_array(view.directory, PAYMENT_RECORD, offsets[-1])

    def fill_lists(direction: int) -> None:
        cursors = offsets[direction:-1:2].copy()
        for sources, targets, amounts, times in _iter_payment_chunks(view, transform):
            nodes, counterparties = (sources, targets) if direction == SENT else (targets, sources)
            _append_payments(payments, cursors, nodes, counterparties, amounts, times)

    list(map_with_prefetch(fill_lists, (RECEIVED, SENT)))
    return PaymentLists(offsets, payments)


@compile_kernel
def compute_fraction(part: float, total: float) -> float:
    """Return `part / total`, at most 1 despite rounding errors, or 0 if `total` is 0."""
    return min(part / total, 1.0) if total > 0 else 0.0


def _select_amount_transform(view: SnapshotView) -> AmountTransform:
    for transform in (np.positive, np.negative):
        if any((chunk.amount > 0).any() for chunk in _iter_payment_chunks(view, transform)):
            return transform
    return np.ones_like


def _iter_payment_chunks(view: SnapshotView, transform: AmountTransform) -> Iterator[Transactions]:
    type_offsets = compute_type_offsets(view).tolist()
    for edge_type_index, (source_type, target_type) in enumerate(view.schema.endpoint_types):
        for chunk in view.iter_transaction_chunks(edge_type_index):
            sources = chunk.source + type_offsets[source_type]
            targets = chunk.target + type_offsets[target_type]
            amounts = transform(chunk.amount).clip(-MAX_AMOUNT, MAX_AMOUNT)
            is_payment = (np.abs(amounts) >= MIN_AMOUNT) & (sources != targets)  # false for NaN
            payments = Transactions(sources, targets, amounts, chunk.time.copy())  # writable, for one kernel signature
            yield payments if is_payment.all() else payments.take(is_payment)


@compile_kernel
def _count_payments(counts: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> None:
    for index in range(len(sources)):
        counts[SENT, sources[index]] += 1
        counts[RECEIVED, targets[index]] += 1


@compile_kernel
def _append_payments(
    payments: np.ndarray,
    cursors: np.ndarray,
    nodes: np.ndarray,
    counterparties: np.ndarray,
    amounts: np.ndarray,
    times: np.ndarray,
) -> None:
    """Append each payment to the list of its element of `nodes`. `cursors` has each list's next free index."""
    for index, node in enumerate(nodes):
        payment = payments[cursors[node]]
        cursors[node] += 1
        payment["counterparty"] = counterparties[index]
        payment["amount"] = amounts[index]
        seconds = max(min(times[index] // 1000 - EPOCH_SECONDS, MAX_SECONDS), -MAX_SECONDS)
        payment["seconds"] = NO_SECONDS if times[index] == NO_TIME else seconds
