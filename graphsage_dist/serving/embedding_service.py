"""The embeddings of a published run, and estimates for nodes that the run never saw."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from graphsage_dist.embeddings.table import Embeddings, normalize_vectors
from graphsage_dist.graph.relations import get_edge_type_index, get_relation_side
from graphsage_dist.graph.schema import NodeKey, Transaction, list_relation_indices
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.inference.registry import read_model
from graphsage_dist.serving.request_subgraph import NodeLookup, NotFoundError, RequestSubgraph, check_edge_types
from graphsage_dist.workspace.run import Run, RunFile

MAX_REGRESSION_NODES = 20_000  # of each type; the first nodes in a snapshot's order are an unbiased sample


class NeighborMeans(NamedTuple):
    """The neighbors of some nodes under one relation (an edge type in one direction)."""

    means: np.ndarray  # (nodes, dimensions) their mean embedding, or zeros if there are none
    counts: np.ndarray  # (nodes,)


class EmbeddingService:
    """Holds a run's embeddings, and estimates a new node's by ridge regression on its neighbors' mean embeddings.

    There is one regression for each node type, fitted to the nodes of `snapshot`, which is the one the run embedded.
    """

    def __init__(self, run_directory: Path, snapshot: Snapshot) -> None:
        run = Run(run_directory)
        self.run_name = run.name
        self.schema = read_model(run.directory).schema
        self.embeddings = Embeddings.read(run.get_path(RunFile.EMBEDDINGS))
        self.node_lookup = NodeLookup(self.embeddings.nodes)
        topology = SnapshotView(snapshot, None, self.schema).topology
        snapshot_vectors = torch.from_numpy(self.embeddings.vectors[: sum(topology.node_counts)])
        vectors_by_type = snapshot_vectors.split(topology.node_counts)
        self._regression_weights = []  # by node type
        cosines = []
        for node_type_index, vectors in enumerate(vectors_by_type):
            targets = vectors[:MAX_REGRESSION_NODES].numpy()
            relation_means = []
            for relation_index in list_relation_indices(topology.relations, node_type_index):
                adjacency = topology.get_adjacency(relation_index).slice_nodes(slice(0, len(targets)))
                neighbor_vectors = vectors_by_type[topology.relations[relation_index].neighbor_type]
                means = adjacency.average_neighbors(neighbor_vectors).numpy()
                relation_means.append(NeighborMeans(means, adjacency.degrees.numpy()))
            inputs = _build_regression_inputs(relation_means)
            weights = np.linalg.solve(inputs.T @ inputs + np.eye(inputs.shape[1]), inputs.T @ targets)
            self._regression_weights.append(weights)
            cosines.append((normalize_vectors(inputs @ weights) * targets).sum(axis=1))
        # The median cosine between the estimate and the real embedding, on the nodes that have both.
        self.estimate_cosine = float(np.median(np.concatenate(cosines)))

    def estimate_embedding(self, node_key: NodeKey, transactions: Sequence[Transaction]) -> np.ndarray:
        """Return a new node's unit vector. Raise NotFoundError if no neighbor in `transactions` has an embedding."""
        node_type, node_id = node_key
        check_edge_types(self.schema, transactions)
        subgraph = RequestSubgraph(self.node_lookup, self.schema, [node_key], transactions)
        node_type_index = self.schema.node_types.index(node_type)
        relation_indices = list_relation_indices(self.schema.relations, node_type_index)
        relation_means = [self._compute_neighbor_means(subgraph, index) for index in relation_indices]
        if not any(relation.counts.any() for relation in relation_means):
            raise NotFoundError(f"The node {node_id!r} has no vector, and no payment with a node that has one.")
        [vector] = normalize_vectors(
            _build_regression_inputs(relation_means) @ self._regression_weights[node_type_index]
        )
        return vector.astype(np.float32)

    def _compute_neighbor_means(self, subgraph: RequestSubgraph, relation_index: int) -> NeighborMeans:
        """Return the mean embedding of the distinct embedded neighbors of the new node, the root of `subgraph`."""
        root_side = get_relation_side(relation_index)
        is_in_relation = subgraph.edge_type_indices == get_edge_type_index(relation_index)
        is_in_relation &= subgraph.get_endpoints(root_side) == subgraph.roots[0]
        neighbors = subgraph.get_endpoints(1 - root_side)[is_in_relation]
        vectors = self.embeddings.vectors[np.unique(neighbors[neighbors < self.node_lookup.node_count])]
        return NeighborMeans(vectors.sum(axis=0, keepdims=True) / max(len(vectors), 1), np.array([len(vectors)]))


def _build_regression_inputs(relation_means: list[NeighborMeans]) -> np.ndarray:
    """Return an intercept and, per relation, the mean, the mean times its fraction of neighbors, and the log count."""
    total_counts = np.maximum(sum(relation.counts for relation in relation_means), 1)[:, None]
    columns = [np.ones(total_counts.shape)]
    for means, counts in relation_means:
        columns.append(np.c_[means, means * counts[:, None] / total_counts, np.log1p(counts)])
    return np.hstack(columns)
