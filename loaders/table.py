"""The loader for CSV, Parquet and Excel tables of transactions, links and node attributes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import pyarrow as pa

from graphsage_dist.config import declare_setting
from graphsage_dist.config.validation import check_settings
from graphsage_dist.errors import InputError
from graphsage_dist.graph.columns import is_label, normalize_name
from graphsage_dist.source import Batches, LoadHistory, Reading, Reject
from graphsage_dist.utils.logging import create_progress_bar, log

from . import inheritance
from .discovery import list_input_files
from .edge_table import Columns, EdgeTable, read_update_table
from .formats.files import open_table_files
from .merging import merge_attributes
from .node_table import NodeTable
from .options import InheritedName
from .reader import TableReader, reconcile_formats

__all__ = ["Columns", "EdgeTable", "NodeTable", "Table"]


class _OpenFile[Settings](NamedTuple):
    """A file whose formats have been inferred, with the settings of the table that it belongs to."""

    config_key: str  # such as `data` or `data.tables.cards`
    settings: Settings
    reader: TableReader


@dataclass(frozen=True)
class Table(EdgeTable):
    """A `Source` that reads a main table of transactions, and optionally more tables of edges and node attributes.

    The fields are the `data.*` settings. The inherited ones describe the main table.
    """

    nodes: str | None = declare_setting(
        None, "A table of node attributes, with the columns `id` and optionally `type`."
    )
    tables: dict[str, EdgeTable] = declare_setting(
        {}, "More tables of transactions by name, each with its own `path`, `columns` and format settings."
    )
    node_tables: dict[str, NodeTable] = declare_setting(
        {}, "More tables of attributes by name, each with `path`, `id`, `type`."
    )
    labels: tuple[str, ...] = declare_setting((), "Columns that must never become features. is_fraud is always one.")
    rejects: str | None = declare_setting(
        None, "A CSV file that receives unreadable rows, which then do not stop the load."
    )
    overlap: bool | None = declare_setting(
        None, "Whether equal rows in two files without transaction ids are one payment."
    )
    corrections: bool = declare_setting(
        False, "Whether a known transaction id may take a new amount, time or counterparty."
    )

    def __post_init__(self) -> None:
        check_settings(self, "data.")

    @property
    def is_unset(self) -> bool:
        """Whether no setting names an input file."""
        return not (self.path or self.nodes or self.tables or self.node_tables)

    def apply_history(self, history: LoadHistory, given_keys: Collection[str], reuse_settings: bool) -> Self:
        """Return a copy that also drops the columns that earlier loads dropped.

        With `reuse_settings`, it also takes the mapping and format of the most similar earlier load, except for the
        `given_keys`, which the user set explicitly.
        """
        earlier_names = {name for _, recorded in history.settings for name in recorded.get("file_columns", ())}
        labels = tuple(InheritedName(label) if _has_label(earlier_names, label) else label for label in self.labels)
        return inheritance.apply_history(replace(self, labels=labels), history, given_keys, reuse_settings)

    def mark_preset_values(self, command_line_keys: Collection[str]) -> Self:
        """Return a copy whose `labels` need not match a column, unless they are among the `command_line_keys`."""
        if "data.labels" in command_line_keys:
            return self
        return replace(self, labels=tuple(map(InheritedName, self.labels)))

    def reading(self) -> Reading:
        """Infer the formats of all files and read the attributes and update tables. Transactions are read lazily."""
        if self.is_unset:
            raise InputError("Name the file of transactions with data.path=FILE, or try data=synthetic.")
        rejected_rows: list[Reject] = []
        node_files = self._open_tables(self._get_node_tables(), rejected_rows)
        edge_files = self._open_tables(self._get_edge_tables(), rejected_rows)
        self._check_labels([file.reader for file in node_files] + [file.reader for file in edge_files])

        attribute_tables: list[pa.Table] = []
        dropped_attributes = []
        for node_file in node_files:
            attribute_tables += node_file.settings.read_attributes(node_file.reader)
            dropped_attributes += node_file.reader.dropped_names
        attributes = merge_attributes(attribute_tables) if node_files else None

        transaction_files = []
        updates = []
        recorded_settings = {}
        dropped_columns = []
        for config_key, settings, reader in edge_files:
            location = reader.table_file.location
            if reader.is_update_table:
                updates.append((location, read_update_table(reader)))
            else:
                transaction_files.append((location, settings.read_transactions(reader)))
            recorded_settings[location] = inheritance.describe_settings(config_key, settings, reader, self.rejects)
            dropped_columns += reader.dropped_names

        return Reading(
            files=transaction_files,
            attributes=attributes,
            labels=self.labels,
            mapping=partial(_describe_mapping, edge_files, node_files),
            rejected=rejected_rows,
            rejects=self.rejects,
            overlap=self.overlap,
            separates_files=self.overlap is False,
            allows_corrections=self.corrections,
            update_tables=updates,
            settings=recorded_settings,
            dropped_columns=[
                name for name in dropped_columns if normalize_name(name) not in inheritance.OPTIONAL_ROLES
            ],
            dropped_attributes=dropped_attributes,
            kept_columns=[name for settings in self._get_edge_tables().values() for name in settings.keep],
        )

    def transactions(self) -> Batches:
        """Return the batches of all files in order, each with its count of skipped rows."""
        return self.reading().chain_batches()

    def attributes(self) -> pa.Table | None:
        """Return one row of attributes for each node, or None if no table of attributes is configured."""
        return self.reading().attributes

    def _get_edge_tables(self) -> dict[str, EdgeTable]:
        """Return the tables of edges by config key, with the main table first."""
        tables: dict[str, EdgeTable] = {"data": self} if self.path else {}
        return tables | {f"data.tables.{name}": settings for name, settings in self.tables.items()}

    def _get_node_tables(self) -> dict[str, NodeTable]:
        """Return the tables of attributes by config key. `data.nodes` shares the main table's format."""
        tables = {f"data.node_tables.{name}": settings for name, settings in self.node_tables.items()}
        if self.nodes:
            tables["data"] = NodeTable(
                self.nodes, encoding=self.encoding, decimal=self.decimal, day_first=self.day_first
            )
        return tables

    def _open_tables[Settings: (EdgeTable, NodeTable)](
        self, tables: dict[str, Settings], rejected_rows: list[Reject]
    ) -> list[_OpenFile[Settings]]:
        open_files = []
        for config_key, settings in tables.items():
            for reader in self._build_readers(config_key, settings, rejected_rows):
                open_files.append(_OpenFile(config_key, settings, reader))
        return open_files

    def _build_readers(
        self, config_key: str, settings: EdgeTable | NodeTable, rejected_rows: list[Reject]
    ) -> list[TableReader]:
        """Return a reader for each file or sheet of one table, with its formats inferred and reconciled."""
        if not settings.path:
            raise InputError(f"Name the table's file with {config_key}.path=FILE.")
        path_key = "data.nodes" if config_key == "data" and settings is not self else f"{config_key}.path"
        input_files = list_input_files(path_key, str(settings.path), excluded_path=self.rejects)
        reject_sink = rejected_rows if self.rejects else None

        readers = []
        with create_progress_bar("formats", len(input_files), "files") as progress:
            for input_file in input_files:
                for table_file in open_table_files(input_file, settings, config_key, settings.expected_names):
                    specs = settings.build_column_specs(table_file, config_key)
                    reader = TableReader(table_file, settings, config_key, specs, self.labels, reject_sink)
                    reader.infer_formats()
                    readers.append(reader)
                progress.update()
        _check_dropped_names(settings.drop, readers, config_key)
        reconcile_formats(readers)
        return readers

    def _check_labels(self, readers: Sequence[TableReader]) -> None:
        """Raise `InputError` if a name in `labels` is in no file, because the real column could become a feature.

        A pattern, or a name from a preset or an earlier load, only gives a warning: new data often has no labels yet.
        """
        column_names = [name for reader in readers for name in reader.table_file.column_names]
        for label in self.labels:
            if _has_label(column_names, label):
                continue
            if "*" not in label and not isinstance(label, InheritedName):
                raise InputError(f"data.labels names {label!r}, which no table has. Check its spelling.")
            log.warning("  no column matches %r of data.labels, so this data is read without that label", label)


def _has_label(column_names: Collection[str], label: str) -> bool:
    return any(is_label(name, [label], include_default=False) for name in column_names)


def _check_dropped_names(dropped_names: Sequence[str], readers: Sequence[TableReader], config_key: str) -> None:
    """Raise `InputError` if the user listed a name in `drop` that none of a table's files has."""
    # An update table (transaction ids and new values) omits most columns, so a name that it lacks is not a typo.
    full_tables = [reader.table_file for reader in readers if not reader.is_update_table]
    if not full_tables:
        return
    for name in dropped_names:
        if isinstance(name, InheritedName):
            continue
        if not any(reader.table_file.has_column(name) for reader in readers):
            full_tables[0].resolve_column(name, f"Check {config_key}.drop.")  # raises, and lists the columns


def _describe_mapping(
    edge_files: Sequence[_OpenFile[EdgeTable]], node_files: Sequence[_OpenFile[NodeTable]]
) -> dict[str, dict[str, str]]:
    """Return how each column was parsed, for `inspect`. Outside the main table, keys start with the table's name."""
    mapping = {}
    for files, section, default_prefix in ((edge_files, "tables", ""), (node_files, "node_tables", "nodes: ")):
        for file in files:
            table_name = file.config_key.removeprefix(f"data.{section}.")
            prefix = default_prefix if table_name == "data" else f"{table_name}: "
            for name, description in file.reader.describe_mapping().items():
                mapping[prefix + name] = description
    return mapping
