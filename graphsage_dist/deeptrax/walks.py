"""Random walks on a graph projection whose edges are never materialized, so memory is linear in the payments.

Two merchants are linked if one account paid both within a time window. A step from a merchant picks one of its
payments, and then another payment of that account within the window. Two accounts are linked if they paid one merchant
on the same day. A token is a vertex of the projection: a node, or all the nodes of one brand.
"""

from typing import NamedTuple, Self

import numba
import numpy as np

from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.graph.time_range import DAY_MILLISECONDS
from graphsage_dist.sampling.rng import hash_random

MAX_STEP_ATTEMPTS = 16  # to reach a different token, after which the walk repeats its current token
MILLISECONDS_PER_SECOND = 1000


class Projection(NamedTuple):
    """The payments, sorted by counterparty and then by time, so that a payment's window is a contiguous range."""

    tokens: np.ndarray  # (payments,)
    offsets: np.ndarray  # (tokens + 1,) the windows of token i are `windows[offsets[i] : offsets[i + 1]]`
    windows: np.ndarray  # (payments whose window has another token, 2) start and stop indices into `tokens`

    @classmethod
    def from_payments(
        cls,
        tokens: np.ndarray,
        token_count: int,
        counterparties: np.ndarray,
        timestamps: np.ndarray,
        window_days: float | None,
    ) -> Self:
        """Index the payments, given each one's token, counterparty and timestamp in milliseconds.

        If `window_days` is None, the window is the calendar day. Undated links count as simultaneous.
        """
        if window_days is None:
            tick_length, window_ticks = DAY_MILLISECONDS, 0
        else:
            tick_length, window_ticks = (
                MILLISECONDS_PER_SECOND,
                round(window_days * DAY_MILLISECONDS / MILLISECONDS_PER_SECOND),
            )
        ticks = timestamps // tick_length
        is_dated = timestamps != NO_TIME
        ticks = np.where(is_dated, ticks - ticks.min(where=is_dated, initial=2**62), 0)
        # The keys of different counterparties are more than one window apart.
        keys = counterparties.astype(np.int64) * (ticks.max(initial=0) + 1 + window_ticks) + ticks
        order = keys.argsort(kind="stable")
        keys = keys[order]
        tokens = tokens[order].astype(np.int32)
        starts = keys.searchsorted(keys - window_ticks)
        stops = keys.searchsorted(keys + window_ticks, "right")

        token_change_counts = np.r_[0, np.cumsum(tokens[1:] != tokens[:-1])]
        linked_payments = np.flatnonzero(token_change_counts[stops - 1] > token_change_counts[starts])
        linked_payments = linked_payments[tokens[linked_payments].argsort(kind="stable")]
        offsets = np.r_[0, np.bincount(tokens[linked_payments], minlength=token_count).cumsum()]
        return cls(tokens, offsets, np.stack([starts[linked_payments], stops[linked_payments]], axis=1, dtype=np.int32))

    @property
    def linked_mask(self) -> np.ndarray:
        """A (tokens,) boolean mask of the tokens that are linked to another token."""
        return np.diff(self.offsets) > 0

    def sample_walks(self, start_tokens: np.ndarray, length: int, random_key: int) -> np.ndarray:
        """Return (start tokens, length) tokens, one walk in each row. Every start token must be in `linked_mask`."""
        return _sample_walks(self.tokens, self.offsets, self.windows, start_tokens.astype(np.int32), length, random_key)


@numba.njit(cache=True, nogil=True)
def _sample_walks(
    tokens: np.ndarray, offsets: np.ndarray, windows: np.ndarray, start_tokens: np.ndarray, length: int, random_key: int
) -> np.ndarray:
    walks = np.empty((len(start_tokens), length), np.int32)
    walks[:, 0] = start_tokens
    for step in range(1, length):  # outermost, so that the cache misses of many walks overlap
        for row in range(len(start_tokens)):
            token = walks[row, step - 1]
            step_key = hash_random(hash_random(random_key, step), row)
            first_window = offsets[token]
            window_count = offsets[token + 1] - offsets[token]
            for attempt in range(MAX_STEP_ATTEMPTS):
                # (32 random bits · n) >> 32 is uniform in [0, n).
                window = first_window + (hash_random(step_key, 2 * attempt) * window_count >> 32)
                start, stop = windows[window, 0], windows[window, 1]
                walks[row, step] = tokens[start + (hash_random(step_key, 2 * attempt + 1) * (stop - start) >> 32)]
                if walks[row, step] != token:
                    break
    return walks
