"""Skip-gram with negative sampling (Mikolov and others, 2013), on one thread so that it is deterministic."""

import numba
import numpy as np

from graphsage_dist.sampling.rng import hash_random

NEGATIVE_COUNT = 5  # for each center token of a walk; all the tokens in its window share them
INITIAL_LEARNING_RATE = 0.025
# A token is subsampled if its visit count exceeds both this fraction of all visits and this multiple of the mean.
FREQUENT_FRACTION = 1e-3
FREQUENT_MEAN_MULTIPLE = 4
NOISE_EXPONENT = 0.75  # negatives are sampled in proportion to their visit count to this power
SIMD_WIDTH = 16  # rows are padded with zeros to whole vector registers
MAX_LOGIT = 8
SIGMOID_STEPS = 1024
SIGMOID_TABLE = (1 / (1 + np.exp(-np.linspace(-MAX_LOGIT, MAX_LOGIT, SIGMOID_STEPS + 1)))).astype(np.float32)


class SkipGram:
    """Minimizes −log σ(v_t · c_x) − Σ over negatives n of log σ(−v_t · c_n), for each token t near a token x in a walk.

    v is `vectors` and c is `contexts`, both (tokens, width). `learning_rate_scales` multiplies each token's updates, so
    0 freezes it. `visit_counts` has each token's frequency in the walks.
    """

    def __init__(
        self, vectors: np.ndarray, contexts: np.ndarray, learning_rate_scales: np.ndarray, visit_counts: np.ndarray
    ) -> None:
        self.width = vectors.shape[1]
        self.learning_rate_scales = learning_rate_scales.astype(np.float32)
        padding = (0, 0), (0, -self.width % SIMD_WIDTH)
        self._vectors = np.pad(vectors.astype(np.float32), padding)
        self._contexts = np.pad(contexts.astype(np.float32), padding)

        frequent_fraction = max(FREQUENT_FRACTION, FREQUENT_MEAN_MULTIPLE / np.count_nonzero(visit_counts))
        threshold_ratios = frequent_fraction * visit_counts.sum() / visit_counts.clip(min=1)
        self._keep_probabilities = (np.sqrt(threshold_ratios) + threshold_ratios).clip(max=1).astype(np.float32)

        # A uniform sample from this table of tokens follows the noise distribution.
        cumulative_weights = np.cumsum(visit_counts**NOISE_EXPONENT)
        quantiles = np.linspace(0, cumulative_weights[-1], 4 * len(visit_counts) + 1024)[1:]
        self._noise_table = cumulative_weights.searchsorted(quantiles).astype(np.int32)

    @property
    def tables(self) -> list[np.ndarray]:
        """Views of the current vectors and contexts, without the padding."""
        return [self._vectors[:, : self.width], self._contexts[:, : self.width]]

    def train_on_walks(
        self, walks: np.ndarray, max_distance: int, random_key: int, progress: tuple[float, float]
    ) -> None:
        """Run SGD on (walks, length) tokens, pairing each with those up to `max_distance` steps away.

        `progress` has the completed fractions of the whole training before and after these walks. The learning rate
        decays linearly, to zero at 1.
        """
        learning_rates = INITIAL_LEARNING_RATE * (1 - np.linspace(*progress, len(walks), dtype=np.float32))
        _run_sgd(
            self._vectors,
            self._contexts,
            self.learning_rate_scales,
            self._keep_probabilities,
            self._noise_table,
            walks,
            learning_rates,
            max_distance,
            random_key,
        )


@numba.njit(cache=True, nogil=True, fastmath=True)
def _run_sgd(
    vectors: np.ndarray,
    contexts: np.ndarray,
    learning_rate_scales: np.ndarray,
    keep_probabilities: np.ndarray,
    noise_table: np.ndarray,
    walks: np.ndarray,
    learning_rates: np.ndarray,
    max_distance: int,
    random_key: int,
) -> None:
    """Update `vectors` and `contexts` in place. `targets` has the center token, and then its negatives.

    With `fastmath`, the rounding of the results depends on the order of these statements.
    """
    width = vectors.shape[1]  # a compile-time constant would make LLVM unroll these loops, not vectorize them
    subsampled_walk = np.empty(walks.shape[1], np.uint32)
    targets = np.empty(1 + NEGATIVE_COUNT, np.uint32)
    target_contexts = np.empty((1 + NEGATIVE_COUNT, width), np.float32)
    context_updates = np.empty((1 + NEGATIVE_COUNT, width), np.float32)
    errors = np.empty(1 + NEGATIVE_COUNT, np.float32)
    vector = np.empty(width, np.float32)
    for row in range(len(walks)):
        length = 0
        key = hash_random(random_key, row)
        for step in range(walks.shape[1]):  # without a branch: the next token overwrites one that is dropped
            subsampled_walk[length] = walks[row, step]
            length += hash_random(key, step) < keep_probabilities[walks[row, step]] * 2.0**32
        for center in range(length):
            key = hash_random(key, center)
            for slot in range(1 + NEGATIVE_COUNT):
                # (32 random bits · n) >> 32 is uniform in [0, n).
                targets[slot] = (
                    noise_table[hash_random(key, slot) * len(noise_table) >> 32] if slot else subsampled_walk[center]
                )
                for column in range(width):
                    target_contexts[slot, column] = contexts[targets[slot], column]
                    context_updates[slot, column] = 0
            radius = 1 + (hash_random(key, 0) * max_distance >> 32)
            for position in range(max(center - radius, 0), min(center + radius + 1, length)):
                token = subsampled_walk[position]
                if position == center:
                    continue
                for column in range(width):
                    vector[column] = vectors[token, column]
                for slot in range(1 + NEGATIVE_COUNT):
                    logit = np.float32(0)
                    for column in range(width):
                        logit += vector[column] * target_contexts[slot, column]
                    table_index = int((logit + MAX_LOGIT) * (SIGMOID_STEPS / MAX_LOGIT / 2) + 0.5)
                    probability = SIGMOID_TABLE[min(max(table_index, 0), SIGMOID_STEPS)]
                    residual = learning_rates[row] * ((slot == 0) - probability)
                    errors[slot] = residual * (slot == 0 or targets[slot] != targets[0])  # skip center as negative
                for slot in range(1 + NEGATIVE_COUNT):
                    error = errors[slot]
                    scaled_error = errors[slot] * learning_rate_scales[token]
                    for column in range(width):
                        context_updates[slot, column] += error * vector[column]
                    for column in range(width):
                        vectors[token, column] += scaled_error * target_contexts[slot, column]
            for slot in range(1 + NEGATIVE_COUNT):
                target = targets[slot]
                scale = learning_rate_scales[target]
                for column in range(width):
                    contexts[target, column] += scale * context_updates[slot, column]
