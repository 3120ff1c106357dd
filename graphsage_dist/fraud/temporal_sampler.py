"""Temporal neighbor sampling: at every hop, each node's latest events strictly before the seed's decision time.

An event is a transaction, or the report of a payment as a fraud. The sampled graph, which event_graph.py writes, has a
table of nodes and a table of events. Events are indexed in time order, and a node's adjacency lists hold event indices,
so "before a time" is "below an index". All times are milliseconds since 1970.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numba
import numpy as np
import torch

from graphsage_dist.config import FraudConfig
from graphsage_dist.graph.relations import TARGET_SIDE
from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.graph.time_range import DAY_MILLISECONDS
from graphsage_dist.sampling.batch import LazyGather
from graphsage_dist.sampling.requests import InputsRequest, RecentEventsRequest
from graphsage_dist.sampling.sampler import GraphBackend, SamplingCoroutine
from graphsage_dist.utils.arrays import pack_pair_keys

NODE_TABLE = 0
EVENT_TABLE = 1
NEVER = -NO_TIME  # later than any time
NO_TRANSACTION = -1
AMOUNT_GAP_SCALE = 30  # spreads small differences between scaled amounts before their logarithm is taken


class EventColumn(IntEnum):
    """The columns of the events' integer table, which is stored as "facts". They describe the event's transaction."""

    SOURCE = 0
    TARGET = 1
    TIME = 2
    KNOWN_TIME = 3  # when it became known as a fraud, or NEVER
    TRANSACTION_INDEX = 4


class RelationGroup(IntEnum):
    """The groups of relations whose edges are pooled together."""

    SENT = 0
    RECEIVED = 1
    LINKS = 2
    REPORTS = 3


class NodeFeature(IntEnum):
    """The first columns of `SampledLevel.node_features`. Above the last level, the node's stored inputs follow."""

    IS_KNOWN_BAD = 0
    IS_FIRST_ROOT = 1  # whether the node is the seed's account, or the sender of its payment


class EdgeFeature(IntEnum):
    """The first columns of `SampledLevel.edge_features`. The parent edge is the edge one level up."""

    AGE = 0  # log(1 + days before the decision)
    IS_KNOWN_FRAUD = 1
    IS_SETTLED = 2  # whether fraud.delay_days have passed, so that a fraud would have been reported
    TIME_GAP = 3  # log(1 + days between this edge and the parent edge)
    IS_AFTER_PARENT = 4
    AMOUNT_GAP = 5  # the logarithm of the difference from the parent edge's scaled amount
    SCALED_AMOUNT = 6  # the first of the event's stored inputs, which fill the remaining columns


class TemporalSeeds(NamedTuple):
    """The starting points of sampling, with one row for each example to classify."""

    roots: np.ndarray  # node indices: (seeds, 1) accounts, or (seeds, 2) the sender and the receiver of payments
    decision_time: np.ndarray
    window_start_event: np.ndarray  # the number of events before the start of fraud.window_days
    decision_event: np.ndarray  # the number of events before the decision time
    scaled_amount: np.ndarray  # of the payment, or 0 for an account
    excluded_transactions: np.ndarray  # (seeds, any number) transaction indices to skip, for explanations

    @property
    def example_count(self) -> int:
        return len(self.roots)

    def take(self, rows: np.ndarray | slice) -> "TemporalSeeds":
        return TemporalSeeds(*(column[rows] for column in self))


class SampledLevel(NamedTuple):
    """The sampled nodes at one depth, each with the edge from its parent. Level 0 holds the roots.

    Each field has a row for each node, and is a NumPy array, or a tensor once it is in a batch.
    """

    seed_index: Any
    nodes: Any
    node_features: Any
    log_degrees: Any  # (nodes, relations) log(1 + events in the window); it has no columns at the last level
    parent_index: Any  # a row of the level above
    relation_index: Any
    group_index: Any  # a `RelationGroup`
    transaction_index: Any
    edge_features: Any  # column-major; at level 0, only the seed's scaled amount
    node_inputs: Any  # a `LazyGather` of the nodes' stored inputs, which are too many to copy at the last level


class KnownBadAccounts(NamedTuple):
    """The accounts whose fraud label a model may see, and the time from which it may see each."""

    nodes: np.ndarray  # ascending
    known_time: np.ndarray

    def is_known_at(self, nodes: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return whether each of `nodes` was known to be bad strictly before its entry of `times`."""
        is_known = np.isin(nodes, self.nodes)  # for many nodes this uses a lookup table, and is faster than a search
        rows = np.flatnonzero(is_known)
        is_known[rows] = self.known_time[self.nodes.searchsorted(nodes[rows])] < times[rows]
        return is_known


@dataclass
class TemporalSampler:
    """Samples the neighborhoods of seeds. Its methods are coroutines that yield requests to `graph`."""

    graph: GraphBackend
    config: FraudConfig
    relation_groups: np.ndarray  # (relations,) the `RelationGroup` of each
    known_bad: KnownBadAccounts
    labels_read_time: int = NEVER  # the data has no later reports, so IS_SETTLED is evaluated at this time at most
    includes_gnn_inputs: bool = True  # if False, omit the degrees, and all stored inputs but the scaled amount

    def sample_levels(self, seeds: TemporalSeeds) -> SamplingCoroutine[list[SampledLevel]]:
        """Return the level of the roots, and one level for each fanout in `config.num_neighbors`."""
        seeds = TemporalSeeds(*map(np.ascontiguousarray, seeds))  # another layout would compile the kernels again
        level = _build_root_level(seeds)
        edge_times = seeds.decision_time[level.seed_index]
        levels = []
        for fanout in self.config.num_neighbors:
            events = yield from self._read_recent_events(level.nodes, seeds.decision_event[level.seed_index], fanout)
            level = yield from self._add_node_features(level, seeds)
            if self.includes_gnn_inputs:
                degrees = yield from self._count_events_in_window(level.nodes, level.seed_index, events, seeds)
                level = level._replace(
                    node_features=np.hstack([level.node_features, _gather_rows(level.node_inputs)]),
                    log_degrees=apply_log1p(degrees.astype(np.float32)).T,
                )
            levels.append(level)
            level, edge_times = yield from self._sample_next_level(level, edge_times, events, seeds)
        level = yield from self._add_node_features(level, seeds)
        return [*levels, level]

    def _read_recent_events(self, nodes: np.ndarray, bounds: np.ndarray, fanout: int) -> SamplingCoroutine[np.ndarray]:
        """Return (relations, nodes, 1 + fanout): the count of each node's events below its bound, then the latest."""
        rows = torch.from_numpy(pack_pair_keys(nodes, bounds))
        responses = yield [RecentEventsRequest(index, rows, fanout) for index in range(len(self.relation_groups))]
        return np.stack([response.numpy() for response in responses])

    def _count_events_in_window(
        self, nodes: np.ndarray, seed_index: np.ndarray, events: np.ndarray, seeds: TemporalSeeds
    ) -> SamplingCoroutine[np.ndarray]:
        """Return the (relations, nodes) degrees. `events` is from `_read_recent_events`, at the decision times."""
        if not self.config.window_days:
            return events[:, :, 0]
        expired_events = yield from self._read_recent_events(nodes, seeds.window_start_event[seed_index], fanout=0)
        expired_events[self.relation_groups == RelationGroup.LINKS] = 0  # a link has no time, so never expires
        return events[:, :, 0] - expired_events[:, :, 0]

    def _sample_next_level(
        self, parent_level: SampledLevel, parent_edge_times: np.ndarray, events: np.ndarray, seeds: TemporalSeeds
    ) -> SamplingCoroutine[tuple[SampledLevel, np.ndarray]]:
        """Return the level that the parents' `events` lead to, without node features, and the times of its edges."""
        parent_index, relation_index, event_indices = _list_edges(events)
        event_rows = torch.from_numpy(event_indices)
        responses = yield [InputsRequest((table_name, EVENT_TABLE), event_rows) for table_name in ("facts", "inputs")]
        facts, stored_inputs = map(_gather_rows, responses)
        indices, features = _select_edges(
            parent_index,
            relation_index,
            facts,
            stored_inputs,
            stored_inputs.shape[1] if self.includes_gnn_inputs else 1,
            parent_level.seed_index,
            parent_level.transaction_index,
            parent_edge_times,
            np.ascontiguousarray(_get_scaled_amounts(parent_level), np.float32),
            seeds.decision_time,
            seeds.excluded_transactions,
            np.float32(self.config.window_days or np.inf),
            round((self.config.delay_days or 0) * DAY_MILLISECONDS),
            self.labels_read_time,
        )
        if self.config.hub_degree:
            seed_index, nodes, *_ = indices
            events = yield from self._read_recent_events(nodes, seeds.decision_event[seed_index], fanout=0)
            degrees = yield from self._count_events_in_window(nodes, seed_index, events, seeds)
            is_within_limit = degrees.sum(axis=0) <= self.config.hub_degree
            indices, features = indices.compress(is_within_limit, axis=1), features.compress(is_within_limit, axis=1)
        for feature in (EdgeFeature.AGE, EdgeFeature.TIME_GAP, EdgeFeature.AMOUNT_GAP):
            apply_log1p(features[feature])
        seed_index, nodes, parent_index, relation_index, transaction_index, edge_times = indices
        level = SampledLevel(
            seed_index=seed_index,
            nodes=nodes,
            node_features=None,
            log_degrees=np.zeros((len(nodes), 0), np.float32),
            parent_index=parent_index,
            relation_index=relation_index,
            group_index=self.relation_groups.take(relation_index),
            transaction_index=transaction_index,
            edge_features=features.T,
            node_inputs=None,
        )
        return level, edge_times

    def _add_node_features(self, level: SampledLevel, seeds: TemporalSeeds) -> SamplingCoroutine[SampledLevel]:
        """Return `level` with the `NodeFeature` columns, and with `node_inputs` if `includes_gnn_inputs`."""
        is_first_root = level.nodes == seeds.roots[:, 0].take(level.seed_index)
        is_known_bad = self.known_bad.is_known_at(level.nodes, seeds.decision_time.take(level.seed_index))
        features = np.empty((len(NodeFeature), len(level.nodes)), np.float32)
        # An account never sees its own label, by whatever path it is reached.
        features[NodeFeature.IS_KNOWN_BAD] = is_known_bad & ~is_first_root
        features[NodeFeature.IS_FIRST_ROOT] = is_first_root
        node_inputs = None
        if self.includes_gnn_inputs:
            [node_inputs] = yield [InputsRequest(("inputs", NODE_TABLE), torch.from_numpy(level.nodes))]
        return level._replace(node_features=features.T, node_inputs=node_inputs)


def apply_log1p(values: np.ndarray) -> np.ndarray:
    """Replace each of `values` by log(1 + value), and return the array. Torch vectorizes this, and NumPy does not."""
    torch.from_numpy(values).log1p_()
    return values


def _gather_rows(response: LazyGather) -> np.ndarray:
    """Return `response.gather()` as an array. NumPy copies narrow rows faster than torch does."""
    return response.table.numpy().take(response.indices.numpy(), axis=0)


def _build_root_level(seeds: TemporalSeeds) -> SampledLevel:
    seed_index = np.repeat(np.arange(seeds.example_count), seeds.roots.shape[1])
    zeros = np.zeros(len(seed_index), np.int64)
    return SampledLevel(
        seed_index=seed_index,
        nodes=seeds.roots.ravel(),
        node_features=None,
        log_degrees=np.zeros((len(seed_index), 0), np.float32),
        parent_index=zeros,
        relation_index=zeros,
        group_index=zeros,
        transaction_index=np.full_like(zeros, NO_TRANSACTION),
        edge_features=seeds.scaled_amount[seed_index, None],
        node_inputs=None,
    )


def _get_scaled_amounts(level: SampledLevel) -> np.ndarray:
    is_root_level = level.edge_features.shape[1] == 1
    return level.edge_features[:, 0 if is_root_level else EdgeFeature.SCALED_AMOUNT]


@numba.njit(cache=True, nogil=True)
def _list_edges(events: np.ndarray) -> np.ndarray:
    """Return three rows: the parent, relation and event index of each edge in `events`, ordered by parent.

    `events` is from `TemporalSampler._read_recent_events`.
    """
    relation_count, parent_count, width = events.shape
    edge_count = 0
    for relation_index in range(relation_count):
        for parent_index in range(parent_count):
            edge_count += min(events[relation_index, parent_index, 0], width - 1)
    edges = np.empty((3, edge_count), np.int64)
    edge = np.uint64(0)
    for parent_index in range(parent_count):
        for relation_index in range(relation_count):
            for slot in range(1, width):
                event_index = events[relation_index, parent_index, slot]
                if event_index < 0:
                    break
                edges[0, edge] = parent_index
                edges[1, edge] = relation_index
                edges[2, edge] = event_index
                edge += np.uint64(1)
    return edges


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _select_edges(
    parent_indices: np.ndarray,
    relation_indices: np.ndarray,
    facts: np.ndarray,
    stored_inputs: np.ndarray,
    input_width: int,
    parent_seeds: np.ndarray,
    parent_transactions: np.ndarray,
    parent_times: np.ndarray,
    parent_amounts: np.ndarray,
    decision_times: np.ndarray,
    excluded_transactions: np.ndarray,
    window_days: np.float32,
    label_delay: int,
    labels_read_time: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return two arrays with a column for each edge that is in the window, not excluded, and not its parent's edge.

    The first has the seed, node, parent, relation and transaction index, and the time. The second has the
    `EdgeFeature` rows, before any logarithm, with `input_width` stored inputs. The first four arguments have a row for
    each edge, those named `parent_*` after them for each parent, and the next two for each seed.
    """
    indices = np.empty((6, len(facts)), np.int64)
    features = np.empty((EdgeFeature.SCALED_AMOUNT.value + input_width, len(facts)), np.float32)
    day_length = np.float32(DAY_MILLISECONDS)
    count = np.uint64(0)  # Numba does not test an unsigned index for being negative
    for edge in range(len(facts)):
        parent = np.uint64(parent_indices[edge])
        seed = np.uint64(parent_seeds[parent])
        decision_time = decision_times[seed]
        transaction = facts[edge, EventColumn.TRANSACTION_INDEX.value]
        time = facts[edge, EventColumn.TIME.value]
        is_dated = time != NO_TIME
        has_gap = is_dated & (parent_times[parent] != NO_TIME)
        age_days = np.float32((decision_time - time) * is_dated) / day_length
        gap_days = np.float32((time - parent_times[parent]) * has_gap) / day_length
        is_parent_target = relation_indices[edge] & 1 == TARGET_SIDE
        node = facts[edge, EventColumn.SOURCE.value if is_parent_target else EventColumn.TARGET.value]

        indices[0, count], indices[1, count], indices[2, count] = seed, node, parent
        indices[3, count], indices[4, count], indices[5, count] = relation_indices[edge], transaction, time
        features[EdgeFeature.AGE.value, count] = age_days
        features[EdgeFeature.IS_KNOWN_FRAUD.value, count] = facts[edge, EventColumn.KNOWN_TIME.value] < decision_time
        is_settled = is_dated & (time + label_delay < min(decision_time, labels_read_time))
        features[EdgeFeature.IS_SETTLED.value, count] = is_settled
        features[EdgeFeature.TIME_GAP.value, count] = abs(gap_days)
        features[EdgeFeature.IS_AFTER_PARENT.value, count] = gap_days > 0
        amount_gap = abs(stored_inputs[edge, 0] - parent_amounts[parent])
        features[EdgeFeature.AMOUNT_GAP.value, count] = np.float32(AMOUNT_GAP_SCALE) * amount_gap
        for column in range(input_width):
            features[EdgeFeature.SCALED_AMOUNT.value + column, count] = stored_inputs[edge, column]

        is_selected = (transaction != parent_transactions[parent]) & (age_days <= window_days)
        for column in range(excluded_transactions.shape[1]):
            is_selected &= transaction != excluded_transactions[seed, column]
        count += np.uint64(is_selected)  # avoids a branch: the next edge overwrites one that is not selected
    return indices[:, :count], features[:, :count]
