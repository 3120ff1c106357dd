"""A link prediction batch: a tree of sampled neighbors for each node type, in flat tensors with offsets.

The roots of the trees are the endpoints of the batch's positive pairs, and its uniformly sampled negatives.
A relation is an edge type in one direction.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A CUDA copy is asynchronous, and not freed while the default stream uses it."""
    if device.type != "cuda":
        return tensor.to(device)
    copy = tensor.contiguous().pin_memory().to(device, non_blocking=True)
    copy.record_stream(torch.cuda.default_stream(device))
    return copy


class LazyGather(NamedTuple):
    """`table[indices]`, not yet evaluated, so that the model can average the rows without copying them first."""

    table: Tensor  # (table rows, width)
    indices: Tensor  # (n,)

    @classmethod
    def from_table(cls, table: Tensor) -> "LazyGather":
        """Select every row of `table`, in order."""
        return cls(table, torch.arange(len(table), device=table.device))

    def gather(self) -> Tensor:
        """Return a copy of the selected rows, of shape (n, width)."""
        return self.table.index_select(0, self.indices)

    def to(self, device: torch.device) -> "LazyGather":
        """Copy the table or only its selected rows to `device`, whichever is smaller."""
        rows = self if len(self.table) <= len(self.indices) else LazyGather.from_table(self.gather())
        return LazyGather(copy_to_device(rows.table, device), copy_to_device(rows.indices, device))


@dataclass
class SampledTree:
    """n root nodes of one type, with their input features and, recursively, their sampled neighbors."""

    node_type_index: int
    nodes: Tensor  # (n,) indices among the nodes of that type
    inputs: LazyGather  # (n, width)
    hops: list["SampledNeighbors"] = field(default_factory=list)  # one per relation of the node type; empty at a leaf

    def to(self, device: torch.device) -> "SampledTree":
        hops = [hop.to(device) for hop in self.hops]
        return SampledTree(self.node_type_index, copy_to_device(self.nodes, device), self.inputs.to(device), hops)


class SampledNeighbors(NamedTuple):
    """The sampled neighbors of a tree's n roots under one relation."""

    offsets: Tensor  # (n + 1,) the neighbors of root i are `tree.nodes[offsets[i] : offsets[i + 1]]`
    weights: Tensor | None  # (n, fanout, 1) each slot's weight in the mean, 0 for padding; None if there is no padding
    tree: SampledTree  # its roots are the neighbors

    @classmethod
    def from_self_loops(cls, tree: SampledTree) -> "SampledNeighbors":
        """Make each root of `tree` its own only neighbor."""
        is_padded = any(hop.weights is not None for hop in tree.hops)
        weights = tree.inputs.table.new_ones(len(tree.nodes), 1, 1) if is_padded else None
        return cls(torch.arange(len(tree.nodes) + 1, device=tree.nodes.device), weights, tree)

    def to(self, device: torch.device) -> "SampledNeighbors":
        weights = None if self.weights is None else copy_to_device(self.weights, device)
        return SampledNeighbors(copy_to_device(self.offsets, device), weights, self.tree.to(device))


class LinkLabels(NamedTuple):
    """One edge type's positive pairs and negatives. The first three fields index `LinkBatch.segment_lengths`.

    A source's negatives are the targets of the other pairs ("in-batch") and uniformly sampled nodes. The masks are True
    where the candidate in a column is a false negative for the source in a row: its neighbor, its target or itself.
    """

    source_segment: int
    target_segment: int
    uniform_segment: int
    false_in_batch_mask: Tensor  # (pairs, pairs) bool
    false_uniform_mask: Tensor  # (pairs, uniform negatives) bool

    def to(self, device: torch.device) -> "LinkLabels":
        return self._replace(
            false_in_batch_mask=copy_to_device(self.false_in_batch_mask, device),
            false_uniform_mask=copy_to_device(self.false_uniform_mask, device),
        )


@dataclass
class LinkBatch:
    """The input of one training or validation step."""

    random_key: int | Tensor  # seeds the step's sampling, dropout and noise
    trees: list[SampledTree]
    segment_lengths: list[int]  # these lengths split the concatenated roots into sources, targets and uniform negatives
    link_labels: list[LinkLabels]
    behavior_inputs: dict[int, Tensor]  # by node type index: the roots' inputs to the behavior network, (n, width)

    def to(self, device: torch.device) -> "LinkBatch":
        trees = [tree.to(device) for tree in self.trees]
        labels_by_edge_type = [labels.to(device) for labels in self.link_labels]
        inputs_by_type = {
            type_index: copy_to_device(inputs, device) for type_index, inputs in self.behavior_inputs.items()
        }
        return LinkBatch(self.random_key, trees, self.segment_lengths, labels_by_edge_type, inputs_by_type)
