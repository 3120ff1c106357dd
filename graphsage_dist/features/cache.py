"""Per-node tables that are computed once and cached in a view's directory."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.utils.arrays import map_array
from graphsage_dist.utils.files import build_directory_once


def build_node_tables(view: SnapshotView, name: str, write_tables: Callable[[Path], None]) -> list[np.ndarray]:
    """Return the memory-mapped table of each node type from the view's cache `name`.

    If that cache does not exist, `write_tables` first writes `<node type index>.npy` for each type to a directory.
    """
    directory = build_directory_once(view.directory / name, write_tables)
    return [map_array(directory / f"{index}.npy") for index in range(len(view.schema.node_types))]
