"""A DeepTrax model as a run stores it: model.json, and one row of weights.parquet for each token.

The model has a separate vector space for each projection, which links the nodes on one side of an edge type if they
share a counterparty. A token is a vertex of a projection: a node, or all the nodes of one brand.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F

from graphsage_dist.config import ModelConfig, from_json
from graphsage_dist.config.model import MIN_STRUCTURAL_DIMENSIONS
from graphsage_dist.deeptrax.walks import Projection
from graphsage_dist.embeddings.table import to_vector_column
from graphsage_dist.errors import InputError
from graphsage_dist.features.positional_encoding import generate_random_signs
from graphsage_dist.graph.relations import SOURCE_SIDE, get_edge_type_index, get_relation_side
from graphsage_dist.graph.schema import Schema, list_relation_indices
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.models.link_metrics import MAX_SAMPLED_PAIRS, PairCosines, summarize_link_metrics
from graphsage_dist.models.type_encoding import TypeEncoding
from graphsage_dist.utils.files import atomic_write
from graphsage_dist.utils.hashing import hash_text_rows
from graphsage_dist.utils.versioned_json import read_json, write_json
from graphsage_dist.workspace.run import RunFile

INITIAL_L1_NORM = 0.3  # of an untrained vector


class ProjectionVocabulary:
    """The tokens of the projection for `relation_index`, which selects an edge type and its senders or receivers."""

    def __init__(self, view: SnapshotView, relation_index: int, config: ModelConfig) -> None:
        self.view = view
        self.config = config
        self.node_type_index = view.schema.relations[relation_index].center_type
        self.node_type = view.schema.node_types[self.node_type_index]
        self.side = get_relation_side(relation_index)
        self.edge_type = view.schema.edge_types[get_edge_type_index(relation_index)]
        payments = view.snapshot.get_transactions(self.edge_type)
        self.payment_times = payments.time
        if self.side == SOURCE_SIDE:
            self.payment_nodes, self.payment_counterparties = payments.source, payments.target
        else:
            self.payment_nodes, self.payment_counterparties = payments.target, payments.source

        if config.brand and config.brand not in view.snapshot.attributes:
            raise InputError(
                f"model.brand={config.brand} is not a node attribute. Load each node's brand with data.nodes=FILE."
            )
        nodes = view.snapshot.read_nodes(self.node_type, ["id", config.brand] if config.brand else ["id"])
        node_token_names = _add_prefix("id ", nodes["id"])
        if config.brand:
            node_token_names = pc.coalesce(_add_prefix("brand ", nodes[config.brand]), node_token_names)
        encoded_names = node_token_names.combine_chunks().dictionary_encode()
        self.token_names = encoded_names.dictionary  # (tokens,)
        self.node_tokens = encoded_names.indices.to_numpy()  # (nodes,) the token index of each node

    def __str__(self) -> str:
        role = "senders" if self.side == SOURCE_SIDE else "receivers"
        return f"{role} of {self.edge_type}"

    def build_projection(self) -> Projection:
        """Link senders with a common receiver in a calendar day, or receivers with a common sender in `window_days`."""
        window_days = None if self.side == SOURCE_SIDE else self.config.window_days
        return Projection.from_payments(
            self.node_tokens[self.payment_nodes],
            len(self.token_names),
            self.payment_counterparties,
            self.payment_times,
            window_days,
        )

    def build_initial_vectors(self, width: int) -> np.ndarray:
        """Return small (tokens, width) vectors, whose signs are hashed from the tokens' names."""
        signs = generate_random_signs(hash_text_rows(self.token_names), width).numpy()
        return signs * np.float32(INITIAL_L1_NORM / width)

    def estimate_untrained_vectors(self, vectors: np.ndarray, is_trained: np.ndarray, is_selected: np.ndarray) -> None:
        """Overwrite each selected, untrained token's row of `vectors` (tokens, width) with an estimate.

        The estimate is the normalized mean vector of the trained tokens, if any, with a common counterparty.
        """
        needs_estimate = is_selected & ~is_trained
        if not needs_estimate.any():
            return
        topology = self.view.topology
        token_indices = torch.tensor(self.node_tokens).long()
        node_vectors = F.normalize(torch.from_numpy(vectors * is_trained[:, None]))[token_indices]
        sums = torch.zeros(vectors.shape)
        for relation_index in list_relation_indices(topology.relations, self.node_type_index):
            reverse_index = topology.relations[relation_index].reverse_index
            counterparty_means = topology.get_adjacency(reverse_index).average_neighbors(node_vectors)
            sums.index_add_(0, token_indices, topology.get_adjacency(relation_index).sum_neighbors(counterparty_means))
        has_estimate = needs_estimate & sums.numpy().any(1)
        vectors[has_estimate] = F.normalize(sums[has_estimate]).numpy()


class TokenWeights(NamedTuple):
    """The skip-gram weights of one projection."""

    vectors: np.ndarray  # (tokens, width)
    contexts: np.ndarray  # (tokens, width) the output weights
    is_trained: np.ndarray  # (tokens,) bool
    is_changed: np.ndarray  # (tokens,) bool: the token is new, or has a payment that the stored model has not seen


@dataclass(frozen=True)
class DeepTrax:
    """A DeepTrax model, whose weights are read from the run's directory when they are needed."""

    run_directory: Path
    schema: Schema
    config: ModelConfig
    relation_indices: list[int]  # one for each projection
    last_timestamp: int  # of the latest training payment, in milliseconds, ignoring outlier timestamps

    @classmethod
    def read(cls, run_directory: Path) -> Self:
        """Return the model that is stored in `run_directory`."""
        record = read_json(run_directory / RunFile.MODEL)
        schema = Schema.from_json(record["schema"])
        config = from_json(ModelConfig, record["config"])
        return cls(run_directory, schema, config, record["relations"], record["last"])

    def write(self, vocabularies: list[ProjectionVocabulary], weights_by_projection: list[TokenWeights]) -> None:
        """Write weights.parquet and then model.json."""
        tables = []
        for projection_index, (vocabulary, weights) in enumerate(zip(vocabularies, weights_by_projection, strict=True)):
            columns = {
                "space": np.full(len(vocabulary.token_names), projection_index, np.int16),
                "name": vocabulary.token_names,
                "vector": to_vector_column(weights.vectors),
                "context": to_vector_column(weights.contexts),
                "known": weights.is_trained,
            }
            tables.append(pa.table(columns))
        with atomic_write(self.run_directory / RunFile.DEEPTRAX_WEIGHTS) as temporary_path:
            pq.write_table(pa.concat_tables(tables), temporary_path, use_dictionary=["space"])
        record = {
            "schema": self.schema.to_json(),
            "config": asdict(self.config),
            "relations": self.relation_indices,
            "last": self.last_timestamp,
        }
        write_json(self.run_directory / RunFile.MODEL, record)

    @property
    def type_encoding(self) -> TypeEncoding:
        """The encoding that separates the projections, as it separates node types in a GraphSAGE model."""
        max_dimensions = self.config.dimensions - MIN_STRUCTURAL_DIMENSIONS
        return TypeEncoding.from_config(self.config, len(self.relation_indices), max_dimensions)

    @property
    def vector_width(self) -> int:
        """The dimensions of a trained vector, without those that encode its projection."""
        return self.config.dimensions - self.type_encoding.dimensions

    def build_vocabularies(self, view: SnapshotView) -> list[ProjectionVocabulary]:
        """Return the tokens that `view` has in each of the model's projections."""
        return [ProjectionVocabulary(view, relation_index, self.config) for relation_index in self.relation_indices]

    def read_weights(self, projection_index: int, vocabulary: ProjectionVocabulary) -> TokenWeights:
        """Return a projection's stored weights for the tokens of `vocabulary`, and initial ones for its new tokens."""
        table = pq.read_table(
            self.run_directory / RunFile.DEEPTRAX_WEIGHTS, filters=pc.field("space") == projection_index
        )
        rows = pc.index_in(vocabulary.token_names, table["name"].combine_chunks()).fill_null(-1).to_numpy()
        is_stored = rows >= 0
        is_trained = np.append(table["known"].to_numpy(), False)[rows]  # row -1 selects the appended value
        is_changed = ~is_stored
        nodes_with_new_payments = vocabulary.payment_nodes[vocabulary.payment_times > self.last_timestamp]
        is_changed[vocabulary.node_tokens[nodes_with_new_payments]] = True
        vectors = vocabulary.build_initial_vectors(self.vector_width)
        contexts = np.zeros_like(vectors)
        for column_name, array in (("vector", vectors), ("context", contexts)):
            stored_array = pc.list_flatten(table[column_name]).to_numpy().reshape(-1, self.vector_width)
            array[is_stored] = stored_array[rows[is_stored]]
        return TokenWeights(vectors, contexts, is_trained, is_changed)

    def compute_vectors(self, view: SnapshotView, device: torch.device) -> np.ndarray:
        """Return (nodes, dimensions) unit vectors, ordered by node type. They are always computed on the CPU.

        A node that is in two projections uses the one in which it has more payments.
        """
        node_counts = view.topology.node_counts
        embeddings = np.empty((sum(node_counts), self.config.dimensions), np.float32)
        max_payment_counts = np.full(sum(node_counts), -1)
        for projection_index, vocabulary in enumerate(self.build_vocabularies(view)):
            token_vectors, _, is_trained, is_changed = self.read_weights(projection_index, vocabulary)
            vocabulary.estimate_untrained_vectors(token_vectors, is_trained, is_changed)
            unit_vectors = F.normalize(torch.from_numpy(token_vectors))
            token_embeddings = self.type_encoding.append_to(unit_vectors, projection_index).numpy()
            node_count = node_counts[vocabulary.node_type_index]
            first_row = sum(node_counts[: vocabulary.node_type_index])
            rows = slice(first_row, first_row + node_count)
            payment_counts = np.bincount(vocabulary.payment_nodes, minlength=node_count)
            has_most_payments = payment_counts > max_payment_counts[rows]
            embeddings[rows][has_most_payments] = token_embeddings[vocabulary.node_tokens[has_most_payments]]
            max_payment_counts[rows][has_most_payments] = payment_counts[has_most_payments]
        return embeddings

    def compute_link_metrics(self, view: SnapshotView, vectors: np.ndarray) -> dict[str, Any]:
        """Return the cosine metrics of each projection's linked pairs and of random pairs.

        The AUCs and the recall are None: senders and receivers are in different vector spaces, so the model predicts
        no payments.
        """
        rng = np.random.default_rng(0)
        cosines = {}
        for vocabulary in self.build_vocabularies(view):
            projection = vocabulary.build_projection()
            first_row = sum(view.topology.node_counts[: vocabulary.node_type_index])
            token_rows = np.empty(len(vocabulary.token_names), int)  # the row of `vectors` of one node of each token
            token_rows[vocabulary.node_tokens] = first_row + np.arange(len(vocabulary.node_tokens))
            start_tokens = np.flatnonzero(projection.linked_mask)[:MAX_SAMPLED_PAIRS]
            if not len(start_tokens):
                continue
            linked_pairs = projection.sample_walks(start_tokens, length=2, random_key=0)
            start_vectors, linked_vectors = vectors[token_rows[linked_pairs.T]]
            cosines[str(vocabulary)] = PairCosines(
                connected=(start_vectors * linked_vectors).sum(1),
                unconnected=(start_vectors * rng.permutation(linked_vectors)).sum(1),
            )
        return summarize_link_metrics(cosines, aucs_by_type={}, new_pairs_by_type={})


def _add_prefix(prefix: str, names: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_replace_slice(names.cast(pa.large_string()), 0, 0, prefix)
