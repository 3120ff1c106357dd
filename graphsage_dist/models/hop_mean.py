"""Neighbor means over a hop: the sampled neighbors of a `SampledTree`'s roots under one edge type and direction."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphsage_dist.models import kernels
from graphsage_dist.sampling.batch import SampledNeighbors
from graphsage_dist.utils.device import match_numba_thread_count
from graphsage_dist.utils.tensors import to_array


class HopRows(NamedTuple):
    """The location of a hop's neighbors: `tables[table_index][rows]`."""

    hop: SampledNeighbors
    table_index: int
    rows: slice


def compute_hop_mean(table: Tensor, indices: Tensor | None, hop: SampledNeighbors) -> Tensor:
    """Return (roots, width): each root's mean of its neighbors' rows, which are `table[indices]` or the whole table."""
    if hop.weights is not None:  # a padded hop: (roots, fanout, 1) weights, which are 0 for an empty slot
        rows = table if indices is None else table[indices]
        return (rows.unflatten(0, hop.weights.shape[:2]) * hop.weights).sum(1)
    if indices is None:
        indices = torch.arange(len(table), device=table.device)
    sums = F.embedding_bag(indices, table, hop.offsets[:-1], mode="sum")  # needs no synchronization with the GPU
    return sums.div_(hop.offsets.diff().clamp(min=1)[:, None].to(sums.dtype))


def compute_relu_means(
    tables: Sequence[Tensor], biases: Sequence[Tensor], hop_rows_by_tree: Sequence[Sequence[HopRows]]
) -> Sequence[Tensor]:
    """Return (roots, hops · width) for each tree: the mean of relu(row + bias) over each root's neighbors in each hop.

    `tables[i]` is a (rows, width) CPU tensor, whose bias is `biases[i]`. The `rows` of a table's hops must be
    consecutive slices that cover it, except for padding at its end. The backward pass overwrites the tables.
    """
    return _ReluMeans.apply(hop_rows_by_tree, *tables, *biases)


class _ReluMeans(torch.autograd.Function):
    """Fused bias, ReLU and mean. Each pass reads the tables (a step's largest tensors) once; backward is in-place."""

    @staticmethod
    def forward(ctx: Any, hop_rows_by_tree: Sequence[Sequence[HopRows]], *tensors: Tensor) -> tuple[Tensor, ...]:
        table_count = len(tensors) // 2
        arrays = [to_array(tensor) for tensor in tensors]
        tables, biases = arrays[:table_count], arrays[table_count:]
        ctx.hop_rows_by_tree, ctx.tables, ctx.biases = hop_rows_by_tree, tables, biases
        ctx.table_gradients = [tensor.detach() for tensor in tensors[:table_count]]
        width = tensors[0].shape[1]
        outputs = [tensors[0].new_empty(len(hops[0].hop.offsets) - 1, len(hops) * width) for hops in hop_rows_by_tree]
        match_numba_thread_count()
        for hops, output in zip(hop_rows_by_tree, outputs, strict=True):
            means = to_array(output).reshape(len(output), len(hops), width)
            for hop_index, (hop, table_index, rows) in enumerate(hops):
                table, bias = tables[table_index], biases[table_index]
                kernels.compute_relu_mean(table[rows], bias, hop.offsets.numpy(), means, hop_index)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        tables = vars(ctx).pop("tables")  # they are overwritten, so a second backward pass must fail
        width = len(ctx.biases[0])
        bias_gradients = np.zeros((len(tables), kernels.CHUNK_COUNT, width), np.float32)
        padding_starts = {}
        for hops, gradient in zip(ctx.hop_rows_by_tree, output_gradients, strict=True):
            mean_gradients = to_array(gradient.contiguous()).reshape(len(gradient), len(hops), width)
            for hop_index, (hop, table_index, rows) in enumerate(hops):
                table, bias = tables[table_index], ctx.biases[table_index]
                kernels.backpropagate_relu_mean(
                    table[rows], bias, hop.offsets.numpy(), mean_gradients, hop_index, bias_gradients[table_index]
                )
                padding_starts[table_index] = rows.stop
        for table_index, padding_start in padding_starts.items():
            tables[table_index][padding_start:] = 0
        return None, *vars(ctx).pop("table_gradients"), *torch.from_numpy(bias_gradients.sum(1))
