"""The embeddings of a run: their Parquet file, their validation, and lookup by node id or by similarity."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from graphsage_dist.embeddings.search import select_top_indices
from graphsage_dist.errors import Failure, InputError
from graphsage_dist.utils.arrays import allocate_scratch_array
from graphsage_dist.utils.files import atomic_write
from graphsage_dist.utils.versioned_json import FORMAT_VERSION, check_format_version

MIN_VARIANCE = 1e-4  # the mean squared distance from a node type's centroid below which its embeddings have collapsed
MAX_VARIANCE_ROWS = 100_000  # of each node type, from which that variance is estimated
MIN_NORM = 1e-30  # prevents a division by zero
ROW_GROUP_SIZE = 1 << 17
SCORE_DECIMALS = 6
KEY_SEPARATOR = pa.scalar("\0", pa.large_string())  # between a node's type and id; no type name contains it


class SimilarNode(NamedTuple):
    """One result of a similarity search. The field names are keys of the HTTP response."""

    id: str
    type: str
    cosine: float


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` scaled to length 1 along the last axis. A zero vector stays zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=MIN_NORM)


def to_vector_column(vectors: np.ndarray) -> pa.FixedSizeListArray:
    """Return (rows, dimensions) `vectors` as an Arrow column of fixed-size lists."""
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])


def find_node_rows(table: pa.Table, nodes: pa.Table) -> np.ndarray:
    """Return, for each of the `nodes`, the index of the row of `table` with the same `type` and `id`, or -1."""
    return pc.index_in(_build_node_keys(nodes), _build_node_keys(table)).fill_null(-1).to_numpy()


def _build_node_keys(nodes: pa.Table) -> pa.ChunkedArray:
    types = nodes["type"].cast(pa.large_string())
    ids = nodes["id"].cast(pa.large_string())
    return pc.binary_join_element_wise(types, ids, KEY_SEPARATOR)


@dataclass(frozen=True)
class Embeddings:
    """One embedding per node: row `i` of `vectors` belongs to row `i` of `nodes`."""

    nodes: pa.Table  # the columns `id` and `type`
    vectors: np.ndarray  # (nodes, dimensions) float32, each of length 1

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the embeddings in a Parquet file. If memory is short, a temporary file backs the vectors."""
        with pq.ParquetFile(path) as file:
            metadata = file.schema_arrow.metadata or {}
            check_format_version(path, int(metadata.get(b"format_version", FORMAT_VERSION)))
            dimensions = file.schema_arrow.field("embedding").type.list_size
            vectors = allocate_scratch_array(path.parent, np.float32, file.metadata.num_rows, dimensions)
            start = 0
            for batch in file.iter_batches(columns=["embedding"]):
                vectors[start : start + len(batch)] = batch["embedding"].flatten().to_numpy().reshape(len(batch), -1)
                start += len(batch)
            return cls(file.read(["id", "type"]), vectors)

    def write(self, path: Path) -> None:
        """Atomically write a Parquet file with the columns `id`, `type` and `embedding`."""
        table = self.nodes.append_column("embedding", to_vector_column(self.vectors))
        table = table.replace_schema_metadata({"format_version": str(FORMAT_VERSION)})
        with atomic_write(path) as temporary_path:
            pq.write_table(
                table,
                temporary_path,
                use_dictionary=["type"],
                write_statistics=["id", "type"],
                row_group_size=ROW_GROUP_SIZE,
            )

    def validate(self) -> None:
        """Raise `Failure` if any vector is zero or not finite, or if every node type's vectors are almost equal."""
        squared_lengths = np.einsum("ij,ij->i", self.vectors, self.vectors)
        if not (np.isfinite(squared_lengths) & (squared_lengths > 0)).all():
            raise Failure("Some embeddings are NaN or zero, so they cannot be published. Train with a lower train.lr.")
        variances = []
        for node_type in pc.unique(self.nodes["type"]).to_pylist():
            rows = np.flatnonzero(pc.equal(self.nodes["type"], node_type).to_numpy())[:MAX_VARIANCE_ROWS]
            if len(rows) > 2:
                variances.append(self.vectors[rows].var(axis=0).sum())
        if variances and max(variances) < MIN_VARIANCE:
            raise Failure(
                "The embeddings collapsed to a point, so they cannot be published. Train with a lower train.lr."
            )

    def find_row(self, node_id: str, node_type: str | None) -> int:
        """Return the row index of a node, or raise `InputError`. `node_type` is optional if the id is unambiguous."""
        rows = np.flatnonzero(pc.equal(self.nodes["id"], node_id).to_numpy())
        row_by_type = dict(zip(self.nodes["type"].take(rows).to_pylist(), rows.tolist(), strict=True))
        if not row_by_type:
            raise InputError(f"No node with the id {node_id!r} has a published embedding. {self._suggest_id(node_id)}")
        if node_type is None and len(row_by_type) == 1:
            return int(rows[0])
        if node_type not in row_by_type:
            type_names = " and ".join(map(repr, row_by_type))
            raise InputError(f"The id {node_id!r} belongs to {type_names}. Choose with type=NAME.")
        return row_by_type[node_type]

    def find_nearest(self, query: int | np.ndarray, top: int, among: str | None = None) -> list[SimilarNode]:
        """Return the `top` nodes with the highest cosine similarity to `query`, highest first.

        `query` is a unit vector, or the row index of a node, which is then not a result itself. `among` restricts the
        results to one node type.
        """
        query_vector = self.vectors[query] if isinstance(query, int) else query
        cosines = self.vectors @ query_vector
        is_candidate = np.ones(len(cosines), bool)
        if among is not None:
            is_candidate &= pc.equal(self.nodes["type"], among).to_numpy()
            if not is_candidate.any():
                node_types = pc.unique(self.nodes["type"]).to_pylist()
                raise InputError(f"among={among} is not a node type. Choose one of {node_types}.")
        if isinstance(query, int):
            is_candidate[query] = False
        rows = np.flatnonzero(is_candidate)
        rows = rows[select_top_indices(cosines[rows], top)]
        return [
            SimilarNode(**node, cosine=round(float(cosines[row].clip(-1, 1)), SCORE_DECIMALS))
            for node, row in zip(self.nodes.take(rows).to_pylist(), rows, strict=True)
        ]

    def _suggest_id(self, unknown_id: str) -> str:
        """Return a sentence for an error message, which names an id that differs only in case or leading zeros."""
        normalized_ids = pc.utf8_ltrim(pc.utf8_lower(self.nodes["id"]), "0")
        similar_ids = self.nodes["id"].filter(pc.equal(normalized_ids, unknown_id.lower().lstrip("0")))
        if len(similar_ids):
            return f"Did you mean {similar_ids[0].as_py()!r}?"
        return "Ids are matched exactly."
