"""Train DeepTrax, which is skip-gram on random walks, from scratch or from an earlier model.

Each projection, which links the nodes on one side of an edge type if they share a counterparty, is trained separately.
A token is a vertex of a projection: a node, or all the nodes of one brand.
"""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from graphsage_dist.config import ModelConfig
from graphsage_dist.deeptrax.model import DeepTrax, ProjectionVocabulary, TokenWeights
from graphsage_dist.deeptrax.skipgram import SkipGram
from graphsage_dist.deeptrax.walks import Projection
from graphsage_dist.embeddings.alignment import fit_rotation
from graphsage_dist.errors import InputError
from graphsage_dist.graph.relations import get_edge_type_index, get_relation_side
from graphsage_dist.graph.schema import list_relation_indices
from graphsage_dist.graph.snapshot import NO_TIME, Snapshot
from graphsage_dist.graph.time_range import find_snapshot_range
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.sampling.rng import hash_random
from graphsage_dist.utils.arrays import iter_chunk_slices
from graphsage_dist.utils.device import CPU
from graphsage_dist.utils.hashing import compute_array_digest
from graphsage_dist.utils.logging import create_progress_bar, log
from graphsage_dist.utils.threads import map_with_prefetch

WARM_LEARNING_RATE_SCALE = 0.25  # in a warm start, for a token that is already trained
WALK_BATCH_SIZE = 1 << 15
MIN_WALK_COUNT = 30_000  # per projection; a small one gets more than `model.walks` walks from each token


def fit_deeptrax(
    snapshot: Snapshot,
    config: ModelConfig,
    seed: int,
    run_directory: Path,
    previous_model: DeepTrax | None,
    is_warm_start: bool,
) -> dict[str, Any]:
    """Train a model, write it to `run_directory`, and return its training summary and metrics.

    A warm start continues from `previous_model`. Otherwise the new vectors are rotated to match that model, if it is
    given. No validation period is held out, because a node that first appears in it would have no trained vector.
    """
    start_time = time.perf_counter()
    warm_model = previous_model if is_warm_start else None
    view = SnapshotView(snapshot, None, warm_model.schema if warm_model else None)
    regular_range = find_snapshot_range(snapshot)
    last_timestamp = regular_range.last if regular_range else NO_TIME
    relation_indices = warm_model.relation_indices if warm_model else _select_relations(snapshot)
    model = DeepTrax(run_directory, view.schema, config, relation_indices, last_timestamp)
    vocabularies = model.build_vocabularies(view)

    with create_progress_bar("train", len(vocabularies) * config.walks, "rounds") as progress_bar:

        def fit_projection(projection_index: int) -> TokenWeights:
            vocabulary = vocabularies[projection_index]
            return _train_weights(
                vocabulary.build_projection(),
                _get_initial_weights(warm_model, projection_index, vocabulary, model.vector_width),
                config,
                hash_random(seed, projection_index),
                progress_bar.update,
            )

        weights_by_projection = list(map_with_prefetch(fit_projection, range(len(vocabularies))))
    if not any(weights.is_trained.any() for weights in weights_by_projection):
        raise InputError(
            f"No two nodes share a counterparty within model.window_days={config.window_days}. Increase that setting."
        )

    for vocabulary, weights in zip(vocabularies, weights_by_projection, strict=True):
        trained_count, token_count = weights.is_trained.sum(), len(weights.is_trained)
        log.info("  %s: %s of %s are linked to another", vocabulary, f"{trained_count:,}", f"{token_count:,}")
        vocabulary.estimate_untrained_vectors(weights.vectors, weights.is_trained, weights.is_changed)
        if previous_model and not warm_model and previous_model.vector_width == model.vector_width:
            _align_weights(weights, vocabulary, previous_model)
    model.write(vocabularies, weights_by_projection)
    return {
        "trainers": 1,
        "partitions": 1,
        "device": "cpu",
        "dtype": "float32",
        "steps": config.walks,
        "seconds": round(time.perf_counter() - start_time, 2),
        "weight_digests": [
            compute_array_digest(np.concatenate([weights.vectors for weights in weights_by_projection]))
        ],
        "history": [],
        "validation_from": None,
        **model.compute_link_metrics(view, model.compute_vectors(view, CPU)),
    }


def count_token_visits(projection: Projection, config: ModelConfig, random_key: int) -> np.ndarray:
    """Return how often each token occurs in a sample of one walk from every linked token."""
    start_tokens = np.flatnonzero(projection.linked_mask)
    visit_counts = np.zeros(len(projection.linked_mask), np.int64)
    for rows in iter_chunk_slices(len(start_tokens)):
        walks = projection.sample_walks(start_tokens[rows], config.walk_length, random_key)
        visit_counts += np.bincount(walks.ravel(), minlength=len(visit_counts))
        del walks  # before the next chunk is allocated
    return visit_counts


def iter_walk_batches(
    projection: Projection, start_tokens: np.ndarray, config: ModelConfig, random_key: int
) -> Iterator[tuple[np.ndarray, tuple[float, float]]]:
    """Yield (walks, progress): a (walk count, length) token array, and the fraction done before and after it."""
    walks_per_token = max(config.walks, MIN_WALK_COUNT // int(projection.linked_mask.sum()))
    walk_count = walks_per_token * len(start_tokens)
    for batch_index, rows in enumerate(iter_chunk_slices(walk_count, WALK_BATCH_SIZE)):
        batch_tokens = start_tokens[np.arange(rows.start, rows.stop) % len(start_tokens)]
        walks = projection.sample_walks(batch_tokens, config.walk_length, hash_random(random_key, batch_index))
        yield walks, (rows.start / walk_count, rows.stop / walk_count)


def _select_relations(snapshot: Snapshot) -> list[int]:
    """Return each node type's relation with the most transactions, and the reverse too if both ends have that type."""
    relations = snapshot.schema.relations
    transaction_counts = snapshot.manifest["transaction_counts"]
    selected_indices = []
    for node_type_index in range(len(snapshot.schema.node_types)):
        candidates = list_relation_indices(relations, node_type_index)
        relation_index = max(candidates, key=lambda index: transaction_counts[get_edge_type_index(index)])
        selected_indices.append(relation_index)
        if relations[relation_index].neighbor_type == node_type_index:
            selected_indices.append(relations[relation_index].reverse_index)
    return selected_indices


def _get_initial_weights(
    warm_model: DeepTrax | None, projection_index: int, vocabulary: ProjectionVocabulary, width: int
) -> TokenWeights:
    if warm_model:
        return warm_model.read_weights(projection_index, vocabulary)
    vectors = vocabulary.build_initial_vectors(width)
    is_changed = np.ones(len(vectors), bool)
    return TokenWeights(vectors, contexts=np.zeros_like(vectors), is_trained=~is_changed, is_changed=is_changed)


def _train_weights(
    projection: Projection,
    weights: TokenWeights,
    config: ModelConfig,
    random_key: int,
    report_progress: Callable[[float], Any],
) -> TokenWeights:
    """Train the tokens that are new or have new payments (`is_changed`), freeze the others, and return the weights."""
    is_start_token = projection.linked_mask & weights.is_changed
    if not is_start_token.any():
        return weights
    learning_rate_scales = weights.is_changed * np.where(weights.is_trained, WARM_LEARNING_RATE_SCALE, 1)
    skipgram = SkipGram(
        weights.vectors, weights.contexts, learning_rate_scales, count_token_visits(projection, config, random_key)
    )
    for walks, progress in iter_walk_batches(projection, np.flatnonzero(is_start_token), config, random_key):
        start_fraction, end_fraction = progress
        skipgram.train_on_walks(walks, config.context, hash_random(random_key, round(start_fraction * 2**31)), progress)
        report_progress((end_fraction - start_fraction) * config.walks)
    vectors, contexts = skipgram.tables
    return TokenWeights(vectors, contexts, weights.is_trained | is_start_token, weights.is_changed)


def _align_weights(weights: TokenWeights, vocabulary: ProjectionVocabulary, previous_model: DeepTrax) -> None:
    """Rotate `weights` in place to match the same projection of `previous_model`, if it has one."""
    previous_projections = [
        (previous_model.schema.edge_types[get_edge_type_index(relation_index)], get_relation_side(relation_index))
        for relation_index in previous_model.relation_indices
    ]
    projection_key = vocabulary.edge_type, vocabulary.side
    if projection_key not in previous_projections:
        return
    previous_weights = previous_model.read_weights(previous_projections.index(projection_key), vocabulary)
    is_trained_in_both = weights.is_trained & previous_weights.is_trained
    matrix = fit_rotation(weights.vectors[is_trained_in_both], previous_weights.vectors[is_trained_in_both])
    weights.vectors[:] = weights.vectors @ matrix
    weights.contexts[:] = weights.contexts @ matrix
