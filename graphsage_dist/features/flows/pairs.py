"""The pair graph: for each node and each of its counterparties, the total amounts received and sent."""

from typing import NamedTuple

import numpy as np

from graphsage_dist.features.flows.payments import RECEIVED, SENT, PaymentLists, compile_kernel

PAIR_RECORD = np.dtype([("counterparty", np.int32), ("received", np.float32), ("sent", np.float32)])
CANCELLATION_TOLERANCE = 1e-6  # a net amount below this fraction of the gross amount is float32's rounding error


class PairGraph(NamedTuple):
    """The counterparties of node `i` are `pairs[offsets[i] : offsets[i + 1]]`. Each pair is listed at both nodes."""

    offsets: np.ndarray  # (nodes + 1,) int64
    pairs: np.ndarray  # PAIR_RECORD; neither amount is negative, and at least one is positive


def merge_payments(lists: PaymentLists) -> PairGraph:
    """Return the pair graph of `lists`, whose memory it overwrites.

    Refunds are subtracted from their pair's amount. The amount stays at least 0, because a refund of a payment that
    precedes the view is not a flow in the opposite direction.
    """
    node_count = len(lists.offsets) // 2
    offsets = np.zeros(node_count + 1, np.int64)
    pairs = lists.payments.view(PAIR_RECORD)
    max_degree = min(np.diff(lists.offsets[::2]).max(initial=0), node_count)
    buffers = np.full(node_count, -1, np.int32), np.empty(max_degree, np.int32), np.zeros((max_degree, 2, 2))
    _merge_payments(*lists, offsets, pairs, *buffers)
    return PairGraph(offsets, pairs[: offsets[-1]])


@compile_kernel
def _merge_payments(
    list_offsets: np.ndarray,
    payments: np.ndarray,
    offsets: np.ndarray,
    pairs: np.ndarray,
    slots: np.ndarray,
    counterparties: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Fill `offsets` and `pairs`. A node's payments are read before its pairs are written, so they can share memory.

    Each counterparty of the current node gets a slot. `slots` maps nodes to slots or -1, `counterparties` maps slots to
    nodes, and `sums` (slots, direction, 2) has the net and the gross amount.
    """
    pair_count = 0
    for node in range(len(slots)):
        slot_count = 0
        for direction in range(2):
            for index in range(list_offsets[2 * node + direction], list_offsets[2 * node + direction + 1]):
                payment = payments[index]
                slot = slots[payment["counterparty"]]
                if slot < 0:
                    slot = slots[payment["counterparty"]] = slot_count
                    counterparties[slot] = payment["counterparty"]
                    slot_count += 1
                sums[slot, direction, 0] += payment["amount"]
                sums[slot, direction, 1] += abs(payment["amount"])
        for slot in range(slot_count):
            slots[counterparties[slot]] = -1
            received = _clip_net_amount(sums[slot, RECEIVED, 0], sums[slot, RECEIVED, 1])
            sent = _clip_net_amount(sums[slot, SENT, 0], sums[slot, SENT, 1])
            for direction in range(2):
                sums[slot, direction, 0] = sums[slot, direction, 1] = 0
            if received or sent:
                pair = pairs[pair_count]
                pair["counterparty"] = counterparties[slot]
                pair["received"] = received
                pair["sent"] = sent
                pair_count += 1
        offsets[node + 1] = pair_count


@compile_kernel
def _clip_net_amount(net_amount: float, gross_amount: float) -> float:
    return net_amount if net_amount > CANCELLATION_TOLERANCE * gross_amount else 0.0
