"""The feature columns of the gradient-boosted trees: payment history, neighbor statistics, flows and embeddings.

A seed is an example to classify. A root is its account, or the sender or the receiver of its payment. Each column has a
`FeatureDescription`. The descriptions are cached, and are in the same order as the columns.
"""

from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from graphsage_dist.fraud.aggregates import SIDE_AGGREGATE_NAMES, TemporalAggregates
from graphsage_dist.fraud.descriptions import FeatureDescription, Unit
from graphsage_dist.fraud.flow_descriptions import describe_flows
from graphsage_dist.fraud.history_descriptions import (
    PAYMENT_AMOUNT,
    describe_amount_comparisons,
    describe_history,
    describe_known_frauds,
    describe_neighbor_means,
)
from graphsage_dist.fraud.segment_statistics import compute_segment_means, divide_by_counts, sum_and_average_columns
from graphsage_dist.fraud.temporal_sampler import (
    EdgeFeature,
    NodeFeature,
    RelationGroup,
    SampledLevel,
    TemporalSeeds,
    apply_log1p,
)
from graphsage_dist.graph.relations import get_relation_side

SIDE_COUNT = 2  # the source and the target of a transaction
EPSILON = 1e-9  # prevents division by zero
EMBEDDING_COSINE = FeatureDescription(
    group="likeness of the two ends",
    name="similarity of the sender and the receiver",
    phrase="the sender and the receiver have a similarity of {value}",
    unit=Unit.NUMBER,
    topic="similarity",
    missing_phrase="the sender or the receiver is new",
)


class FeatureBlock(NamedTuple):
    """Feature columns and their descriptions."""

    descriptions: tuple[FeatureDescription, ...]  # one for each column
    values: np.ndarray  # (examples, columns)

    @classmethod
    def from_group(
        cls, group_name: str, values: np.ndarray, phrase: str = "the pattern of nearby payments resembles past frauds"
    ) -> "FeatureBlock":
        """Return columns whose values mean nothing to a reader. `phrase` is the reason that stands for all of them."""
        return cls((_describe_opaque_group(group_name, phrase),) * values.shape[1], values)

    @classmethod
    def concatenate(cls, blocks: Sequence["FeatureBlock"]) -> "FeatureBlock":
        """Return the columns of all `blocks` side by side, as float32."""
        values = np.hstack([block.values for block in blocks], dtype=np.float32)
        return cls(tuple(chain.from_iterable(block.descriptions for block in blocks)), values)

    @property
    def group_names(self) -> list[str]:
        """The feature group of each column."""
        return [description.group for description in self.descriptions]

    def take(self, rows: np.ndarray | slice) -> "FeatureBlock":
        return FeatureBlock(self.descriptions, self.values[rows])


_describe_opaque_group = cache(FeatureDescription.for_opaque_group)


def get_root_names(seeds: TemporalSeeds) -> tuple[str, ...]:
    """Return how feature descriptions refer to each column of `seeds.roots`."""
    return ("the account",) if seeds.roots.shape[1] == 1 else ("the sender", "the receiver")


def build_history_features(
    seeds: TemporalSeeds, aggregates: TemporalAggregates, amounts: np.ndarray | None
) -> FeatureBlock:
    """Return the roots' aggregates. For payments, add `amounts` and how they compare with each root's history."""
    blocks = []
    for side, root_name in enumerate(get_root_names(seeds)):
        root_aggregates = aggregates.compute_features(seeds.roots[:, side], seeds.decision_time, seeds.decision_event)
        blocks.append(FeatureBlock(describe_history(root_name), root_aggregates))
        if amounts is not None:
            # What the sender usually sends, or what the receiver usually receives.
            side_aggregates = np.hsplit(root_aggregates, SIDE_COUNT)[side]
            comparisons = _compare_amounts(amounts, side_aggregates)
            blocks.append(FeatureBlock(describe_amount_comparisons(root_name, side), comparisons))
    if amounts is not None:
        blocks.append(FeatureBlock((PAYMENT_AMOUNT,), amounts[:, None]))
    return FeatureBlock.concatenate(blocks)


def build_neighbor_features(
    seeds: TemporalSeeds, levels: Sequence[SampledLevel], aggregates: TemporalAggregates
) -> FeatureBlock:
    """Return statistics of the known frauds within two sampled hops, and the means of the neighbors' aggregates.

    All are per segment. A segment is one root's edges in one `RelationGroup`, such as its sent payments. With two
    hops, also return the second-hop edges' mean scaled amount, and the fraction that lead back to the first root.
    """
    first_hop = levels[1]
    segment_count = seeds.roots.size * len(RelationGroup)
    segments = first_hop.parent_index * len(RelationGroup) + first_hop.group_index
    fraud_columns = _compute_first_hop_fraud_columns(first_hop, segments, segment_count)
    neighbor_aggregates = aggregates.compute_features(
        first_hop.nodes, seeds.decision_time[first_hop.seed_index], seeds.decision_event[first_hop.seed_index]
    )
    mean_columns = []
    for values in (neighbor_aggregates, first_hop.edge_features[:, [EdgeFeature.SCALED_AMOUNT]]):
        signed_logarithms = np.copysign(apply_log1p(abs(values)), values)
        mean_columns.append(compute_segment_means(segments, signed_logarithms, segment_count))

    has_second_hop = len(levels) > 2
    if has_second_hop:
        # Split each segment by whether the first-hop neighbor is the source or the target of the second-hop edge.
        second_hop = levels[2]
        subsegments = (segments * SIDE_COUNT).take(second_hop.parent_index)
        subsegments += get_relation_side(second_hop.relation_index)
        columns = (
            second_hop.node_features[:, NodeFeature.IS_KNOWN_BAD],
            second_hop.edge_features[:, EdgeFeature.IS_KNOWN_FRAUD],
            second_hop.edge_features[:, EdgeFeature.SCALED_AMOUNT],
            second_hop.node_features[:, NodeFeature.IS_FIRST_ROOT],
        )
        sums, means = sum_and_average_columns(subsegments, columns, segment_count * SIDE_COUNT)
        fraud_columns += [values[:, :2].reshape(segment_count, -1) for values in (sums, means)]
        mean_columns.append(means[:, 2:].reshape(segment_count, -1))

    root_names = get_root_names(seeds)
    descriptions = describe_known_frauds(root_names, has_second_hop) + describe_neighbor_means(
        root_names, has_second_hop
    )
    values = [np.hstack(columns).reshape(seeds.example_count, -1) for columns in (fraud_columns, mean_columns)]
    return FeatureBlock(descriptions, np.hstack(values, dtype=np.float32))


def build_flow_block(seeds: TemporalSeeds, root_flows: np.ndarray) -> FeatureBlock:
    """Return the (seeds, roots, flow features) `root_flows` as columns."""
    descriptions = tuple(chain.from_iterable(map(describe_flows, get_root_names(seeds))))
    return FeatureBlock(descriptions, root_flows.reshape(seeds.example_count, -1))


def build_embedding_features(seeds: TemporalSeeds, root_embeddings: np.ndarray) -> FeatureBlock:
    """Return the (seeds, roots, dimensions) `root_embeddings` as columns, and for payments their cosine too."""
    blocks = [
        FeatureBlock.from_group(
            f"embedding of {name}", root_embeddings[:, side], f"{name} resembles past frauds in whom it trades with"
        )
        for side, name in enumerate(get_root_names(seeds))
    ]
    if seeds.roots.shape[1] == SIDE_COUNT:
        cosines = root_embeddings.prod(axis=1).sum(axis=1, keepdims=True)
        blocks.append(FeatureBlock((EMBEDDING_COSINE,), cosines))
    return FeatureBlock.concatenate(blocks)


def _compare_amounts(amounts: np.ndarray, side_aggregates: np.ndarray) -> np.ndarray:
    recent_mean = side_aggregates[:, SIDE_AGGREGATE_NAMES.index("mean 30d")]
    mean = side_aggregates[:, SIDE_AGGREGATE_NAMES.index("mean")]
    deviation = side_aggregates[:, SIDE_AGGREGATE_NAMES.index("standard deviation")]
    return np.c_[
        amounts / (abs(recent_mean) + EPSILON),
        amounts / (abs(mean) + EPSILON),
        (amounts - mean) / (deviation + EPSILON),
    ]


def _compute_first_hop_fraud_columns(hop: SampledLevel, segments: np.ndarray, segment_count: int) -> list[np.ndarray]:
    """Return (segments, columns) arrays with the counts, rates and ages of the known frauds among the roots' edges.

    A payment is settled once it is fraud.delay_days old, and clean if it is settled and not a known fraud. The streak
    is the frauds since the latest clean payment.
    """
    ages = hop.edge_features[:, EdgeFeature.AGE]
    scaled_amounts = hop.edge_features[:, EdgeFeature.SCALED_AMOUNT]
    is_fraud = hop.edge_features[:, EdgeFeature.IS_KNOWN_FRAUD] > 0
    is_settled = hop.edge_features[:, EdgeFeature.IS_SETTLED] > 0
    is_bad_neighbor = hop.node_features[:, NodeFeature.IS_KNOWN_BAD]

    def compute_minimums(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        minimums = np.full(segment_count, np.nan, np.float32)
        np.fmin.at(minimums, segments[mask], values[mask])
        return minimums

    latest_clean_ages = compute_minimums(ages, is_settled & ~is_fraud)
    is_in_streak = is_fraud & ~(ages > latest_clean_ages[segments])  # true if no payment is clean (NaN)
    columns = (is_bad_neighbor, is_fraud, is_in_streak, is_settled | is_fraud)
    counts, rates = sum_and_average_columns(segments, columns, segment_count)
    _, fraud_counts, _, known_outcome_counts = np.hsplit(counts, len(columns))
    return [
        counts[:, :3],
        latest_clean_ages[:, None],
        rates[:, :1],
        divide_by_counts(fraud_counts, known_outcome_counts),
        compute_minimums(ages, is_fraud)[:, None],  # the age of the latest fraud
        compute_minimums(-ages, is_in_streak)[:, None],  # minus the age of the streak's first fraud
        compute_minimums(scaled_amounts, is_in_streak)[:, None],
    ]
