"""The edges of a graph on disk: all that sampling and inference need besides the node features.

A relation is one direction of an edge type (see relations.py). A pair set is a named (pairs, 2) int32 array of source
and target node indices, stored under an edge type's forward relation. The pair set `edges` has all edges of the type.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphsage_dist.graph.adjacency import Adjacency
from graphsage_dist.graph.schema import ALL_PAIRS, Relation, list_relation_indices
from graphsage_dist.utils.arrays import (
    allocate_scratch_array,
    compute_bucket_count,
    find_group_starts,
    iter_chunk_slices,
    map_array,
    open_array_writer,
    pack_pair_keys,
    partition_on_disk,
    write_array,
)
from graphsage_dist.utils.tensors import NUMPY_STORAGE_DTYPES, to_tensor
from graphsage_dist.utils.versioned_json import read_json, write_json

NODE_CHUNK_SIZE = {"cpu": 1 << 13, "cuda": 1 << 21}  # nodes that are processed at a time, by device type


class Topology:
    """A directory with the adjacency lists of each relation and with the pair sets.

    On a CPU the lists are memory-mapped. On another device, each is copied there when it is first used.
    """

    def __init__(self, directory: Path, device: str | torch.device = "cpu") -> None:
        self.directory = directory
        self.device = torch.device(device)
        index = read_json(directory / "topology.json")
        self.node_counts: list[int] = index["node_counts"]
        self.relations = tuple(Relation(*relation) for relation in index["relations"])
        # By pair set name and relation index. A relation without pairs has no entry.
        self.pair_counts: dict[str, dict[int, int]] = {name: dict(counts) for name, counts in index["pairs"].items()}
        self._adjacency_by_relation: dict[int, Adjacency] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the path, so that the receiving process maps the files itself, on the CPU."""
        return Topology, (self.directory,)

    @property
    def size_bytes(self) -> int:
        """The total size of the array files."""
        return sum(path.stat().st_size for path in self.directory.glob("*.npy"))

    def get_adjacency(self, relation_index: int) -> Adjacency:
        """Return the adjacency lists of a relation, on this topology's device."""
        if relation_index not in self._adjacency_by_relation:
            offsets = to_tensor(map_array(self.directory / f"offsets-{relation_index}.npy"))
            neighbors = to_tensor(map_array(self.directory / f"neighbours-{relation_index}.npy"))
            self._adjacency_by_relation[relation_index] = Adjacency(offsets, neighbors).to(self.device)
        return self._adjacency_by_relation[relation_index]

    def compute_degrees(self, node_type_index: int) -> Tensor:
        """Return the degree of each node of a type, summed over all of the type's relations."""
        degrees = torch.zeros(self.node_counts[node_type_index], dtype=torch.int64, device=self.device)
        for relation_index in list_relation_indices(self.relations, node_type_index):
            degrees += self.get_adjacency(relation_index).degrees
        return degrees

    def get_pairs(self, name: str, relation_index: int) -> np.ndarray:
        """Return the pair set `name` of a forward relation, as a memory-mapped (pairs, 2) int32 array."""
        return map_array(_get_pairs_path(self.directory, name, relation_index))

    def iter_pair_chunks(self, name: str, relation_index: int) -> Iterator[np.ndarray]:
        """Return an iterator over the pair set `name` of a forward relation, in chunks of bounded size."""
        pairs = self.get_pairs(name, relation_index)
        return (pairs[rows] for rows in iter_chunk_slices(len(pairs)))

    def iter_node_chunks(self, node_type_index: int, use_small_chunks: bool = False) -> Iterator[slice]:
        """Return an iterator over consecutive ranges of a type's nodes, whose size suits the device.

        `use_small_chunks` selects the CPU's size on any device, for work whose memory grows with a chunk's edges.
        """
        device_type = "cpu" if use_small_chunks else self.device.type
        return iter_chunk_slices(self.node_counts[node_type_index], NODE_CHUNK_SIZE[device_type])

    def allocate_table(self, node_type_index: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return an uninitialized (nodes of the type, width) tensor. On a CPU, a file backs it if memory is short."""
        node_count = self.node_counts[node_type_index]
        if self.device.type != "cpu":
            return torch.empty(node_count, width, dtype=dtype, device=self.device)
        return to_tensor(allocate_scratch_array(self.directory, NUMPY_STORAGE_DTYPES[dtype], node_count, width))


def write_pairs(directory: Path, name: str, relation_index: int, chunks: Iterable[np.ndarray]) -> int:
    """Write (pairs, 2) `chunks` as the pair set `name` of a relation, and return the number of pairs."""
    path = _get_pairs_path(directory, name, relation_index)
    write_array(path, chunks, np.int32, 2)
    return len(map_array(path))


def write_adjacency(directory: Path, node_counts: Sequence[int], relations: Sequence[Relation]) -> None:
    """Write each relation's adjacency lists, from the `edges` pair sets that are already in `directory`.

    A relation that is its own reverse is undirected: each of its pairs is listed in both directions.
    """
    for relation_index, relation in enumerate(relations):
        forward_path = _get_pairs_path(directory, ALL_PAIRS, relation_index)
        reverse_path = _get_pairs_path(directory, ALL_PAIRS, relation.reverse_index)
        pair_arrays = []
        if forward_path.exists():
            pair_arrays.append(map_array(forward_path))
        if reverse_path.exists():
            pair_arrays.append(map_array(reverse_path)[:, ::-1])
        _write_neighbor_lists(directory, relation_index, pair_arrays, node_counts[relation.center_type])


def write_topology_index(
    directory: Path, node_counts: Sequence[int], relations: Sequence[Relation], *pair_names: str
) -> Topology:
    """Write topology.json for the adjacency lists and the pair sets `pair_names` in `directory`, and open it."""
    pair_counts: dict[str, list[tuple[int, int]]] = {}
    for name in pair_names:
        pair_counts[name] = []
        for relation_index in range(len(relations)):
            path = _get_pairs_path(directory, name, relation_index)
            pair_count = len(map_array(path)) if path.exists() else 0
            if pair_count:
                pair_counts[name].append((relation_index, pair_count))
    index = {"node_counts": list(node_counts), "relations": relations, "pairs": pair_counts}
    write_json(directory / "topology.json", index)
    return Topology(directory)


def _get_pairs_path(directory: Path, name: str, relation_index: int) -> Path:
    return directory / f"{name}-{relation_index}.npy"


def _write_neighbor_lists(directory: Path, relation_index: int, pair_arrays: list[np.ndarray], node_count: int) -> None:
    """Sort (node, neighbor) pairs on disk, one range of nodes at a time, and write them in CSR form."""
    range_count = compute_bucket_count(sum(map(len, pair_arrays)))

    def iter_keys_with_ranges() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for pairs in pair_arrays:
            for rows in iter_chunk_slices(len(pairs)):
                keys = pack_pair_keys(*pairs[rows].T)  # the node in the upper 32 bits, and the neighbor in the lower
                yield keys, (keys >> 32) * range_count // node_count

    degrees = np.zeros(node_count + 1, np.int64)  # after a leading 0, so that their cumulative sum is the offsets
    with open_array_writer(directory / f"neighbours-{relation_index}.npy", np.int32) as append_neighbors:
        for keys in partition_on_disk(iter_keys_with_ranges(), range_count, directory):
            keys.sort()
            append_neighbors(keys.astype(np.int32))
            list_starts = find_group_starts(keys >> 32)
            degrees[1 + (keys[list_starts] >> 32)] = np.diff(list_starts, append=len(keys))
    np.save(directory / f"offsets-{relation_index}.npy", degrees.cumsum())
