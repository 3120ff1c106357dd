"""A training graph as .npy files, from which each shard actor reads its partition. Shards must not import torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from graphsage_dist.graph.schema import Relation
from graphsage_dist.utils.arrays import map_array
from graphsage_dist.utils.object_store import StorageDirectory

if TYPE_CHECKING:
    from graphsage_dist.graph.topology import Topology


@dataclass(frozen=True)
class GraphFiles:
    """The locations and sizes of a graph's arrays. A relation is an edge type in one direction."""

    node_counts: list[int]  # by node type index
    relations: tuple[Relation, ...]
    pair_counts: dict[str, dict[int, int]]  # of (source, target) pairs, by pair set name and then relation index
    table_keys: list[tuple[str, int]]  # (table name, node type index) of each table of input features
    size_bytes: int
    topology_directory: StorageDirectory  # the adjacency lists and pair sets, as `Topology` stores them
    inputs_directory: StorageDirectory  # the tables of input features

    @classmethod
    def from_topology(cls, topology: "Topology", inputs_path: Path) -> Self:
        """Describe `topology` together with the input tables in the directory `inputs_path`."""
        table_paths = sorted(inputs_path.glob("*.npy"))
        table_keys = []
        for path in table_paths:
            table_name, node_type_index = path.stem.split("-")
            table_keys.append((table_name, int(node_type_index)))
        return cls(
            topology.node_counts,
            topology.relations,
            topology.pair_counts,
            table_keys,
            topology.size_bytes + sum(path.stat().st_size for path in table_paths),
            StorageDirectory.from_address(topology.directory),
            StorageDirectory.from_address(inputs_path),
        )

    def relocate_directories(self, relocate: Callable[[StorageDirectory], StorageDirectory]) -> Self:
        """Return a copy in which each of the two directories is replaced by `relocate(directory)`."""
        return replace(
            self, topology_directory=relocate(self.topology_directory), inputs_directory=relocate(self.inputs_directory)
        )


def read_rows(directory: StorageDirectory, name: str, index: int, rows: slice | None = None) -> np.ndarray:
    """Read `rows` of the array `{name}-{index}.npy` into memory. Without `rows`, memory-map the whole local file."""
    file_name = f"{name}-{index}.npy"
    if rows is None:
        return map_array(directory.path / file_name)
    with directory.open(file_name) as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        array = np.empty((rows.stop - rows.start, *shape[1:]), dtype)
        row_bytes = array[:1].nbytes
        file.seek(file.tell() + rows.start * row_bytes)
        if file.readinto(array.reshape(-1).view(np.uint8)) != array.nbytes:  # type: ignore[attr-defined]
            raise OSError(f"{directory.address}/{file_name} is truncated. Delete its directory, which is a cache.")
    return array
