"""A snapshot as PyTorch Geometric's `HeteroData`, with a mini-batch loader for training the user's own model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from graphsage_dist.config import FeaturesConfig, ModelConfig, TrainConfig
from graphsage_dist.errors import InputError
from graphsage_dist.features.column_encoder import is_numeric
from graphsage_dist.features.node_features import (
    build_raw_features,
    fit_feature_scaler,
    iter_scaled_features,
    read_node_columns,
)
from graphsage_dist.graph.relations import get_forward_relation_index, get_reverse_relation_index
from graphsage_dist.graph.schema import ALL_PAIRS, list_relation_indices
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.sampling.batch import SampledTree
from graphsage_dist.sampling.files import GraphFiles
from graphsage_dist.sampling.local import LocalGraph
from graphsage_dist.sampling.rng import hash_random
from graphsage_dist.sampling.sampler import LinkSampler, run_coroutines
from graphsage_dist.utils.time import parse_datetime, to_epoch_milliseconds


class Graph:
    """A snapshot, or only its transactions `before` an ISO time, as the `HeteroData` in `data`.

    Each node type has the features `x`: the standardized aggregates of its transactions, the columns that `features`
    selects, and the positional encoding. With `raw`, `x` has only the selected attributes, unchanged, with 0 for a
    missing value. Each edge type has one edge for each pair of nodes with transactions, and a reverse edge type whose
    relationship starts with `rev_`.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        features: FeaturesConfig = FeaturesConfig(),  # noqa: B008
        before: str | datetime | None = None,
        raw: bool = False,
    ) -> None:
        cutoff_time = parse_datetime("before", str(before or ""))
        view = SnapshotView(snapshot, to_epoch_milliseconds(cutoff_time) if cutoff_time else None)
        self.view = view
        self.node_types = view.schema.node_types
        # By index of the relation (an edge type in one direction). A relation leads from a node to its neighbors, but
        # a PyG edge from the neighbor to the node, so the forward relation corresponds to the reverse edge type.
        self.edge_types: list[tuple[str, str, str]] = []
        for source, relationship, target in view.schema.edge_types:
            self.edge_types += [(target, f"rev_{relationship}", source), (source, relationship, target)]

        self.data = HeteroData()
        feature_tables = _iter_raw_attributes(view, features) if raw else _build_scaled_features(view, features)
        for node_type, x in zip(self.node_types, feature_tables, strict=True):
            self.data[node_type].x = torch.from_numpy(x)
        for edge_type_index in range(len(view.schema.edge_types)):
            forward_index = get_forward_relation_index(edge_type_index)
            edge_index = torch.tensor(view.topology.get_pairs(ALL_PAIRS, forward_index).T).long()
            self.data[self.edge_types[get_reverse_relation_index(edge_type_index)]].edge_index = edge_index
            self.data[self.edge_types[forward_index]].edge_index = edge_index.flip(0)

    def nodes(self, node_type: str) -> pa.Table:
        """Return the `id`, `type`, attributes and labels of the nodes of a type, in the row order of `x`."""
        names = ["id", "type", *self.view.snapshot.attributes]
        return read_node_columns(self.view, self._get_node_type_index(node_type), names)

    def loader(
        self,
        node_type: str,
        nodes: Tensor | None = None,
        num_neighbors: Sequence[int] = (10, 10),
        batch_size: int = 512,
        shuffle: bool = False,
        seed: int = 0,
    ) -> "SubgraphLoader":
        """Return an iterable of sampled subgraphs, each around `batch_size` seed nodes of `node_type`.

        `nodes` selects the seed nodes by indices or by a boolean mask, and defaults to all of them. `num_neighbors` has
        the number of neighbors to sample at each hop. `seed` initializes the random number generator.
        """
        node_type_index = self._get_node_type_index(node_type)
        seed_nodes = torch.arange(self.view.topology.node_counts[node_type_index])
        if nodes is not None:
            seed_nodes = seed_nodes[nodes]
        return SubgraphLoader(self, node_type_index, seed_nodes, tuple(num_neighbors), batch_size, shuffle, seed)

    def _get_node_type_index(self, node_type: str) -> int:
        if node_type not in self.node_types:
            raise InputError(f"There is no node type {node_type!r}. Choose one of {', '.join(self.node_types)}.")
        return self.node_types.index(node_type)


class SubgraphLoader:
    """Yields `HeteroData` batches with every node tensor of `graph.data`, and the nodes' indices there as `n_id`.

    The first `batch_size` nodes of the seed type are the seed nodes. Each has its own sampled tree, so a node may
    appear several times in a batch. Each iteration over the loader samples different neighbors.
    """

    def __init__(
        self,
        graph: Graph,
        node_type_index: int,
        seed_nodes: Tensor,
        fanouts: tuple[int, ...],
        batch_size: int,
        shuffle: bool,
        seed: int,
    ) -> None:
        self._graph = graph
        self._node_type_index = node_type_index
        self._seed_nodes = seed_nodes
        self._batch_size = batch_size
        self._shuffle = shuffle
        self._generator = torch.Generator().manual_seed(seed)
        topology = graph.view.topology
        # The features come from `graph.data`, so the sampler gets empty input tables, in a nonexistent directory.
        backend = LocalGraph(GraphFiles.from_topology(topology, topology.directory / "no rows"))
        backend.input_tables = defaultdict(lambda: torch.empty(0))
        model = ModelConfig(num_neighbors=fanouts, exact_outer_hop=False)
        self._sampler = LinkSampler(backend, model, TrainConfig(batch_size=batch_size))

    def __len__(self) -> int:
        return (len(self._seed_nodes) + self._batch_size - 1) // self._batch_size

    def __iter__(self) -> Iterator[HeteroData]:
        epoch_key = int(torch.randint(2**31, (), generator=self._generator))
        seed_nodes = self._seed_nodes
        if self._shuffle:
            seed_nodes = seed_nodes[torch.randperm(len(seed_nodes), generator=self._generator)]
        batches = seed_nodes.split(self._batch_size)[: len(self)]  # an empty tensor splits into one empty batch
        for step, batch_nodes in enumerate(batches):
            coroutine = self._sampler.sample_trees(
                {self._node_type_index: batch_nodes}, hash_random(epoch_key, step), []
            )
            [[root]] = run_coroutines([coroutine], self._sampler.graph)
            yield self._build_batch(root)

    def _build_batch(self, root: SampledTree) -> HeteroData:
        """Return the sampled tree `root` as a `HeteroData` whose edges lead towards the seed nodes."""
        graph = self._graph
        relations = graph.view.topology.relations
        nodes_by_type = [[torch.empty(0, dtype=torch.int64)] for _ in graph.node_types]
        edges_by_relation = [[torch.empty(2, 0, dtype=torch.int64)] for _ in relations]

        def add_subtree(tree: SampledTree) -> Tensor:
            """Append the nodes and edges of `tree`, and return the batch indices of its top level."""
            start = sum(map(len, nodes_by_type[tree.node_type_index]))
            nodes_by_type[tree.node_type_index].append(tree.nodes)
            batch_indices = torch.arange(start, start + len(tree.nodes))
            for relation_index, hop in zip(
                list_relation_indices(relations, tree.node_type_index), tree.hops, strict=False
            ):
                neighbor_indices = add_subtree(hop.tree)
                center_indices = batch_indices.repeat_interleave(hop.offsets.diff())
                edges_by_relation[relation_index].append(torch.stack([neighbor_indices, center_indices]))
            return batch_indices

        add_subtree(root)
        batch = HeteroData()
        for node_type, node_chunks in zip(graph.node_types, nodes_by_type, strict=True):
            batch[node_type].n_id = torch.cat(node_chunks)
            node_store = graph.data[node_type]
            for key, value in node_store.items():
                if isinstance(value, Tensor) and node_store.is_node_attr(key):
                    batch[node_type][key] = value[batch[node_type].n_id]
        for edge_type, edge_chunks in zip(graph.edge_types, edges_by_relation, strict=True):
            batch[edge_type].edge_index = torch.cat(edge_chunks, dim=1)
        batch[graph.node_types[self._node_type_index]].batch_size = len(root.nodes)
        return batch


def _build_scaled_features(view: SnapshotView, features: FeaturesConfig) -> list[np.ndarray]:
    """Return, for each node type, the standardized features followed by the positional encoding."""
    scaler = fit_feature_scaler(view, features)
    encodings = build_raw_features(view, features).positional_encodings
    tables = [np.empty((len(encoding), scaler.width + features.sketch_width), np.float32) for encoding in encodings]
    for node_type_index, rows, scaled in iter_scaled_features(view, features, scaler):
        tables[node_type_index][rows] = np.hstack([scaled, encodings[node_type_index][rows]])
    return tables


def _iter_raw_attributes(view: SnapshotView, features: FeaturesConfig) -> Iterator[np.ndarray]:
    """Yield, for each node type, the selected attributes as a (nodes, attributes) float32 array."""
    names = view.snapshot.select_feature_columns(features).attribute_names
    for node_type_index, node_count in enumerate(view.topology.node_counts):
        table = read_node_columns(view, node_type_index, names)
        x = np.zeros((node_count, len(names)), np.float32)
        for column_index, name in enumerate(names):
            column = table[name]
            if not (is_numeric(column) or column.type == pa.bool_()):
                raise InputError(
                    f"raw=True requires numeric attributes, but {name!r} has type {column.type}. "
                    "Remove it from features.attributes, or set raw=False."
                )
            x[:, column_index] = column.cast(pa.float64(), safe=False).fill_null(0).to_numpy()
        yield x
