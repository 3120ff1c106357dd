"""Read, write and partition NumPy arrays that may be larger than memory, one chunk of rows at a time."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from graphsage_dist.utils.system import get_private_memory_bytes, get_total_memory_bytes
from graphsage_dist.utils.threads import map_with_prefetch

CHUNK_ROW_COUNT = 1 << 18  # the number of transactions or edges that are processed at a time
WRITE_BUFFER_BYTES = 1 << 25  # Linux caches a large write in huge pages, which make random reads faster
MAX_MEMORY_FRACTION = 0.2  # once a process uses this fraction of the machine's memory, scratch arrays are file-backed
PAGE_BYTES = 4096
PAGES_PER_TASK = 1 << 14


def iter_chunk_slices(count: int, size: int | None = None) -> Iterator[slice]:
    """Yield consecutive slices that cover `count` rows. Each has at most `size` rows, by default CHUNK_ROW_COUNT."""
    size = size or CHUNK_ROW_COUNT
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def find_group_starts(values: np.ndarray) -> np.ndarray:
    """Return the index of the first element of each group of consecutive equal `values`."""
    return np.flatnonzero(np.r_[len(values) > 0, values[1:] != values[:-1]])


def rank_within_group(*columns: np.ndarray) -> np.ndarray:
    """Return each row's zero-based index within its group of consecutive rows that are equal in all `columns`."""
    row_indices = np.arange(len(columns[0]))
    group_starts = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        start_indices = find_group_starts(column)
        group_starts[start_indices] = start_indices
    return row_indices - np.maximum.accumulate(group_starts)


def pack_pair_keys(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Pack pairs of non-negative 32-bit integers into int64 keys, which sort by `first` and then by `second`."""
    return first.astype(np.int64) << 32 | second


def map_array(path: Path) -> np.ndarray:
    """Memory-map an .npy file read-only, so that all processes share its pages."""
    return np.asarray(np.load(path, mmap_mode="r"))


@contextmanager
def open_array_writer(path: Path, dtype: DTypeLike, *row_shape: int) -> Iterator[Callable[[np.ndarray], None]]:
    """Create an .npy file, and yield a function that appends an array of shape (rows, *row_shape) to it."""
    row_count = 0

    def write_header() -> None:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (row_count, *row_shape)}
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header)

    def append_rows(rows: np.ndarray) -> None:
        nonlocal row_count
        row_count += len(rows)
        file.write(np.ascontiguousarray(rows, dtype).ravel().data)

    with path.open("wb", WRITE_BUFFER_BYTES) as file:
        write_header()
        yield append_rows
        write_header()  # NumPy pads the header, so its length does not depend on the row count


def write_array(path: Path, chunks: Iterable[np.ndarray], dtype: DTypeLike, *row_shape: int) -> None:
    """Write the concatenation of `chunks`, each of shape (rows, *row_shape), to an .npy file."""
    with open_array_writer(path, dtype, *row_shape) as append_rows:
        for rows in chunks:
            append_rows(rows)


def allocate_scratch_array(directory: Path, dtype: DTypeLike, *shape: int) -> np.ndarray:
    """Return an uninitialized array. If memory is low, it is mapped to an anonymous file in `directory`."""
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    if not size_bytes or get_private_memory_bytes() + size_bytes < MAX_MEMORY_FRACTION * get_total_memory_bytes():
        array = np.empty(shape, dtype)  # NumPy requests huge pages, which make random reads faster
        _touch_pages(array)
        return array
    with tempfile.TemporaryFile(dir=directory) as file:
        os.posix_fallocate(file.fileno(), 0, size_bytes)  # so that a full disk raises here, instead of SIGBUS later
        return np.asarray(np.memmap(file, dtype, "r+", shape=shape))


def _touch_pages(array: np.ndarray) -> None:
    """Write to each page of `array`, so that it counts as private memory when the next array is allocated."""
    first_bytes = array.reshape(-1).view(np.uint8)[::PAGE_BYTES]
    page_slices = iter_chunk_slices(len(first_bytes), PAGES_PER_TASK)
    list(map_with_prefetch(lambda pages: first_bytes[pages].fill(0), page_slices))


def compute_bucket_count(row_count: int) -> int:
    """Return the number of buckets that gives each of them fewer than CHUNK_ROW_COUNT rows on average."""
    return row_count // CHUNK_ROW_COUNT + 1


def argsort_buckets(bucket_indices: np.ndarray, total_buckets: int) -> np.ndarray:
    """Return the stable permutation that sorts `bucket_indices`, which are all less than `total_buckets`."""
    # NumPy uses a radix sort for types of up to 16 bits.
    return bucket_indices.astype(np.min_scalar_type(total_buckets)).argsort(kind="stable")


def partition_on_disk(
    chunks: Iterable[tuple[np.ndarray, np.ndarray]], total_buckets: int, directory: Path
) -> Iterator[np.ndarray]:
    """Partition rows through a temporary file in `directory`, and yield the rows of each bucket, in input order.

    Each of `chunks` is a pair: an int64 array of rows, and the bucket index of each row.
    """
    offsets_by_chunk = []  # for each chunk, the file offsets between which its buckets lie
    row_shape = ()
    with tempfile.TemporaryFile(dir=directory) as file:
        for rows, bucket_indices in chunks:
            row_shape = rows.shape[1:]
            bucket_bytes = np.bincount(bucket_indices, minlength=total_buckets) * rows[:1].nbytes
            offsets_by_chunk.append(file.tell() + np.r_[0, bucket_bytes.cumsum()])
            file.write(rows.take(argsort_buckets(bucket_indices, total_buckets), axis=0).ravel().data)
        file.flush()
        for bucket in range(total_buckets):
            byte_ranges = [(offsets[bucket], offsets[bucket + 1]) for offsets in offsets_by_chunk]
            bucket_buffer = bytearray().join(
                os.pread(file.fileno(), end - start, start) for start, end in byte_ranges if end > start
            )
            yield np.frombuffer(bucket_buffer, np.int64).reshape(-1, *row_shape)
