"""The settings of a table of node attributes, and the conversion of its rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from graphsage_dist.config import declare_setting
from graphsage_dist.errors import InputError
from graphsage_dist.source import NODE_KEY_COLUMNS
from graphsage_dist.utils.logging import log

from .column_mapping import ColumnSpec, list_candidate_names
from .formats.rows import TableFile
from .options import TableOptions
from .reader import TableReader
from .reserved_names import rename_reserved_columns


@dataclass(frozen=True)
class NodeTable(TableOptions):
    """The settings of a table that has a node's attributes in each row."""

    path: str | None = declare_setting(None, "A file, a directory or a pattern.")
    id: str = declare_setting("id", "The column of the node's id.")
    type: str | None = declare_setting(
        None, "The nodes' type. By default, the column `type` gives it, if there is one."
    )

    @property
    def expected_names(self) -> list[str]:
        """The column names that identify the header row."""
        return list_candidate_names(self.id)

    def build_column_specs(self, table_file: TableFile, config_key: str) -> dict[str, ColumnSpec]:
        """Return the specs of the `id` and any `type` column. `config_key` prefixes these settings in errors."""
        advice = f"Name it with {config_key}.id=NAME."
        if config_key == "data":  # data.nodes has no setting for the id column
            advice = "Rename one, or use data.node_tables."
        specs = {"id": ColumnSpec(self.id, advice)}
        if not self.type and table_file.has_column("type"):
            specs["type"] = ColumnSpec("type", advice="")
        return specs

    def read_attributes(self, reader: TableReader) -> Iterator[pa.Table]:
        """Yield the reader's rows in batches that have `id`, `type` if it is known, and the attributes."""
        location = reader.table_file.location
        for batch in reader.parse_batches():
            key_columns = batch.mapped_columns
            row_count = len(key_columns["id"])
            if row_count and not batch.property_columns:
                raise InputError(f"{location} has no attribute besides {' and '.join(key_columns)}.")
            if batch.skipped_count:
                log.info("  skipped %s blank row(s) or repeated header(s) of %s", f"{batch.skipped_count:,}", location)
            if self.type:
                key_columns["type"] = pa.repeat(self.type, row_count)
            yield pa.table(key_columns | rename_reserved_columns(batch.property_columns, NODE_KEY_COLUMNS))
