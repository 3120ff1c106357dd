"""The neighbor sampler: from a random key to a batch, with one round of graph requests for each level of the trees.

A relation is an edge type in one direction. The seeds are the nodes to embed. A tree holds the seeds of one node type
and their sampled neighbors, hop by hop. The seeds are concatenated from segments: the sources and the targets of each
edge type's positive pairs, and the uniformly sampled negatives.
"""

from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import islice
from math import ceil
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphsage_dist.config import ModelConfig, TrainConfig
from graphsage_dist.graph.schema import ALL_PAIRS, HIDEABLE_PAIRS, VALIDATION_PAIRS, list_relation_indices
from graphsage_dist.sampling.batch import LazyGather, LinkBatch, LinkLabels, SampledNeighbors, SampledTree
from graphsage_dist.sampling.files import GraphFiles
from graphsage_dist.sampling.kernels import remove_padding
from graphsage_dist.sampling.requests import (
    AdjacencyMaskRequest,
    DegreesRequest,
    InputsRequest,
    NeighborsRequest,
    PairsRequest,
    ShardRequest,
)
from graphsage_dist.sampling.rng import hash_random, hash_random_below

MIN_PAIRS = 16  # of an edge type in a batch, so that a rare one still has in-batch negatives
MIN_SCALED_PAIRS = 4
# With more types than these, MIN_PAIRS and `train.negatives` are scaled down, so that the batch does not grow.
MAX_UNSCALED_EDGE_TYPES = 16
MAX_UNSCALED_TARGET_TYPES = 4

# Independent streams of random numbers. Level d of the trees uses NEIGHBORS_STREAM + d.
PAIRS_STREAM, NEGATIVES_STREAM, NEIGHBORS_STREAM = range(3)

# Yields a round of requests, and receives the responses.
type SamplingCoroutine[T] = Generator[list[ShardRequest], list[Any], T]
type _SegmentKey = tuple[str, int]  # ("source", "target" or "uniform"; relation index, or node type index if shared)


class GraphBackend(Protocol):
    """A graph that a sampler reads by requests, whether it is in this process or partitioned."""

    files: GraphFiles
    device: torch.device
    partition_count: int

    def execute_requests(self, requests: Sequence[ShardRequest]) -> list[Any]:
        """Return one response for each request: a `LazyGather` for an `InputsRequest`, and a tensor for any other."""

    def get_resource_usage(self) -> dict[str, Any]:
        """Return statistics of network traffic and memory for training.json."""


def run_coroutines[T](coroutines: Sequence[SamplingCoroutine[T]], graph: GraphBackend) -> list[T]:
    """Run coroutines with equally many rounds in lockstep, with one call to `graph` a round. Return their results."""
    pending_requests = [next(coroutine) for coroutine in coroutines]
    results = []
    while pending_requests:
        responses = iter(graph.execute_requests([request for requests in pending_requests for request in requests]))
        executed_requests = pending_requests
        pending_requests = []
        for coroutine, requests in zip(coroutines, executed_requests, strict=True):
            try:
                pending_requests.append(coroutine.send(list(islice(responses, len(requests)))))
            except StopIteration as finished:
                results.append(finished.value)
    return results


class HiddenEdges(NamedTuple):
    """Positive pairs in one direction. Each seed in `rows` must not see its partner, the pair's other endpoint."""

    node_type_index: int
    rows: slice  # among the seeds of that node type
    relation_index: int  # leads from the seeds to their partners
    partner_rows: slice  # among the seeds of the partners' node type


class _EdgeTypeSegments(NamedTuple):
    sources: _SegmentKey
    targets: _SegmentKey
    uniform: _SegmentKey


@dataclass
class LinkSampler:
    """Samples link prediction batches, in which each edge type has a fixed number of pairs.

    With `is_padded`, each node has exactly `fanout` neighbor slots. No shape then depends on the data, which a CUDA
    graph requires.
    """

    graph: GraphBackend
    model_config: ModelConfig
    train_config: TrainConfig
    is_padded: bool = False

    def sample_batch(self, random_key: int | Tensor, is_validation: bool = False) -> LinkBatch:
        """Return the training or validation batch that the random key determines."""
        [sampled_batch] = run_coroutines([self.build_batch_coroutine(random_key, is_validation)], self.graph)
        return sampled_batch

    def build_batch_coroutine(self, random_key: int | Tensor, is_validation: bool) -> SamplingCoroutine[LinkBatch]:
        """Return a coroutine for `run_coroutines`, whose result is that of `sample_batch`."""
        pair_set = self._select_pair_set(is_validation)
        positive_pairs = yield from self._sample_positive_pairs(pair_set, random_key)
        segments_by_type, keys_by_relation = self._build_segments(positive_pairs, random_key)
        hidden_edges = []
        if pair_set == HIDEABLE_PAIRS:
            hidden_edges = self._list_hidden_edges(segments_by_type, keys_by_relation)
        seeds = {type_index: torch.cat(list(segments.values())) for type_index, segments in segments_by_type.items()}
        trees = yield from self.sample_trees(seeds, random_key, hidden_edges)

        all_segments: dict[_SegmentKey, Tensor] = {}
        for segments in segments_by_type.values():
            all_segments |= segments
        link_labels = yield from self._build_link_labels(all_segments, keys_by_relation, is_validation)
        behavior_inputs = yield from self._read_behavior_inputs(trees)
        return LinkBatch(
            random_key, trees, [len(nodes) for nodes in all_segments.values()], link_labels, behavior_inputs
        )

    def sample_trees(
        self, seeds: dict[int, Tensor], random_key: int | Tensor, hidden_edges: list[HiddenEdges]
    ) -> SamplingCoroutine[list[SampledTree]]:
        """Sample one tree for each node type index in `seeds`, level by level, without the seeds' `hidden_edges`."""
        relations = self.graph.files.relations
        fanouts = self.model_config.num_neighbors
        if self.model_config.precomputes_outer_hop:  # the input rows already contain the exact means of the last hop
            fanouts = fanouts[:-1]
        roots = [_create_leaf(node_type_index, nodes) for node_type_index, nodes in seeds.items()]
        level = roots
        for depth in range(len(fanouts) + 1):
            # "place" is the stored name of the table of GraphSAGE's input features.
            requests: list[ShardRequest] = [
                InputsRequest(("place", tree.node_type_index), tree.nodes) for tree in level
            ]
            expansions = []
            if depth < len(fanouts):
                expansions = [
                    (tree, index) for tree in level for index in list_relation_indices(relations, tree.node_type_index)
                ]
            for tree, relation_index in expansions:
                hop_key = hash_random(hash_random(random_key, NEIGHBORS_STREAM + depth), relation_index)
                requests.append(NeighborsRequest(relation_index, tree.nodes, hop_key, fanouts[depth]))

            responses = iter((yield requests))
            for tree in level:
                tree.inputs = next(responses)
            for (tree, relation_index), neighbors in zip(expansions, responses, strict=True):
                neighbor_type_index = relations[relation_index].neighbor_type
                for edges in hidden_edges:
                    if depth == 0 and edges.relation_index == relation_index:
                        partners = seeds[neighbor_type_index][edges.partner_rows, None]
                        neighbors[edges.rows].masked_fill_(neighbors[edges.rows] == partners, -1)
                tree.hops.append(self._build_hop(neighbors, neighbor_type_index, tree.inputs.table.dtype))
            level = [hop.tree for tree in level for hop in tree.hops]
        if hidden_edges and self.model_config.precomputes_outer_hop:
            yield from self._exclude_partners_from_means({tree.node_type_index: tree for tree in roots}, hidden_edges)
        return roots

    def _select_pair_set(self, is_validation: bool) -> str:
        """Return the name of the pairs to sample. In HIDEABLE_PAIRS, both endpoints normally have another edge too."""
        if is_validation:
            return VALIDATION_PAIRS
        return HIDEABLE_PAIRS if self.train_config.hide_edges else ALL_PAIRS

    def _sample_positive_pairs(self, pair_set: str, random_key: int | Tensor) -> SamplingCoroutine[dict[int, Tensor]]:
        """Sample (pairs, 2) node indices for each relation index, in proportion to its count in `pair_set`."""
        pair_counts = self.graph.files.pair_counts[pair_set]
        total_count = sum(pair_counts.values())
        min_sample_size = max(_scale_down(MIN_PAIRS, MAX_UNSCALED_EDGE_TYPES, len(pair_counts)), MIN_SCALED_PAIRS)
        requests: list[ShardRequest] = []
        for relation_index, pair_count in pair_counts.items():
            sample_size = max(round(self.train_config.batch_size * pair_count / total_count), min_sample_size)
            rows = self._sample_uniform(random_key, PAIRS_STREAM, relation_index, sample_size, pair_count)
            requests.append(PairsRequest(pair_set, relation_index, rows))
        responses = yield requests
        return dict(zip(pair_counts, responses, strict=True))

    def _build_segments(
        self, positive_pairs: dict[int, Tensor], random_key: int | Tensor
    ) -> tuple[dict[int, dict[_SegmentKey, Tensor]], dict[int, _EdgeTypeSegments]]:
        """Sample the uniform negatives. Return the segments by node type index, and their keys by relation index.

        Edge types with the same target type share one segment of negatives. With `train.negatives=0`, each edge type
        has its own segment, with one negative for each pair.
        """
        files = self.graph.files
        target_types = {files.relations[relation_index].neighbor_type for relation_index in positive_pairs}
        shared_count = _scale_down(self.train_config.negatives, MAX_UNSCALED_TARGET_TYPES, len(target_types))
        segments_by_type: dict[int, dict[_SegmentKey, Tensor]] = defaultdict(dict)
        keys_by_relation = {}
        for relation_index, pairs in positive_pairs.items():
            source_type, target_type, _ = files.relations[relation_index]
            substream = target_type if shared_count else relation_index
            keys = _EdgeTypeSegments(("source", relation_index), ("target", relation_index), ("uniform", substream))
            keys_by_relation[relation_index] = keys
            sources, targets = pairs.long().unbind(1)
            segments_by_type[source_type][keys.sources] = sources
            segments_by_type[target_type][keys.targets] = targets
            if keys.uniform not in segments_by_type[target_type]:
                segments_by_type[target_type][keys.uniform] = self._sample_uniform(
                    random_key, NEGATIVES_STREAM, substream, shared_count or len(pairs), files.node_counts[target_type]
                )
        return segments_by_type, keys_by_relation

    def _list_hidden_edges(
        self, segments_by_type: dict[int, dict[_SegmentKey, Tensor]], keys_by_relation: dict[int, _EdgeTypeSegments]
    ) -> list[HiddenEdges]:
        rows_by_key = {}
        for segments in segments_by_type.values():
            start = 0
            for segment_key, nodes in segments.items():
                rows_by_key[segment_key] = slice(start, start + len(nodes))
                start += len(nodes)
        hidden_edges = []
        for relation_index, keys in keys_by_relation.items():
            source_type, target_type, reverse_index = self.graph.files.relations[relation_index]
            source_rows, target_rows = rows_by_key[keys.sources], rows_by_key[keys.targets]
            hidden_edges.append(HiddenEdges(source_type, source_rows, relation_index, target_rows))
            hidden_edges.append(HiddenEdges(target_type, target_rows, reverse_index, source_rows))
        return hidden_edges

    def _build_hop(self, neighbors: Tensor, neighbor_type_index: int, dtype: torch.dtype) -> SampledNeighbors:
        """Convert (nodes, fanout) `neighbors`, in which -1 is an empty slot, to offsets and a leaf tree."""
        weights = None
        if self.is_padded and self.graph.files.node_counts[neighbor_type_index]:
            # Node 0 fills the empty slots, with weight 0.
            is_filled = neighbors >= 0
            nodes = neighbors.clamp(min=0).view(-1).long()
            offsets = torch.arange(len(neighbors) + 1, device=neighbors.device) * neighbors.shape[1]
            weights = (is_filled / is_filled.sum(1, keepdim=True).clamp(min=1)).to(dtype)[:, :, None]
        elif neighbors.device.type == "cpu":
            offsets, nodes = map(torch.from_numpy, remove_padding(neighbors.numpy()))
        elif self.is_padded:  # the node type is empty, so it has no node 0
            offsets = neighbors.new_zeros(len(neighbors) + 1).long()
            nodes = neighbors.view(-1)[:0].long()
        else:
            offsets = F.pad((neighbors >= 0).sum(1).cumsum(0), (1, 0))
            nodes = neighbors[neighbors >= 0].long()
        return SampledNeighbors(offsets, weights, _create_leaf(neighbor_type_index, nodes))

    def _exclude_partners_from_means(
        self, roots: dict[int, SampledTree], hidden_edges: list[HiddenEdges]
    ) -> SamplingCoroutine[None]:
        """Replace each seed's precomputed neighbor mean by (degree · mean − partner) / (degree − 1), or 0 at degree 1.

        An input row consists of equally wide blocks: the node's features, then one mean for each of its relations.
        """
        relations = self.graph.files.relations
        responses = yield [
            DegreesRequest(edges.relation_index, roots[edges.node_type_index].nodes[edges.rows])
            for edges in hidden_edges
        ]
        for tree in roots.values():
            tree.inputs = LazyGather.from_table(tree.inputs.gather())  # a copy, which can be modified
        for edges, degrees in zip(hidden_edges, responses, strict=True):
            relation_indices = list_relation_indices(relations, edges.node_type_index)
            blocks = roots[edges.node_type_index].inputs.table[edges.rows].chunk(1 + len(relation_indices), dim=1)
            means = blocks[1 + relation_indices.index(edges.relation_index)]
            partner_tree = roots[relations[edges.relation_index].neighbor_type]
            partner_features = partner_tree.inputs.table[edges.partner_rows, : means.shape[1]]
            degrees = degrees[:, None].float()
            means.copy_((degrees * means - partner_features) * ((degrees > 1) / (degrees - 1).clamp(min=1)))

    def _build_link_labels(
        self, segments: dict[_SegmentKey, Tensor], keys_by_relation: dict[int, _EdgeTypeSegments], is_validation: bool
    ) -> SamplingCoroutine[list[LinkLabels]]:
        """Return each edge type's labels. A source's false negatives are its neighbors, its target and itself."""
        uses_in_batch_negatives = is_validation or self.train_config.loss != "logistic"
        requests = []
        for relation_index, keys in keys_by_relation.items():
            candidates = segments[keys.uniform]
            if uses_in_batch_negatives:
                candidates = torch.cat([segments[keys.targets], candidates])
            requests.append(AdjacencyMaskRequest(relation_index, segments[keys.sources], candidates))
        masks = yield list(requests)

        segment_keys = list(segments)
        link_labels = []
        for keys, request, is_false_negative in zip(keys_by_relation.values(), requests, masks, strict=True):
            if is_validation:  # a held-out pair is not in the adjacency lists
                is_false_negative |= segments[keys.targets][:, None] == request.candidates
            relation = self.graph.files.relations[request.relation_index]
            if relation.center_type == relation.neighbor_type:
                is_false_negative |= segments[keys.sources].int()[:, None] == request.candidates.int()
            uniform_count = len(segments[keys.uniform])
            link_labels.append(
                LinkLabels(
                    segment_keys.index(keys.sources),
                    segment_keys.index(keys.targets),
                    segment_keys.index(keys.uniform),
                    is_false_negative[:, :-uniform_count],
                    is_false_negative[:, -uniform_count:],
                )
            )
        return link_labels

    def _read_behavior_inputs(self, trees: list[SampledTree]) -> SamplingCoroutine[dict[int, Tensor]]:
        """Return the seeds' features for the behaviour part of the embedding, by node type index."""
        if not self.model_config.behaviour_dimensions:
            return {}
        responses = yield [InputsRequest(("behaviour", tree.node_type_index), tree.nodes) for tree in trees]
        return {tree.node_type_index: inputs.gather().float() for tree, inputs in zip(trees, responses, strict=True)}

    def _sample_uniform(self, random_key: int | Tensor, stream: int, substream: int, count: int, bound: int) -> Tensor:
        """Return `count` integers in [0, `bound`), sampled with replacement."""
        stream_key = hash_random(hash_random(random_key, stream), substream)
        if isinstance(stream_key, int) and self.graph.device.type == "cpu":  # NumPy is faster on small arrays
            return torch.from_numpy(hash_random_below(stream_key, np.arange(count), bound))
        return hash_random_below(stream_key, torch.arange(count, device=self.graph.device), bound)


def _create_leaf(node_type_index: int, nodes: Tensor) -> SampledTree:
    """Return a tree without hops. Its inputs are a placeholder until the next round's response arrives."""
    return SampledTree(node_type_index, nodes, LazyGather(nodes, nodes))


def _scale_down(count_per_type: int, max_unscaled_types: int, type_count: int) -> int:
    """Return `count_per_type`, reduced so that the total stops growing beyond `max_unscaled_types` types."""
    return ceil(count_per_type * max_unscaled_types / max(type_count, max_unscaled_types))
