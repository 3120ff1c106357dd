"""The mean of ReLU activations over each node's neighbors, and its gradient, compiled for CPUs.

`table` is (neighbors, width), in float32 or in bfloat16 stored as int16. The neighbors of node i are its rows
`offsets[i] : offsets[i + 1]`. Those rows are indexed as uint64, for which Numba omits its test for negative indices.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import overload

CHUNK_COUNT = 16  # parallel ranges of nodes. It is fixed, so that no sum depends on the number of threads
compile_kernel = numba.njit(cache=True, nogil=True, parallel=True, error_model="numpy")


@compile_kernel
def compute_relu_mean(
    table: np.ndarray, bias: np.ndarray, offsets: np.ndarray, means: np.ndarray, hop_index: int
) -> None:
    """Write each node's mean of relu(row + bias), or 0 without neighbors, to `means[node, hop_index]`."""
    for chunk in numba.prange(CHUNK_COUNT):
        total = np.empty(len(bias), np.float32)
        for node in range(
            len(means) * np.int64(chunk) // CHUNK_COUNT, len(means) * (np.int64(chunk) + 1) // CHUNK_COUNT
        ):
            for column in range(len(bias)):
                total[column] = 0
            for row in range(offsets[node], offsets[node + 1]):
                for column in range(len(bias)):
                    total[column] += max(_to_float32(table[np.uint64(row), column]) + bias[column], np.float32(0))
            weight = np.float32(1 / max(offsets[node + 1] - offsets[node], 1))
            for column in range(len(bias)):
                means[node, hop_index, column] = _to_table_dtype(total[column] * weight, means)


@compile_kernel
def backpropagate_relu_mean(
    table: np.ndarray,
    bias: np.ndarray,
    offsets: np.ndarray,
    mean_gradients: np.ndarray,
    hop_index: int,
    bias_gradients: np.ndarray,
) -> None:
    """Overwrite `table` with its gradient, and add the gradient of `bias` to `bias_gradients` (CHUNK_COUNT, width).

    `mean_gradients` (nodes, hops, width) is the gradient of the `means` of `compute_relu_mean`.
    """
    for chunk in numba.prange(CHUNK_COUNT):
        relu_gradient = np.empty(len(bias), np.float32)
        for node in range(
            len(mean_gradients) * np.int64(chunk) // CHUNK_COUNT,
            len(mean_gradients) * (np.int64(chunk) + 1) // CHUNK_COUNT,
        ):
            weight = np.float32(1 / max(offsets[node + 1] - offsets[node], 1))
            for column in range(len(bias)):
                relu_gradient[column] = _to_float32(mean_gradients[node, hop_index, column]) * weight
            for row in range(offsets[node], offsets[node + 1]):
                for column in range(len(bias)):
                    is_active = _to_float32(table[np.uint64(row), column]) + bias[column] > 0
                    gradient = relu_gradient[column] * np.float32(is_active)
                    table[np.uint64(row), column] = _to_table_dtype(gradient, table)
                    bias_gradients[chunk, column] += gradient


def _to_float32(element: Any) -> Any:
    """Convert a table's element to float32, of which a bfloat16 is the upper half. Only Numba code can call this."""


def _to_table_dtype(value: Any, table: Any) -> Any:
    """Round a float32 to the representation that `table` uses. Only Numba code can call this."""


@overload(_to_float32)
def _overload_to_float32(element):  # type: ignore[no-untyped-def]  # Numba requires the exact signature of the lambdas
    if element == numba.float32:
        return lambda element: element
    return lambda element: np.int32(element << 16).view(np.float32)


@overload(_to_table_dtype)
def _overload_to_table_dtype(value, table):  # type: ignore[no-untyped-def]
    if table.dtype == numba.float32:
        return lambda value, table: value
    return lambda value, table: np.int16(np.int32(np.float32(value).view(np.int32) + 0x8000) >> 16)
