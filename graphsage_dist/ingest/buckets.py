"""Partition int64 rows on disk by the hash in their first column, so that only one bucket is in memory."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from graphsage_dist.utils.arrays import compute_bucket_count, partition_on_disk


def stack_columns(*columns: np.ndarray | int) -> np.ndarray:
    """Return a (rows, columns) array. A scalar is repeated in every row."""
    return np.stack(np.broadcast_arrays(*columns), axis=1)


def iter_buckets(chunks: Iterable[np.ndarray], row_count: int) -> Iterator[np.ndarray]:
    """Yield the rows of `chunks` as one array for each bucket. Rows with an equal first column share a bucket.

    `row_count` is an estimate, which sets the number of buckets.
    """
    partition_count = compute_bucket_count(row_count)
    chunks_with_buckets = ((chunk, chunk[:, 0] % partition_count) for chunk in chunks)
    return partition_on_disk(chunks_with_buckets, partition_count, Path(tempfile.gettempdir()))
