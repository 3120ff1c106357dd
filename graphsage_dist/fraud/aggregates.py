"""Point-in-time aggregates of the payments that each node sent and received strictly before a given time.

Each node's payments are stored in time order with running statistics, so a query is a few binary searches. A side is
the sender (0) or the receiver (1). Times are milliseconds since 1970.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np

from graphsage_dist.features.aggregates import SIDE_NAMES
from graphsage_dist.fraud.event_graph import EventGraph
from graphsage_dist.fraud.temporal_sampler import NEVER
from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.graph.time_range import DAY_MILLISECONDS
from graphsage_dist.utils.threads import map_with_prefetch

RECENT_WINDOW_DAYS = (1, 7, 30)
UNLIMITED_WINDOW_DAYS = 1e6
QUERY_BLOCK_SIZE = 256  # the payments that this many queries read stay in the cache
# The aggregates of one side, in the order in which `_fill_aggregates` writes them.
SIDE_AGGREGATE_NAMES = (
    *("count 1d", "mean 1d", "count 7d", "mean 7d", "count 30d", "mean 30d", "count", "mean"),
    *("total", "standard deviation", "counterparties", "max", "min", "days since first", "days since last"),
)
SIDE_AGGREGATE_COUNT = len(SIDE_AGGREGATE_NAMES)
AGGREGATE_COUNT = len(SIDE_NAMES) * SIDE_AGGREGATE_COUNT
TOTAL_COLUMN = SIDE_AGGREGATE_NAMES.index("total")
DEVIATION_COLUMN = SIDE_AGGREGATE_NAMES.index("standard deviation")
COUNTERPARTIES_COLUMN = SIDE_AGGREGATE_NAMES.index("counterparties")
MAX_COLUMN = SIDE_AGGREGATE_NAMES.index("max")
MIN_COLUMN = SIDE_AGGREGATE_NAMES.index("min")
FIRST_AGE_COLUMN = SIDE_AGGREGATE_NAMES.index("days since first")
LAST_AGE_COLUMN = SIDE_AGGREGATE_NAMES.index("days since last")

# The columns of the running statistics.
RUNNING_STATISTIC_COUNT = 5
RUNNING_TOTAL, RUNNING_SQUARES, RUNNING_COUNTERPARTIES, RUNNING_MAX, RUNNING_MIN = range(RUNNING_STATISTIC_COUNT)


class PaymentHistory(NamedTuple):
    """The payments of some nodes on one side, sorted by node and then by time."""

    offsets: np.ndarray  # (nodes + 1,) the first row of each node
    times: np.ndarray
    counterparties: np.ndarray
    running_statistics: np.ndarray  # (payments, 5) over the node's payments up to and including each


class TemporalAggregates:
    """Computes the aggregates of any node at any time. `window_days` limits how far back they reach."""

    def __init__(self, event_graph: EventGraph, window_days: float | None) -> None:
        window_lengths = np.minimum([*RECENT_WINDOW_DAYS, UNLIMITED_WINDOW_DAYS], window_days or np.inf)
        self.window_lengths = (window_lengths * DAY_MILLISECONDS).astype(np.int64)  # ascending
        source, target, amount, time = event_graph.transactions
        time_order = _list_payments_by_time(event_graph.event_transactions, event_graph.event_times, time)

        def build_history(endpoints: tuple[np.ndarray, np.ndarray]) -> PaymentHistory:
            nodes, other_nodes = endpoints
            offsets, order = _sort_by_node(time_order, nodes, event_graph.node_count)
            counterparties = other_nodes[order].astype(np.int32)
            is_first_of_pair = _mark_first_of_pairs(offsets, counterparties)
            running = compute_running_statistics(offsets, amount[order], is_first_of_pair)
            return PaymentHistory(offsets, time[order], counterparties, running)

        self.histories = list(map_with_prefetch(build_history, [(source, target), (target, source)]))  # by side

    def compute_features(
        self, nodes: np.ndarray, times: np.ndarray, event_bounds: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the (nodes, AGGREGATE_COUNT) aggregates of each node before its entry of `times`.

        The sent side comes first. An aggregate of no payments is NaN, except for the counts. `event_bounds` has the
        `TemporalSeeds.decision_event` of each row's seed, by which an overlay finds that seed's new payments.
        """
        output = compute_aggregates(self.histories, nodes, times, self.window_lengths, np.float32)
        return output.reshape(len(nodes), AGGREGATE_COUNT)

    def find_first_payment_times(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the time of the first payment from each of `sources` to its entry of `targets`, or NEVER."""
        sent, received = (history[:3] for history in self.histories)
        return _find_first_payment_times(sent, received, sources, targets)


def compute_aggregates(
    histories: Sequence[PaymentHistory], nodes: np.ndarray, times: np.ndarray, window_lengths: np.ndarray, dtype: type
) -> np.ndarray:
    """Return the (nodes, sides, SIDE_AGGREGATE_COUNT) aggregates. A node that `histories` lack has no payments."""
    output: np.ndarray = np.empty((len(nodes), len(histories), SIDE_AGGREGATE_COUNT), dtype)
    nodes, times = np.ascontiguousarray(nodes, np.int64), np.ascontiguousarray(times, np.int64)
    for side, (offsets, payment_times, _, running) in enumerate(histories):
        _fill_aggregates(offsets, payment_times, running, nodes, times, window_lengths, output, side)
    return output


@numba.njit(cache=True, nogil=True)
def _list_payments_by_time(event_transactions: np.ndarray, event_times: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the transaction indices of the events that are payments, and neither links nor fraud reports."""
    payments = np.empty(len(times), np.int64)
    is_listed = np.zeros(len(times), np.bool_)  # a report that has its payment's time follows that payment
    count = 0
    for event, index in enumerate(event_transactions):
        if event_times[event] != NO_TIME and event_times[event] == times[index] and not is_listed[index]:
            is_listed[index] = True
            payments[count] = index
            count += 1
    return payments[:count]


@numba.njit(cache=True, nogil=True)
def _sort_by_node(payments: np.ndarray, nodes: np.ndarray, node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `PaymentHistory.offsets`, and the indices `payments` after a stable counting sort by `nodes`."""
    payment_nodes = nodes[payments]
    offsets = np.zeros(node_count + 1, np.int64)
    for node in payment_nodes:
        offsets[node + 1] += 1
    offsets = offsets.cumsum()
    next_rows = offsets.copy()
    order = np.empty_like(payments)
    for index, node in enumerate(payment_nodes):
        order[next_rows[node]] = payments[index]
        next_rows[node] += 1
    return offsets, order


@numba.njit(cache=True, nogil=True)
def _mark_first_of_pairs(offsets: np.ndarray, counterparties: np.ndarray) -> np.ndarray:
    """Return whether each payment is its node's first with that counterparty."""
    is_first_of_pair = np.empty(len(counterparties), np.bool_)
    latest_nodes = np.full(len(offsets), -1, np.int32)  # by counterparty
    for node in range(len(offsets) - 1):
        for row in range(offsets[node], offsets[node + 1]):
            is_first_of_pair[row] = latest_nodes[counterparties[row]] != node
            latest_nodes[counterparties[row]] = node
    return is_first_of_pair


@numba.njit(cache=True, nogil=True)
def compute_running_statistics(offsets: np.ndarray, amounts: np.ndarray, is_first_of_pair: np.ndarray) -> np.ndarray:
    """Return `PaymentHistory.running_statistics`. `is_first_of_pair` is true for a payment with a new counterparty."""
    output = np.empty((len(amounts), RUNNING_STATISTIC_COUNT))
    for node in range(len(offsets) - 1):
        total = squares = counterparties = 0.0
        max_amount = -np.inf
        min_amount = np.inf
        for row in range(offsets[node], offsets[node + 1]):
            amount = 0.0 if np.isnan(amounts[row]) else amounts[row]
            total += amount
            squares += amount**2
            counterparties += is_first_of_pair[row]
            max_amount = max(max_amount, amount)
            min_amount = min(min_amount, amount)
            output[row, RUNNING_TOTAL] = total
            output[row, RUNNING_SQUARES] = squares
            output[row, RUNNING_COUNTERPARTIES] = counterparties
            output[row, RUNNING_MAX] = max_amount
            output[row, RUNNING_MIN] = min_amount
    return output


@numba.njit(cache=True, nogil=True)
def _find_first_payment_times(
    sent: tuple[np.ndarray, ...], received: tuple[np.ndarray, ...], sources: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """`sent` and `received` are the first three fields of a `PaymentHistory`. The shorter of two lists is scanned."""
    first_times = np.full(len(sources), NEVER)
    sent_offsets, received_offsets = sent[0], received[0]
    for index in range(len(sources)):
        node, counterparty = sources[index], targets[index]
        if max(node, counterparty) >= len(sent_offsets) - 1:
            continue
        offsets, times, counterparties = sent
        if offsets[node + 1] - offsets[node] > received_offsets[counterparty + 1] - received_offsets[counterparty]:
            offsets, times, counterparties = received
            node, counterparty = counterparty, node
        for row in range(offsets[node], offsets[node + 1]):
            if counterparties[row] == counterparty:
                first_times[index] = times[row]
                break
    return first_times


@numba.njit(cache=True, nogil=True)
def _search_times(times: np.ndarray, starts: np.ndarray, stops: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the first row of each range [start, stop) of `times` that is at least its bound, or the stop.

    The binary searches advance together and without branches, so that their cache misses overlap.
    """
    rows = starts.copy()
    lengths = stops - starts
    active = np.empty(len(starts), np.uint64)
    active_count = 0
    for index in range(len(starts) if len(times) else 0):  # a bound beyond either end needs no search
        is_all_earlier = times[stops[index] - 1] < bounds[index]
        is_any_earlier = times[min(starts[index], len(times) - 1)] < bounds[index]
        rows[index] += lengths[index] * is_all_earlier
        active[active_count] = index
        active_count += (lengths[index] > 0) & is_any_earlier & ~is_all_earlier
    while active_count:  # in an active search, times[row] < bound
        previous_count, active_count = active_count, 0
        for position in range(previous_count):
            index = active[position]
            half = lengths[index] >> 1
            lengths[index] -= half
            is_finished = lengths[index] == 1
            rows[index] += half * (times[np.uint64(rows[index] + half)] < bounds[index]) + is_finished
            active[active_count] = index
            active_count += not is_finished
    return rows


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _fill_aggregates(
    offsets: np.ndarray,
    times: np.ndarray,
    running: np.ndarray,
    nodes: np.ndarray,
    query_times: np.ndarray,
    window_lengths: np.ndarray,
    output: np.ndarray,
    side: int,
) -> None:
    """Write each node's `SIDE_AGGREGATE_NAMES` to `output[:, side]`. The first arguments are of a `PaymentHistory`."""
    node_count = len(offsets) - 1
    for block_start in range(0, len(nodes), QUERY_BLOCK_SIZE):
        block = slice(block_start, block_start + QUERY_BLOCK_SIZE)
        block_times, block_output = query_times[block], output[block, side]
        block_output[:] = np.nan
        starts = offsets[np.minimum(nodes[block], node_count)]
        stops = _search_times(times, starts, offsets[np.minimum(nodes[block] + 1, node_count)], block_times)
        firsts = stops
        totals = np.zeros(len(stops))
        for window_index, window_length in enumerate(window_lengths):  # each window contains the previous one
            firsts = _search_times(times, starts, firsts, block_times - window_length)
            for row in range(len(stops) if len(times) else 0):
                earlier_total = running[firsts[row] - 1, RUNNING_TOTAL]
                totals[row] = running[stops[row] - 1, RUNNING_TOTAL] - (
                    earlier_total if firsts[row] > starts[row] else 0
                )
            for row in range(len(stops)):
                count = stops[row] - firsts[row]
                block_output[row, 2 * window_index] = count  # each window has a count and then a mean
                block_output[row, 2 * window_index + 1] = totals[row] / count if count else np.nan
        for row in range(len(stops)):
            if firsts[row] == stops[row]:
                continue
            first, last, count = firsts[row], stops[row] - 1, stops[row] - firsts[row]
            squares = running[last, RUNNING_SQUARES] - (
                running[first - 1, RUNNING_SQUARES] if first > starts[row] else 0
            )
            block_output[row, TOTAL_COLUMN] = totals[row]
            block_output[row, DEVIATION_COLUMN] = np.sqrt(max(squares / count - (totals[row] / count) ** 2, 0))
            # Subtraction cannot restrict these three to a window.
            if window_lengths[-1] >= UNLIMITED_WINDOW_DAYS * DAY_MILLISECONDS:
                block_output[row, COUNTERPARTIES_COLUMN] = running[last, RUNNING_COUNTERPARTIES]
                block_output[row, MAX_COLUMN] = running[last, RUNNING_MAX]
                block_output[row, MIN_COLUMN] = running[last, RUNNING_MIN]
            block_output[row, FIRST_AGE_COLUMN] = (block_times[row] - times[first]) / DAY_MILLISECONDS
            block_output[row, LAST_AGE_COLUMN] = (block_times[row] - times[last]) / DAY_MILLISECONDS
