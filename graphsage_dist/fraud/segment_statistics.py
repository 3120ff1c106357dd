"""Float32 sums and means over segments. A segment is the rows that have the same entry in `segments`."""

from collections.abc import Sequence

import numba
import numpy as np


def sum_and_average_columns(
    segments: np.ndarray, columns: Sequence[np.ndarray], segment_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (segment_count, columns) sums and means of `columns`. The means of an empty segment are NaN."""
    sums, counts = _sum_columns(segments, tuple(np.ascontiguousarray(c, np.float32) for c in columns), segment_count)
    return sums, divide_by_counts(sums, counts)


def compute_segment_means(segments: np.ndarray, values: np.ndarray, segment_count: int) -> np.ndarray:
    """Return each segment's means of the (rows, columns) `values` that are not NaN, or NaN if there are none."""
    return divide_by_counts(*_sum_valid_values(segments, np.ascontiguousarray(values), segment_count))


def divide_by_counts(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return `sums / counts`, which is NaN where the count is 0."""
    with np.errstate(invalid="ignore"):
        return sums / counts


@numba.njit(cache=True, nogil=True)
def _sum_columns(
    segments: np.ndarray, columns: tuple[np.ndarray, ...], segment_count: int
) -> tuple[np.ndarray, np.ndarray]:
    sums = np.zeros((segment_count, len(columns)), np.float32)
    counts = np.zeros((segment_count, 1), np.float32)
    for row in range(len(segments)):
        segment = np.uint64(segments[row])  # Numba does not test an unsigned index for being negative
        counts[segment, 0] += np.float32(1)
        for column in range(len(columns)):
            sums[segment, column] += columns[column][row]
    return sums, counts


@numba.njit(cache=True, nogil=True)
def _sum_valid_values(segments: np.ndarray, values: np.ndarray, segment_count: int) -> tuple[np.ndarray, np.ndarray]:
    sums = np.zeros((segment_count, values.shape[1]), np.float32)
    counts = np.zeros_like(sums)
    for row in range(len(segments)):
        segment = np.uint64(segments[row])
        for column in range(values.shape[1]):
            is_valid = not np.isnan(values[row, column])
            sums[segment, column] += values[row, column] if is_valid else np.float32(0)
            counts[segment, column] += np.float32(is_valid)
    return sums, counts
