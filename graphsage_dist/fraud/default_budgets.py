"""Defaults of a fraud experiment that shrink on a dense graph, where sampled neighborhoods are large."""

import math
from dataclasses import replace

import numpy as np

from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.training.fit import BASE_STEP_COUNT
from graphsage_dist.utils.logging import log
from graphsage_dist.workspace.run import RunSettings

DEFAULT_FANOUTS = (20, 4)
MAX_RELATIONS_AT_FULL_FANOUT = 8
MAX_SAMPLED_EDGES = 600  # for an average node, over both hops
MAX_INPUTS_PER_NODE = 8000  # first-layer input values of a node's sampled neighbors, above which steps are reduced
MIN_STEP_COUNT = 200


def compute_default_fanouts(snapshot: Snapshot) -> tuple[int, ...]:
    """Return DEFAULT_FANOUTS, reduced if a node type has many relations or an average node's sample is too large."""
    divisor = max(1, _count_relations_per_type(snapshot) / MAX_RELATIONS_AT_FULL_FANOUT)
    while True:
        fanouts = tuple(math.ceil(fanout / divisor) for fanout in DEFAULT_FANOUTS)
        first_count, second_count = (_estimate_neighbor_count(snapshot, fanout) for fanout in fanouts)
        if first_count * (1 + second_count) <= MAX_SAMPLED_EDGES or max(fanouts) == 1:
            return fanouts
        divisor *= 2


def limit_default_steps(snapshot: Snapshot, settings: RunSettings) -> RunSettings:
    """Return `settings` with fewer steps for the embeddings if `train.max_steps` is unset and a step is costly."""
    feature_count = settings.features.sketch_width + 2 * len(settings.features.attributes)  # each has a missing flag
    neighbor_count = _estimate_neighbor_count(snapshot, settings.model.num_neighbors[0])
    input_count = neighbor_count * feature_count * (1 + _count_relations_per_type(snapshot))
    if settings.train.max_steps or input_count <= MAX_INPUTS_PER_NODE:
        return settings
    step_count = max(int(BASE_STEP_COUNT * MAX_INPUTS_PER_NODE / input_count), MIN_STEP_COUNT)
    log.info("  a step is costly on this graph, so training stops after %d. train.max_steps sets that.", step_count)
    return replace(settings, train=replace(settings.train, max_steps=step_count))


def _count_relations_per_type(snapshot: Snapshot) -> int:
    """Return the largest number of relations that one node type has."""
    return int(np.bincount([relation.center_type for relation in snapshot.schema.relations]).max())


def _estimate_neighbor_count(snapshot: Snapshot, fanout: int) -> float:
    """Return the mean number of edges that are sampled for a node, if all nodes of a type had equal degrees."""
    node_counts = np.array(snapshot.manifest["node_counts"])
    center_counts = node_counts[[relation.center_type for relation in snapshot.schema.relations]]
    edge_counts = np.repeat(snapshot.manifest["transaction_counts"], 2)
    return float(np.minimum(edge_counts, fanout * center_counts).sum() / node_counts.sum())
