"""Estimate the retrieval metric during training, from the nodes that the validation batches already embed."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphsage_dist.models.retrieval import EmbeddedNodes, estimate_recall
from graphsage_dist.sampling.batch import LinkBatch


class RecallEstimator:
    """Ranks the pairs of one rank's validation batches against the uniform negatives of all ranks' batches."""

    def __init__(self, node_counts: Sequence[int]) -> None:
        self.node_counts = node_counts
        # By node type indices. An item has the node indices and unit vectors of one segment, or of sources and targets.
        self._pairs: dict[tuple[int, int], list[tuple[Tensor, ...]]] = defaultdict(list)
        self._uniform_nodes: dict[int, list[tuple[Tensor, ...]]] = defaultdict(list)

    def add_batch(self, batch: LinkBatch, root_embeddings: list[Tensor]) -> None:
        """Keep the batch's pairs and uniform negatives. `root_embeddings` has one tensor for each of its trees."""
        indices = torch.cat([tree.nodes for tree in batch.trees]).split(batch.segment_lengths)
        vectors = F.normalize(torch.cat(root_embeddings).float()).split(batch.segment_lengths)
        root_types = np.concatenate([np.full(len(tree.nodes), tree.node_type_index) for tree in batch.trees])
        types = root_types[np.cumsum(batch.segment_lengths) - 1].tolist()  # of each segment
        for links in batch.link_labels:
            source, target = links.source_segment, links.target_segment
            pair_tensors = (indices[source], vectors[source], indices[target], vectors[target])
            self._pairs[types[source], types[target]].append(pair_tensors)
        for segment in sorted({links.uniform_segment for links in batch.link_labels}):
            self._uniform_nodes[types[segment]].append((indices[segment], vectors[segment]))

    def compute_and_reset(self, all_gather: Callable[[Tensor], Tensor]) -> float:
        """Return the estimated recall of this rank's pairs, and forget the batches. All ranks must call this together.

        `all_gather` stacks a tensor of every rank, or returns it unchanged in a single process.
        """
        uniform_samples = {}
        for type_index, segments in self._uniform_nodes.items():
            indices, vectors = (all_gather(tensor).numpy(force=True) for tensor in _concatenate_columns(segments))
            uniform_samples[type_index] = EmbeddedNodes(type_index, indices.ravel(), vectors.reshape(indices.size, -1))
        pairs = []
        for (source_type, target_type), segments in self._pairs.items():
            arrays = [tensor.numpy(force=True) for tensor in _concatenate_columns(segments)]
            pairs.append((EmbeddedNodes(source_type, *arrays[:2]), EmbeddedNodes(target_type, *arrays[2:])))
        self._pairs.clear()
        self._uniform_nodes.clear()
        return estimate_recall(pairs, uniform_samples, self.node_counts)


def _concatenate_columns(rows: list[tuple[Tensor, ...]]) -> list[Tensor]:
    return [torch.cat(column) for column in zip(*rows, strict=True)]
