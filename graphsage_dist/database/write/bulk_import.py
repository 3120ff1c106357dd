"""Create a workspace's database from its first loads (staged input files), with Neo4j's offline CSV importer."""

import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from graphsage_dist.database.ledger import SharedState
from graphsage_dist.database.server.process import LocalServer
from graphsage_dist.database.write.nodes import log_attribute_matches
from graphsage_dist.ingest.loads import Load, RowStatus, StagedBatch, StagedSource
from graphsage_dist.ingest.plan import plan_first_loads
from graphsage_dist.ingest.records import LOAD_PROPERTIES
from graphsage_dist.ingest.reserved_names import LEDGER_LABEL, LOAD_LABEL, UNFINISHED_LABEL
from graphsage_dist.ingest.statistics import match_attribute_rows
from graphsage_dist.source import NODE_KEY_COLUMNS
from graphsage_dist.utils.arrays import iter_chunk_slices
from graphsage_dist.utils.logging import create_progress_bar, log
from graphsage_dist.utils.threads import map_with_prefetch

MIN_ROW_COUNT = 50_000  # below this, the importer's fixed cost outweighs its speed
ESTIMATED_ROWS_PER_SECOND = 400_000  # used only in a log message
IMPORTER_TYPES = {pa.string(): "string", pa.int64(): "long", pa.float64(): "double", pa.bool_(): "boolean"}
LABEL_DELIMITER = "\x1f"  # the importer's --array-delimiter


def is_bulk_importable(server: LocalServer, staging: StagedSource) -> bool:
    """Return whether there is no database yet, the importer supports the columns, and there are enough rows."""
    has_valid_headers = all(_is_valid_header(load.extra_columns) for load in staging.loads)
    return not server.exists and staging.statistics.row_count >= MIN_ROW_COUNT and has_valid_headers


def run_bulk_import(server: LocalServer, staging: StagedSource) -> None:
    """Import the loads' new rows and set `staging.is_imported`, unless another command has created the database."""
    plan_first_loads(staging)
    nodes = staging.statistics.get_nodes()
    attributes = staging.reading.attributes
    if attributes is not None and not _is_valid_header(attributes.schema):
        attributes = None  # they are written later, over a connection
    if attributes:
        attributes = attributes.combine_chunks()  # otherwise each `take` would combine them again
    attribute_rows = None if attributes is None else match_attribute_rows(nodes, attributes)
    loads_by_schema: dict[pa.Schema, list[Load]] = {}  # each schema needs its own CSV file
    for load in staging.loads:
        loads_by_schema.setdefault(load.extra_columns, []).append(load)

    def build_node_rows(rows: slice) -> pa.Table:
        chunk = nodes[rows]
        columns = {":ID": np.arange(rows.start, rows.stop), "id": chunk["id"], "type": chunk["type"]}
        columns[":LABEL"] = pc.binary_join_element_wise("Entity", chunk["type"], LABEL_DELIMITER)
        if attributes is not None and attribute_rows is not None:
            names = [name for name in attributes.schema.names if name not in NODE_KEY_COLUMNS]
            columns |= _build_typed_columns(attributes.take(attribute_rows[rows]), names)
        return pa.table(columns)

    def build_transaction_rows(item: tuple[Load, StagedBatch]) -> pa.Table:
        load, batch = item
        rows, (sources, targets) = batch.select_rows(RowStatus.NEW)
        progress.update(len(batch.rows))
        columns = {
            ":START_ID": sources,
            ":END_ID": targets,
            ":TYPE": rows["relationship"],
            "timestamp:datetime": _format_timestamps(rows["timestamp"]),
            "_load:long": np.full(len(rows), load.id),
        }
        return pa.table(columns | _build_typed_columns(rows, ["amount", *load.extra_columns.names]))

    with server.create_database() as home:
        if home is None:
            return
        with create_progress_bar("prepare", staging.statistics.row_count, "rows") as progress:
            has_line_breaks = _write_csv(home / "nodes.csv", build_node_rows, iter_chunk_slices(len(nodes)))
            has_line_breaks |= _write_csv(home / "ledger.csv", partial(_build_ledger_rows, staging), [len(nodes)])
            for index, loads in enumerate(loads_by_schema.values()):
                batches = ((load, batch) for load in loads for batch in load.iter_batches())
                has_line_breaks |= _write_csv(home / f"transactions-{index}.csv", build_transaction_rows, batches)
        log.info("  bulk import, about %d s", 5 + staging.statistics.row_count / ESTIMATED_ROWS_PER_SECOND)
        server.run_admin_tool(
            home,
            *("database", "import", "full", "neo4j", "--nodes=nodes.csv", "--nodes=ledger.csv"),
            *(f"--relationships=transactions-{index}.csv" for index in range(len(loads_by_schema))),
            *("--id-type=actual", "--array-delimiter=U+001F", "--bad-tolerance=0", "--normalize-types=false"),
            f"--multiline-fields={str(has_line_breaks).lower()}",  # if true, one thread parses everything
            f"--threads={max(len(os.sched_getaffinity(0)), 4)}",
            "--high-parallel-io=on",
        )
    staging.is_imported = True
    if attributes is not None and attribute_rows is not None:
        staging.has_imported_attributes = True
        log_attribute_matches(attributes, len(attribute_rows) - attribute_rows.null_count, nodes["id"])


def _is_valid_header(columns: pa.Schema) -> bool:
    """Return whether the importer supports each column's type and name. Its header cannot quote a name."""
    return all(re.fullmatch(r"\w([\w .-]*\w)?", column.name) and column.type in IMPORTER_TYPES for column in columns)


def _build_ledger_rows(staging: StagedSource, first_id: int) -> pa.Table:
    """Return the ledger's nodes. Each load is marked unfinished, since the import omits its duplicate rows."""
    rows = [{":LABEL": LEDGER_LABEL, "details": json.dumps(asdict(SharedState()))}]
    for sequence, load in enumerate(staging.loads, 1):
        record = replace(load.build_record(staging.reading, sequence, False), progress=load.row_count)
        rows.append({":LABEL": f"{LOAD_LABEL}{LABEL_DELIMITER}{UNFINISHED_LABEL}", **record.to_properties()})
    table = pa.table({name: [row.get(name) for row in rows] for name in rows[-1]})
    columns = {":ID": first_id + np.arange(len(rows)), ":LABEL": table[":LABEL"]}
    return pa.table(columns | _build_typed_columns(table, LOAD_PROPERTIES))


def _build_typed_columns(table: pa.Table, names: Iterable[str]) -> dict[str, pa.ChunkedArray]:
    """Return the columns under `name:type` headers. The importer cannot parse NaN or infinity, so they become null."""
    columns = {}
    for name in names:
        column = table[name]
        if column.type == pa.float64():
            column = pc.if_else(pc.is_finite(column), column, None)
        columns[f"{name}:{IMPORTER_TYPES[column.type]}"] = column
    return columns


def _format_timestamps(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return ISO text. Parsing it is the importer's largest cost, so fractions are omitted if all are zero."""
    has_fractions = (column.cast(pa.int64()).fill_null(0).to_numpy() % 1_000_000).any()
    texts = column.cast(pa.timestamp("us" if has_fractions else "s")).cast(pa.string())
    date_length = len("YYYY-MM-DD")
    return pc.binary_replace_slice(texts, date_length, date_length + 1, "T")


def _write_csv[T](path: Path, build_rows: Callable[[T], pa.Table], items: Iterable[T]) -> bool:
    """Write the rows of each item, formatted in parallel, and return whether any field may contain a line break."""

    def format_rows(indexed_item: tuple[int, T]) -> tuple[pa.Buffer, bool]:
        index, item = indexed_item
        table = build_rows(item)
        has_header = index == 0
        sink = pa.BufferOutputStream()
        csv.write_csv(table, sink, csv.WriteOptions(include_header=has_header))
        text = sink.getvalue()
        line_count = len(table) + 1 if has_header else len(table)
        control_character_count = int(np.count_nonzero(np.frombuffer(text, np.uint8) <= ord("\r")))
        return text, control_character_count > line_count

    has_line_breaks = False
    with path.open("wb") as file:
        for text, chunk_has_line_breaks in map_with_prefetch(format_rows, enumerate(items)):
            file.write(text)
            has_line_breaks |= chunk_has_line_breaks
    return has_line_breaks
