"""The loader for the directory layout of NVIDIA's Financial Fraud Training.

`nodes/TYPE` has one row for each node, and `edges/SENDER_RELATIONSHIP_RECEIVER` refers to those rows by index. Files
with the suffixes `_attr` and `_label` add columns row by row, and so does `ids/`, in which `export` stores the
original ids, amounts and times. `test_gnn/` repeats the layout for the test period.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.config import declare_setting
from graphsage_dist.config.validation import check_settings
from graphsage_dist.errors import InputError
from graphsage_dist.graph.columns import TRANSACTION_ID_COLUMN
from graphsage_dist.source import NODE_KEY_COLUMNS, TEST_ID_PREFIX, TRANSACTIONS, Batches, Reading

from .discovery import InputFile, list_input_files
from .formats.numeric import open_with_defaults, read_numeric_batches, read_raw_batches
from .merging import merge_attributes
from .reserved_names import RESERVED_TRANSACTION_COLUMNS, rename_reserved_columns

LAYOUT_FILE_PATTERN = (
    r"(?P<test_directory>test_gnn/)?(?P<directory>nodes|edges|ids)/(?P<stem>[^/]+?)\.(csv|parquet)(\.\w+)?"
)
MICROSECONDS_PER_DAY = 86_400_000_000


@dataclass(frozen=True)
class NvidiaFolder:
    """A `Source` that reads a directory in NVIDIA's layout. Each table in `edges/` is a separate load."""

    path: str | None = declare_setting(None, "The directory that contains nodes/ and edges/, on a disk or at s3://.")

    def __post_init__(self) -> None:
        check_settings(self, "data.")

    def reading(self) -> Reading:
        """Read the nodes of both periods, and return them with lazy batches of the edges."""
        if not self.path:
            raise InputError("Name the directory with data.path=DIR.")
        edge_files = []
        node_tables: list[pa.Table] = []
        label_names: set[str] = set()
        for period in _open_periods(str(self.path)):
            for table_name in period.list_main_tables("edges"):
                edge_files.append((str(period.files[table_name]), period.read_edges(table_name)))
            node_tables += period.node_tables.values()
            label_names.update(period.list_label_names())
        return Reading(edge_files, merge_attributes(node_tables), labels=sorted(label_names), lists_nodes=True)

    def transactions(self) -> Batches:
        """Return the batches of all edge tables in order, each with its count of skipped rows, which is 0."""
        return self.reading().chain_batches()

    def attributes(self) -> pa.Table | None:
        """Return one row for each node, with its features and labels."""
        return self.reading().attributes


class _EdgeType(NamedTuple):
    source_table: str
    relationship: str
    target_table: str


class _JoinedBatch(NamedTuple):
    """The same rows of a table and of its companion files."""

    value_columns: dict[str, pa.ChunkedArray]  # from the table itself, `_attr` and `_label`
    id_columns: dict[str, pa.ChunkedArray]  # from ids/, or empty
    row_count: int


class _Period:
    """The files of the training period or of the test period.

    `files` is keyed by table name, such as `nodes/user`, and `node_tables` by stem, such as `user`. Without `ids/`, a
    node's id is its row index. The test period numbers its nodes independently, so their ids get a prefix. The
    timestamps are then 1970-01-01 for training and 1970-01-02 for test, which keeps the periods separable.
    """

    def __init__(self, files: dict[str, InputFile], is_test: bool) -> None:
        self.files = files
        self.is_test = is_test
        self.node_tables = {_get_stem(name): self._read_nodes(name) for name in self.list_main_tables("nodes")}

    def list_main_tables(self, directory: str) -> list[str]:
        """Return the names of the tables in `directory`, without the `_attr` and `_label` companions of another."""
        main_names = []
        for name in self.files:
            base_name = re.sub(r"_(attr|label)$", "", name)
            is_companion = base_name != name and base_name in self.files
            if name.startswith(f"{directory}/") and not is_companion:
                main_names.append(name)
        return main_names

    def list_label_names(self) -> list[str]:
        """Return the column names of all `_label` files."""
        label_names = []
        for table_name in self.list_main_tables("nodes") + self.list_main_tables("edges"):
            label_file = self.files.get(f"{table_name}_label")
            if label_file is not None:
                label_names += open_with_defaults(label_file).column_names
        return label_names

    def read_edges(self, table_name: str) -> Batches:
        """Yield the rows of an edge table as `Source.transactions` does."""
        edge_type = self._parse_edge_type(table_name)
        input_file = self.files[table_name]
        endpoints = [("source", "src", edge_type.source_table), ("target", "dst", edge_type.target_table)]
        default_timestamp = MICROSECONDS_PER_DAY if self.is_test else 0
        defaults = {"relationship": edge_type.relationship, "amount": None, "timestamp": default_timestamp}

        row_offset = 0
        for batch in self._read_joined_batches(table_name):
            columns = {}
            for role, column_name, node_table_name in endpoints:
                nodes = self.node_tables[node_table_name]
                indices = _pop_node_indices(batch.value_columns, column_name, len(nodes), input_file, row_offset)
                columns[role] = nodes["id"].take(indices)
                columns[f"{role}_type"] = nodes["type"].take(indices)
            for role, default in defaults.items():
                data_type = TRANSACTIONS.field(role).type
                if role in batch.id_columns:
                    columns[role] = batch.id_columns[role].cast(data_type)
                else:
                    columns[role] = pa.repeat(pa.scalar(default, data_type), batch.row_count)
            if TRANSACTION_ID_COLUMN in batch.id_columns:
                columns[TRANSACTION_ID_COLUMN] = batch.id_columns[TRANSACTION_ID_COLUMN]

            table = pa.table(columns | rename_reserved_columns(batch.value_columns, RESERVED_TRANSACTION_COLUMNS))
            if self.is_test:
                # `export` writes a link without a time to both periods. Keep only the training period's copy.
                table = table.filter(table["timestamp"].is_valid())
            row_offset += batch.row_count
            yield table, 0

    def _parse_edge_type(self, table_name: str) -> _EdgeType:
        """Split an edge table's name. All three parts may contain underscores, so each pair of node tables is tried."""
        stem = _get_stem(table_name)
        edge_types = []
        for source_table, target_table in product(self.node_tables, repeat=2):
            match = re.fullmatch(rf"{re.escape(source_table)}_(?P<relationship>.+)_{re.escape(target_table)}", stem)
            if match:
                edge_types.append(_EdgeType(source_table, match["relationship"], target_table))
        if len(edge_types) != 1:
            raise InputError(
                f"{self.files[table_name]} must be named SENDER_RELATIONSHIP_RECEIVER, "
                "after two of the tables in nodes/."
            )
        return edge_types[0]

    def _read_nodes(self, table_name: str) -> pa.Table:
        """Return a whole node table, with the columns `id` and `type` first."""
        id_prefix = TEST_ID_PREFIX if self.is_test else ""
        no_strings = pa.nulls(0, pa.string())
        tables = [pa.table({"id": no_strings, "type": no_strings})]  # gives a file without rows its key columns
        row_offset = 0
        for batch in self._read_joined_batches(table_name):
            key_columns = batch.id_columns
            if not key_columns:
                row_indices = pa.array(np.arange(row_offset, row_offset + batch.row_count))
                key_columns = {
                    "id": pc.binary_join_element_wise(id_prefix, row_indices.cast(pa.string()), ""),
                    "type": pa.repeat(_get_stem(table_name), batch.row_count),
                }
            tables.append(pa.table(key_columns | rename_reserved_columns(batch.value_columns, NODE_KEY_COLUMNS)))
            row_offset += batch.row_count
        return pa.concat_tables(tables, promote_options="default").combine_chunks()

    def _read_joined_batches(self, table_name: str) -> Iterator[_JoinedBatch]:
        """Yield the rows of a table side by side with those of its `_attr`, `_label` and `ids/` files."""
        streams = {}
        for suffix in ("", "_attr", "_label"):
            input_file = self.files.get(table_name + suffix)
            if input_file is not None:
                streams[input_file] = read_numeric_batches(input_file, is_label_file=suffix == "_label")
        id_file = self.files.get(f"ids/{_get_stem(table_name)}")
        if id_file is not None:
            streams[id_file] = read_raw_batches(id_file)

        for tables in _align_batches(streams):
            value_columns: dict[str, pa.ChunkedArray] = {}
            id_columns: dict[str, pa.ChunkedArray] = {}
            for input_file, table in tables.items():
                columns = dict(zip(table.schema.names, table.columns, strict=True))
                if input_file == id_file:
                    id_columns = columns
                    continue
                shared_names = sorted(value_columns.keys() & columns.keys())
                if shared_names:
                    raise InputError(
                        f"{self.files[table_name]} and the tables beside it share a column's name, "
                        f"{shared_names[0]!r}. Rename one."
                    )
                value_columns |= columns
            yield _JoinedBatch(value_columns, id_columns, row_count=len(tables[self.files[table_name]]))


def _open_periods(path: str) -> list[_Period]:
    """Return the training period, followed by the test period if `path` has one."""
    training_files: dict[str, InputFile] = {}
    test_files: dict[str, InputFile] = {}
    for input_file in list_input_files("data.path", path):
        match = re.fullmatch(LAYOUT_FILE_PATTERN, input_file.name)
        if match is None or match["stem"].endswith("_feature_mask"):
            continue
        files = test_files if match["test_directory"] else training_files
        files.setdefault(f"{match['directory']}/{match['stem']}", input_file)

    directories = {PurePosixPath(table_name).parent.name for table_name in training_files}
    if not directories.issuperset({"nodes", "edges"}):
        raise InputError(f"{path} is not in NVIDIA's layout, which has tables in nodes/ and in edges/.")
    periods = [_Period(training_files, is_test=False)]
    if test_files:
        periods.append(_Period(test_files, is_test=True))
    return periods


def _get_stem(table_name: str) -> str:
    """Return a table's name without its directory, such as `user` for `nodes/user`."""
    return PurePosixPath(table_name).name


def _pop_node_indices(
    columns: dict[str, pa.ChunkedArray], column_name: str, node_count: int, input_file: InputFile, row_offset: int
) -> np.ndarray:
    """Remove `column_name` from `columns`, and return it as integers below `node_count`.

    `input_file` and `row_offset`, the count of edges in earlier batches, locate an invalid index in the error message.
    """
    if column_name not in columns:
        raise InputError(f"{input_file} has no column {column_name!r}. A table of edges needs 'src' and 'dst'.")
    indices = columns.pop(column_name).to_numpy()
    is_valid = (indices >= 0) & (indices < node_count) & (indices == np.floor(indices))
    if not is_valid.all():
        invalid_index = is_valid.argmin()
        raise InputError(
            f"{input_file}, edge {row_offset + invalid_index + 1}: {column_name} is no row of its table of nodes. "
            f"It must be an integer from 0 to {node_count - 1}, but is {indices[invalid_index]:.15g}."
        )
    return indices.astype(int)


def _align_batches(streams: dict[InputFile, Iterator[pa.Table]]) -> Iterator[dict[InputFile, pa.Table]]:
    """Yield one batch from each stream at a time, re-sliced so that all of them cover the same rows."""
    buffers: dict[InputFile, pa.Table] = {}  # each stream's rows that were read but not yet yielded
    while True:
        exhausted_files = []
        for input_file, stream in streams.items():
            if input_file not in buffers or not len(buffers[input_file]):
                buffers[input_file] = next(stream, None)
            if buffers[input_file] is None:
                exhausted_files.append(input_file)
        if len(exhausted_files) == len(streams):
            return
        if exhausted_files:
            raise InputError(
                f"{exhausted_files[0]} has fewer rows than the tables beside it, so their rows cannot be matched."
            )
        row_count = min(map(len, buffers.values()))
        yield {input_file: table[:row_count] for input_file, table in buffers.items()}
        buffers = {input_file: table[row_count:] for input_file, table in buffers.items()}
