"""Pair the rows of two tables one to one, by endpoints, amount and time."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from graphsage_dist.graph.columns import TRANSACTION_ID_COLUMN
from graphsage_dist.ingest.hashing import get_epoch_microseconds, hash_endpoints_and_amount
from graphsage_dist.utils.arrays import rank_within_group
from graphsage_dist.utils.hashing import hash_splitmix64

# In microseconds. Exports may round to milliseconds or seconds, but only truncate to minutes or days.
MAX_ROUNDED_RESOLUTION = 1_000_000
UNMATCHED = -1


class MatchKeys(NamedTuple):
    """The values by which rows are matched. Each array has one element for each row."""

    key: np.ndarray  # int64 hash of the endpoints and the amount
    time: np.ndarray  # microseconds since 1970, or NO_TIME
    has_id: np.ndarray  # whether the row has a transaction id

    @classmethod
    def from_rows(cls, rows: pa.Table) -> Self:
        """Return the keys of a table of transactions."""
        has_id = np.zeros(len(rows), bool)
        if TRANSACTION_ID_COLUMN in rows.schema.names:
            has_id = rows[TRANSACTION_ID_COLUMN].is_valid().to_numpy()
        return cls(hash_endpoints_and_amount(rows).view(np.int64), get_epoch_microseconds(rows), has_id)

    def take(self, indices: np.ndarray) -> "MatchKeys":
        """Return the keys of the rows at `indices`."""
        return MatchKeys(*(column[indices] for column in self))


def match_rows(
    rows: MatchKeys,
    candidates: MatchKeys,
    resolutions: Iterable[int],
    preferences: tuple[np.ndarray, np.ndarray] | None = None,
) -> np.ndarray:
    """Return each row's index among the `candidates`, or UNMATCHED. No candidate is used twice.

    Exactly equal times are paired first, then times that are equal at each of the `resolutions` (in microseconds). Two
    rows that both have a transaction id are never paired. `preferences` breaks ties: it has an int64 hash of the other
    columns for each row and for each candidate, and equal hashes are paired first.
    """
    matched_indices = np.full(len(rows.key), UNMATCHED)
    is_available = np.ones(len(candidates.key), bool)
    for resolution, offset in _iter_time_roundings(resolutions):
        row_keys = _hash_with_rounded_time(rows, resolution, offset)
        candidate_keys = _hash_with_rounded_time(candidates, resolution, offset)
        passes = [(row_keys, candidate_keys)]
        if preferences:
            row_preferences, candidate_preferences = (values.view(np.uint64) for values in preferences)
            passes.insert(0, (row_keys ^ row_preferences, candidate_keys ^ candidate_preferences))
        for left_keys, right_keys in passes:
            # A row with an id may take only a candidate without one. A row without an id may take any candidate.
            for row_mask, candidate_mask in ((rows.has_id, ~candidates.has_id), (~rows.has_id, True)):
                left = np.flatnonzero(row_mask & (matched_indices == UNMATCHED))
                right = np.flatnonzero(candidate_mask & is_available)
                left_matches, right_matches = _pair_equal_keys(left_keys[left], right_keys[right])
                matched_indices[left[left_matches]] = right[right_matches]
                is_available[right[right_matches]] = False
    return matched_indices


def _hash_with_rounded_time(keys: MatchKeys, resolution: int, offset: int) -> np.ndarray:
    return hash_splitmix64(
        keys.key.view(np.uint64) ^ hash_splitmix64(((keys.time + offset) // resolution).view(np.uint64))
    )


def _iter_time_roundings(resolutions: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Yield (resolution, offset), where a time becomes (time + offset) // resolution."""
    for resolution in sorted({1, *resolutions}):
        yield resolution, 0
        if 1 < resolution <= MAX_ROUNDED_RESOLUTION:
            yield resolution, resolution // 2


def _pair_equal_keys(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return indices into both arrays, which pair the n-th occurrence of a key in one with the n-th in the other."""
    left_order, right_order = left.argsort(kind="stable"), right.argsort(kind="stable")
    left, right = left[left_order], right[right_order]
    positions = right.searchsorted(left) + rank_within_group(left)
    is_paired = positions < right.searchsorted(left, "right")
    return left_order[is_paired], right_order[positions[is_paired]]
