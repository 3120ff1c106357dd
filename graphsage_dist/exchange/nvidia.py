"""Write a snapshot in the directory layout of NVIDIA's Financial Fraud Training, split by time.

The training period has CSV tables in nodes/ and edges/, and the test period has the same below test_gnn/. The layout
identifies a node only by its row, so ids/ adds a Parquet file for each table, with the ids of its rows.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from graphsage_dist.config import ExportConfig, FeaturesConfig
from graphsage_dist.errors import InputError
from graphsage_dist.exchange.feature_tables import fit_edge_table_encoders, fit_node_table_encoders
from graphsage_dist.graph.columns import BUILTIN_COLUMNS, TRANSACTION_ID_COLUMN, parse_label_column
from graphsage_dist.graph.snapshot import NO_TIME, Snapshot, get_time_bounds
from graphsage_dist.graph.view import SnapshotView, find_holdout_cutoff
from graphsage_dist.source import TEST_ID_PREFIX
from graphsage_dist.utils.arrays import iter_chunk_slices
from graphsage_dist.utils.files import atomic_write
from graphsage_dist.utils.logging import create_progress_bar, log
from graphsage_dist.utils.output import format_spreadsheet_cell
from graphsage_dist.utils.time import format_iso_timestamp, parse_datetime, to_epoch_milliseconds

NODE_ROWS_PER_WRITE = 1 << 15
MAX_STEM_LENGTH = 60
RESERVED_STEMS = ("attr", "label", "mask")  # the layout's own file name suffixes


class _ExportedLabel(NamedTuple):
    """A label column, and the node type or edge type whose rows have values in it."""

    column_name: str
    type_name: str


def write_nvidia_dataset(
    snapshot: Snapshot, features: FeaturesConfig, export: ExportConfig, output_directory: Path
) -> dict[str, Any]:
    """Write `snapshot` to the new or empty `output_directory`, and return the summary that `export` prints.

    The encoders are fitted on the training period, and the nodes of both periods get that period's aggregate features.
    """
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise InputError(f"export.to={output_directory} exists already. Name a new directory.")
    cutoff = _choose_cutoff(snapshot, export)
    writer = _PeriodWriter(SnapshotView(snapshot, cutoff), features, export)
    with atomic_write(output_directory) as temporary_directory:
        temporary_directory.mkdir(mode=0o700)
        counts = {"train": writer.write_period(temporary_directory, is_test=False)}
        if cutoff is not None:
            counts["test"] = writer.write_period(temporary_directory / "test_gnn", is_test=True)
    if writer.unlabeled_count:
        log.warning("  %s rows have no label, and are written as 0", f"{writer.unlabeled_count:,}")
    return {
        "folder": str(output_directory),
        "test_from": None if cutoff is None else format_iso_timestamp(cutoff),
        "label": writer.label.column_name if writer.label else None,
        "periods": counts,
    }


def _choose_cutoff(snapshot: Snapshot, export: ExportConfig) -> int | None:
    """Return the start of the test period in milliseconds since 1970, or None if there is no test period."""
    test_start = parse_datetime("export.test_from", export.test_from)
    if not test_start:
        return find_holdout_cutoff(snapshot, export.test_share)
    time_bounds = []
    for edge_type in snapshot.schema.edge_types:
        time_bounds += get_time_bounds(snapshot.get_transactions(edge_type).time)
    if not time_bounds:
        raise InputError(f"export.test_from={export.test_from} cannot split a snapshot without timestamps. Remove it.")
    cutoff = to_epoch_milliseconds(test_start)
    if not min(time_bounds) < cutoff <= max(time_bounds):
        raise InputError(
            f"export.test_from={export.test_from} leaves a period empty. Choose a time within the snapshot, "
            f"which runs from {format_iso_timestamp(min(time_bounds))} to {format_iso_timestamp(max(time_bounds))}."
        )
    return cutoff


class _PeriodWriter:
    """Writes the tables of either period. `view` is the training period, and its cutoff starts the test period."""

    def __init__(self, view: SnapshotView, features: FeaturesConfig, export: ExportConfig) -> None:
        self._cutoff = view.cutoff
        self._snapshot = view.snapshot
        self._schema = view.schema
        features = replace(features, sketch_width=0)  # the positional encoding is not exported
        self._node_encoders = fit_node_table_encoders(view, features, export.raw)
        self._edge_encoders = fit_edge_table_encoders(view, features, export.raw)
        self._node_stems = _choose_file_stems(self._schema.node_types)
        relationships = dict.fromkeys(edge_type.relationship for edge_type in self._schema.edge_types)
        relationship_stems = _choose_file_stems(list(relationships))
        self._edge_stems = [
            f"{self._node_stems[source]}_{relationship_stems[relationship]}_{self._node_stems[target]}"
            for source, relationship, target in self._schema.edge_types
        ]
        self.label = _choose_label(view.snapshot, export)
        self.unlabeled_count = 0  # rows so far whose label is missing

    def write_period(self, directory: Path, is_test: bool) -> dict[str, int]:
        """Write the test period or the training period to `directory`, and return its node and transaction counts."""
        for name in ("nodes", "edges", "ids"):
            (directory / name).mkdir(parents=True)
        node_masks = self._select_nodes(is_test)
        output_rows = [self._write_nodes(directory, index, mask) for index, mask in enumerate(node_masks)]
        transaction_count = 0
        with create_progress_bar("export", None, "rows") as progress:
            for index in range(len(self._edge_stems)):
                transaction_count += self._write_edges(directory, index, is_test, output_rows, progress.update)
        if is_test:
            self._write_feature_masks(directory)
        return {"nodes": sum(int(mask.sum()) for mask in node_masks), "transactions": transaction_count}

    def _select_transactions(self, times: np.ndarray, is_test: bool) -> np.ndarray:
        """Return a boolean mask of the `times` in the period. A link without a timestamp is in both periods."""
        is_before_cutoff = times < (np.inf if self._cutoff is None else self._cutoff)
        if is_test:
            return ~is_before_cutoff | (times == NO_TIME)
        return is_before_cutoff

    def _select_nodes(self, is_test: bool) -> list[np.ndarray]:
        """Return, for each node type, a boolean mask of the nodes that have a transaction in the period.

        A node without any transaction belongs to the training period, unless it was read from a test_gnn/ directory.
        """
        node_counts = self._snapshot.manifest["node_counts"]
        is_in_period = [np.zeros(node_count, bool) for node_count in node_counts]
        has_transactions = [np.zeros(node_count, bool) for node_count in node_counts]
        for edge_type, node_type_indices in zip(self._schema.edge_types, self._schema.endpoint_types, strict=True):
            for chunk in self._snapshot.iter_transaction_chunks(edge_type):
                is_selected = self._select_transactions(chunk.time, is_test)
                for index, nodes in zip(node_type_indices, (chunk.source, chunk.target), strict=True):
                    has_transactions[index][nodes] = True
                    is_in_period[index][nodes[is_selected]] = True
        for index, node_type in enumerate(self._schema.node_types):
            ids = self._snapshot.read_nodes(node_type, ["id"])["id"]
            is_test_node = pc.starts_with(ids, TEST_ID_PREFIX).to_numpy() & (self._cutoff is not None)
            is_in_period[index] |= ~has_transactions[index] & (is_test_node == is_test)
        return is_in_period

    def _write_nodes(self, directory: Path, node_type_index: int, is_selected: np.ndarray) -> np.ndarray:
        """Write the selected nodes of a type, and return the output row of each of the snapshot's nodes, or -1.

        Rows are sorted by id length and then by id, so that ids that were imported as row numbers keep their rows.
        """
        node_type = self._schema.node_types[node_type_index]
        stem = self._node_stems[node_type]
        nodes = self._snapshot.read_nodes(node_type).combine_chunks()
        indices = np.flatnonzero(is_selected)
        ids = nodes["id"].take(indices)
        sort_keys = pa.table({"length": pc.utf8_length(ids), "id": ids})
        indices = indices[pc.sort_indices(sort_keys, [("length", "ascending"), ("id", "ascending")]).to_numpy()]
        # Without nodes, one empty slice still writes the header rows.
        row_ranges = iter_chunk_slices(len(indices), NODE_ROWS_PER_WRITE) if len(indices) else [slice(0)]
        with ExitStack() as stack:
            files = _TableFiles(directory, stack)
            for rows in row_ranges:
                table = nodes.take(indices[rows])
                files.append_rows(f"ids/{stem}.parquet", table.select(["id", "type"]))
                files.append_rows(
                    f"nodes/{stem}.csv", self._node_encoders[node_type_index].encode(table, indices[rows])
                )
                if self.label and self.label.type_name == node_type:
                    files.append_rows(f"nodes/{stem}_label.csv", self._encode_labels(table, self.label.column_name))
        output_rows = np.full(len(is_selected), -1)
        output_rows[indices] = np.arange(len(indices))
        return output_rows

    def _write_edges(
        self,
        directory: Path,
        edge_type_index: int,
        is_test: bool,
        output_rows: list[np.ndarray],
        advance_progress: Callable[[int], Any],
    ) -> int:
        """Write one row for each of an edge type's transactions in the period, and return their number.

        `output_rows` has the result of `_write_nodes` for each node type.
        """
        edge_type = self._schema.edge_types[edge_type_index]
        source_type, target_type = self._schema.endpoint_types[edge_type_index]
        stem = self._edge_stems[edge_type_index]
        encoder = self._edge_encoders[edge_type_index]
        id_columns = list(BUILTIN_COLUMNS)
        if TRANSACTION_ID_COLUMN in self._snapshot.columns:
            id_columns.append(TRANSACTION_ID_COLUMN)
        row_count = 0
        with ExitStack() as stack:
            files = _TableFiles(directory, stack)
            column_names = [*BUILTIN_COLUMNS, *self._snapshot.columns]
            for chunk, table in self._snapshot.iter_transactions_with_columns(edge_type, column_names):
                rows = np.flatnonzero(self._select_transactions(chunk.time, is_test))
                table = table.take(rows)
                source_rows = output_rows[source_type][chunk.source[rows]]
                target_rows = output_rows[target_type][chunk.target[rows]]
                files.append_rows(f"edges/{stem}.csv", pa.table({"src": source_rows, "dst": target_rows}))
                relationships = pa.repeat(edge_type.relationship, len(rows))
                id_table = table.select(id_columns).append_column("relationship", relationships)
                files.append_rows(f"ids/{stem}.parquet", id_table)
                if encoder.input_names:
                    files.append_rows(f"edges/{stem}_attr.csv", encoder.encode(table, rows))
                if self.label and self.label.type_name == str(edge_type):
                    files.append_rows(f"edges/{stem}_label.csv", self._encode_labels(table, self.label.column_name))
                row_count += len(rows)
                advance_progress(len(rows))
        return row_count

    def _write_feature_masks(self, directory: Path) -> None:
        """Write, for each table, one group number per feature. Features from the same input column share a number."""
        table_names = [f"nodes/{stem}" for stem in self._node_stems.values()]
        table_names += [f"edges/{stem}" for stem in self._edge_stems]
        group_numbers = count()  # they are unique across all the files
        for table_name, encoder in zip(table_names, self._node_encoders + self._edge_encoders, strict=True):
            group_by_input = {name: next(group_numbers) for name in dict.fromkeys(encoder.input_names)}
            if group_by_input:
                lines = [f"{group_by_input[name]}\n" for name in encoder.input_names]
                (directory / f"{table_name}_feature_mask.csv").write_text("".join(lines))

    def _encode_labels(self, table: pa.Table, column_name: str) -> pa.Table:
        """Return the label column as integers. A missing label becomes 0, and is counted in `unlabeled_count`."""
        self.unlabeled_count += table[column_name].null_count
        return pa.table({column_name: parse_label_column(table[column_name], column_name).fill_null(0)})


def _choose_label(snapshot: Snapshot, export: ExportConfig) -> _ExportedLabel | None:
    """Return the one label that the layout allows, or None if there is none and `export` asks for none.

    A label on an edge type takes precedence over one on a node type.
    """
    available_labels = list(_iter_labels(snapshot))
    candidates = [
        label
        for label in available_labels
        if export.label in (None, label.column_name) and export.labelled in (None, label.type_name)
    ]
    edge_candidates = [label for label in candidates if label.type_name not in snapshot.schema.node_types]
    candidates = edge_candidates or candidates
    if len(candidates) == 1:
        return candidates[0]
    if not candidates and not export.label and not export.labelled:
        return None
    choices = "; ".join(
        f"'export.label={label.column_name}' 'export.labelled={label.type_name}'" for label in available_labels
    )
    raise InputError(
        f"The layout has one label on one type, but {len(candidates)} labels match "
        f"export.label={export.label or 'null'} and export.labelled={export.labelled or 'null'}. "
        f"The snapshot's choices are: {choices or 'none'}."
    )


def _iter_labels(snapshot: Snapshot) -> Iterator[_ExportedLabel]:
    """Yield each label column once for each edge type or node type that has values in it."""
    for name in snapshot.labels:
        if name in snapshot.columns:
            for edge_type in snapshot.schema.edge_types:
                if any(
                    table[name].null_count < len(table)
                    for _, table in snapshot.iter_transactions_with_columns(edge_type, [name])
                ):
                    yield _ExportedLabel(name, str(edge_type))
        if name in snapshot.attributes:
            for node_type in snapshot.schema.node_types:
                column = snapshot.read_nodes(node_type, [name])[name]
                if column.null_count < len(column):
                    yield _ExportedLabel(name, node_type)


def _choose_file_stems(names: Sequence[str]) -> dict[str, str]:
    """Return a distinct stem of letters and digits for each name, since underscores separate a file name's parts."""
    stems: dict[str, str] = {}
    for index, name in enumerate(names):
        stem = re.sub(r"[^A-Za-z0-9]", "", name)[:MAX_STEM_LENGTH] or "type"
        while stem.lower() in (*RESERVED_STEMS, *map(str.lower, stems.values())):
            stem += str(index)
        stems[name] = stem
    return stems


class _TableFiles:
    """CSV and Parquet files below `directory`. Each is opened on first use, and closed when `stack` exits."""

    def __init__(self, directory: Path, stack: ExitStack) -> None:
        self._directory = directory
        self._stack = stack
        self._writers: dict[str, Any] = {}

    def append_rows(self, relative_path: str, table: pa.Table) -> None:
        """Append `table` to a file, whose extension determines the format."""
        is_csv = relative_path.endswith(".csv")
        if is_csv:  # so that a spreadsheet cannot read a column name as a formula
            table = table.rename_columns([format_spreadsheet_cell(name) for name in table.schema.names])
        if relative_path not in self._writers:
            writer_class = pyarrow.csv.CSVWriter if is_csv else pq.ParquetWriter
            writer = writer_class(self._directory / relative_path, table.schema)
            self._writers[relative_path] = self._stack.enter_context(writer)
        self._writers[relative_path].write_table(table)
