"""Stable hashes of arrays and text. They order a snapshot's nodes and identify loads, so they must never change."""

import hashlib

import numba
import numpy as np
import pyarrow as pa

FNV_OFFSET_BASIS = 0xCBF29CE484222325
FNV_PRIME = 0x100000001B3


def hash_splitmix64(x: np.ndarray) -> np.ndarray:
    """Return the SplitMix64 finalizer, a bijective hash, of each element of a uint64 array."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def compute_array_digest(array: np.ndarray) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of a contiguous array's bytes."""
    return hashlib.sha256(array.data).hexdigest()[:16]


def hash_text_rows(*columns: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return one uint64 hash for each row of `columns`, which are cast to text. A null counts as an empty string."""
    hashes = np.full(len(columns[0]), FNV_OFFSET_BASIS, np.uint64)
    for column in columns:
        text = pa.chunked_array(column if isinstance(column, pa.ChunkedArray) else [column])
        text = text.cast(pa.large_string()).fill_null("").combine_chunks()
        if len(text):
            _, offsets, data = text.buffers()
            _update_fnv1a(hashes, np.frombuffer(offsets, np.int64)[text.offset :], np.frombuffer(data, np.uint8))
        hashes = hash_splitmix64(hashes)
    return hashes


def hash_table_rows(table: pa.Table) -> np.ndarray:
    """Return one uint64 hash for each row of a table of text, numbers and booleans."""
    hashes = np.zeros(len(table), np.uint64)
    for column in table.columns:
        if column.type == pa.float64():  # its bits are hashed, because formatting floats as text is slow
            hashes = hash_splitmix64(hashes ^ column.fill_null(np.inf).to_numpy().view(np.uint64))
        else:
            hashes = hash_splitmix64(hashes ^ hash_text_rows(column))
    return hashes


@numba.njit(cache=True, nogil=True)
def _update_fnv1a(hashes: np.ndarray, offsets: np.ndarray, data: np.ndarray) -> None:
    """Update each row's FNV-1a hash in place with the bytes `data[offsets[row] : offsets[row + 1]]`."""
    for row in range(len(hashes)):
        value = hashes[row]
        for position in range(offsets[row], offsets[row + 1]):
            value = (value ^ np.uint64(data[position])) * np.uint64(FNV_PRIME)
        hashes[row] = value
