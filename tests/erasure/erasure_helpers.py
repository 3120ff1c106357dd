"""Helpers for the erasure tests: they build workspaces, and search their files for a node's id and vectors."""

import html
import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from browser import read_page_without_plotly
from conftest import build_payment_table, write_test_snapshot
from graphsage_dist.loaders.table import Table
from stored_workspaces import STORED_DIRECTORY

from graphsage_dist.config import Config, TrainConfig
from graphsage_dist.embeddings.table import Embeddings
from graphsage_dist.erasure.files import erase_from_files, find_stored_node_types
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.permissions import DATA_DIRECTORIES

FAST_TRAINING = TrainConfig(max_steps=5, batch_size=32, negatives=8)
NO_CHANGES = {"snapshots": 0, "runs": 0, "fraud_studies": 0, "drift_studies": 0}


class VectorKey(NamedTuple):
    """Identifies one node's embedding in one run."""

    run_name: str
    node_type: str
    node_id: str


class DecodedFile(NamedTuple):
    """The content of a file, in the forms in which an id and a vector can be searched for."""

    text: str  # with all escapes decoded
    binary: bytes  # with Parquet pages decompressed


def copy_stored_workspace(tmp_path, name, storage=None):
    """Copy the workspace tests/stored/`name` into `tmp_path`, and return its config."""
    root = shutil.copytree(STORED_DIRECTORY / name, tmp_path / "workspace", symlinks=True)
    return Config(str(root), storage=str(storage) if storage else None)


def create_workspace(tmp_path, transactions, attributes=None, has_extra_columns=False, **settings):
    """Return the config of a new workspace with one snapshot, of `transactions` and the node `attributes`."""
    config = Config(str(tmp_path / "workspace"), **settings)
    workspace = Workspace.from_config(config)
    snapshot = write_test_snapshot(
        workspace.snapshots, transactions, attributes, include_extra_columns=has_extra_columns
    )
    workspace.update_link(workspace.snapshots / "latest", snapshot.directory)
    return config


def generate_payments(*extra_rows):
    """Return 300 payments from 20 accounts to 8 merchants, followed by `extra_rows` (source, target, amount, day)."""
    rng = np.random.default_rng(0)
    rows = [(f"a{rng.integers(20)}", f"m{rng.integers(8)}", rng.integers(1, 99), index / 10) for index in range(300)]
    return build_payment_table(*rows, *extra_rows)


def upload_workspace(config):
    """Upload every snapshot, run and study, and the links to them."""
    workspace = Workspace.from_config(config)
    paths = [path for name in DATA_DIRECTORIES for path in (workspace.root / name).glob("[!.]*")]
    for path in sorted(paths):
        if path.is_symlink():
            workspace.update_link(path, path.resolve())
        else:
            workspace.upload_directory(path)
    for link in (workspace.live_link, workspace.version_link):
        if link.is_symlink():
            workspace.update_link(link, link.resolve())


def delete_from_graph(database, node_id):
    database.query("MATCH (n:Entity {id: $id}) DETACH DELETE n", id=node_id)


def remove_node_from_csv(path, node_id):
    """Delete the rows with `node_id` from the CSV file `path`, and return the file as a source."""
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(line for line in lines if node_id not in line.split(",")))
    return Table(str(path), target_type="merchant")


def list_data_files(root):
    """Return the paths of all files in the data directories of `root`, including the hidden ones."""
    return sorted(path for name in DATA_DIRECTORIES for path in Path(root, name).rglob("*") if path.is_file())


def read_data_files(root):
    """Return the bytes of each data file that is not hidden, by its path relative to `root`."""
    paths = [path for path in list_data_files(root) if not path.name.startswith(".")]
    return {str(path.relative_to(root)): path.read_bytes() for path in paths}


def read_run_vectors(root):
    """Return the bytes of every embedding of every run, by `VectorKey`."""
    vectors = {}
    for path in Path(root).glob("runs/2*/embeddings.parquet"):
        embeddings = Embeddings.read(path)
        for node, vector in zip(embeddings.nodes.to_pylist(), embeddings.vectors, strict=True):
            vectors[VectorKey(path.parent.name, node["type"], node["id"])] = vector.tobytes()
    return vectors


def exclude_node_vectors(run_vectors, node_id):
    return {key: vector for key, vector in run_vectors.items() if key.node_id != node_id}


def read_node_vectors(root, node_id):
    """Return the bytes of each of a node's vectors in runs, drift trajectories and fraud studies."""
    vectors = set()
    for path in [*Path(root).glob("runs/*/embeddings.parquet"), *Path(root).glob("drift/*/trajectories.parquet")]:
        rows = pq.read_table(path).filter(pc.field("id") == node_id)
        vectors |= {np.array(vector, np.float32).tobytes() for vector in rows["embedding"].to_pylist()}
    for path in Path(root).glob("fraud/*/embeddings.npy"):
        record = json.loads(path.with_name("fraud.json").read_text())
        snapshot = Snapshot(Path(root, "snapshots", record["snapshot"]))
        node_ids = []
        for node_type in snapshot.schema.node_types:
            node_ids += snapshot.read_nodes(node_type)["id"].to_pylist()
        vectors.add(np.load(path)[node_ids.index(node_id)].tobytes())
    return vectors


def decode_file(path):
    if path.suffix == ".parquet":
        table = pq.read_table(path)
        list_columns = [column for column in table.columns if pa.types.is_nested(column.type)]
        binary = b"".join(pc.list_flatten(column).to_numpy().tobytes() for column in list_columns)
        return DecodedFile(str(table.to_pydict()), binary)
    if path.suffix in (".npy", ".pt", ".ckpt"):
        return DecodedFile("", path.read_bytes())
    text = read_page_without_plotly(path) if path.suffix == ".html" else path.read_text(errors="replace")
    text = html.unescape(text)
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match.group(1), 16)), text)
    return DecodedFile(text, b"")


def find_files_containing(root, word, vectors=()):
    """Return the relative paths of the files that have `word` as a whole word, or any of `vectors`."""
    word_pattern = re.compile(rf"(?<![\w#]){re.escape(word)}(?!\w)")
    matching_paths = set()
    for path in [*list_data_files(root), *Path(root).glob("erasures.json")]:
        content = decode_file(path)
        if word_pattern.search(content.text) or any(vector in content.binary for vector in vectors):
            matching_paths.add(str(path.relative_to(root)))
    return matching_paths


def read_transactions(snapshot):
    """Return the sorted (source type, source id, target type, target id, amount, time, *columns)."""
    rows = []
    for edge_type in snapshot.schema.edge_types:
        source_ids = snapshot.read_nodes(edge_type.source)["id"].to_pylist()
        target_ids = snapshot.read_nodes(edge_type.target)["id"].to_pylist()
        for chunk, table in snapshot.iter_transactions_with_columns(
            edge_type, ["amount", "timestamp", *snapshot.columns]
        ):
            for source_index, target_index, values in zip(chunk.source, chunk.target, table.to_pylist(), strict=True):
                endpoints = edge_type.source, source_ids[source_index], edge_type.target, target_ids[target_index]
                rows.append((*endpoints, *values.values()))
    return sorted(rows)


def erase_and_verify(config, node_id, node_type):
    """Erase a node, check that no file has it and that all other vectors and transactions remain, and return counts."""
    workspace = Workspace.from_config(config)
    root = workspace.root
    node_vectors = read_node_vectors(root, node_id)
    run_vectors = read_run_vectors(root)
    transactions_by_snapshot = {path: read_transactions(Snapshot(path)) for path in root.glob("snapshots/[0-9a-f]*")}
    assert find_stored_node_types(workspace, node_id) == [node_type]
    assert find_files_containing(root, node_id, node_vectors)

    counts = erase_from_files(workspace, node_id, node_type)

    remaining_paths = find_files_containing(root, node_id, node_vectors)
    assert not remaining_paths, f"These files still contain node {node_id}: {sorted(remaining_paths)}."
    assert find_stored_node_types(workspace, node_id) == []
    assert read_run_vectors(root) == exclude_node_vectors(run_vectors, node_id)
    for path, original_rows in transactions_by_snapshot.items():
        expected_rows = [row for row in original_rows if node_id not in row]
        snapshot = Snapshot(path)
        assert read_transactions(snapshot) == expected_rows
        assert snapshot.size.transactions == len(expected_rows)
    return counts
