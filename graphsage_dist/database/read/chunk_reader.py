"""Read one range of Neo4j's internal ids as an Arrow table: its nodes with their attributes, or its transactions."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from graphsage_dist.database.connection import Database, quote_identifier
from graphsage_dist.database.mapping import NOT_TRANSACTION, GraphMapping, TransactionProjection
from graphsage_dist.database.read.scan import IdChunk, read_nodes
from graphsage_dist.graph.snapshot import NO_TIME

# Cypher that keeps a number or a boolean, and converts a list to null and any other value to text.
SCALAR_TEMPLATE = "CASE WHEN {0} IS :: INTEGER | FLOAT | BOOLEAN THEN {0} ELSE toStringOrNull({0}) END"
MAX_INDIVIDUAL_PROPERTIES = 8  # more properties than this are read together, as a map
USER_COLUMN_PREFIX = "."  # prevents a name collision with a built-in column such as `internal` or `source`


class TransactionGroup(NamedTuple):
    """A chunk's transactions that agree in relationship type, state, and the presence of an amount and a time."""

    row_count: int
    relationship: str
    state: int  # READABLE, UNCOMMITTED, UNREADABLE or NOT_TRANSACTION, from `database.mapping`
    has_no_amount: bool
    has_no_time: bool
    sources: list[int]
    targets: list[int]
    amounts: list[float]
    times: list[int]
    property_columns: Sequence[list[Any]]

    @classmethod
    def from_record(cls, record: Sequence[Any]) -> Self:
        """Build a group from a query `record`: the fields before `property_columns`, then one list per property."""
        fixed_field_count = len(cls._fields) - 1
        return cls._make([*record[:fixed_field_count], record[fixed_field_count:]])


def read_node_chunk(database: Database, mapping: GraphMapping, chunk: IdChunk) -> tuple[pa.Table, int]:
    """Return a table (internal, id, type, attributes) of the mapped nodes in `chunk`, and its total node count."""
    [(names,)] = chunk.run_query(
        database,
        f"""MATCH (n) WHERE id(n) IN range($first, $last) WITH CASE WHEN {mapping.node_filter} THEN keys(n) END AS keys
        WITH DISTINCT keys UNWIND keys AS key WITH DISTINCT key WHERE NOT key IN $hidden RETURN collect(key)""",
        hidden=list(mapping.reserved_properties),
    )
    value_list = "null"
    if names:
        scalar = SCALAR_TEMPLATE.format("own[key]")
        # This Cypher lists a node's values in the order of `names`. The outer comprehension only binds `own`.
        value_list = f"[own IN [{_build_property_source('n', names)}] | [key IN $names | {scalar}]][0]"
    table, rows, node_count = read_nodes(database, mapping, mapping.node_filter, chunk, value_list, names=names)
    for name, column in zip(names, zip(*rows, strict=True), strict=False):
        column_name = f"{name}_column" if name in ("id", "type") else name
        table = table.append_column(USER_COLUMN_PREFIX + column_name, _to_arrow_array(column))
    return table.combine_chunks(), node_count


def read_transaction_chunk(
    database: Database,
    mapping: GraphMapping,
    projection: TransactionProjection,
    property_names: Sequence[str],
    pending_load_ids: list[int],
    chunk: IdChunk,
) -> tuple[pa.Table, int]:
    """Return the transactions in `chunk`, and the count of all its relationships (or nodes, if payments are nodes).

    Each record batch of the table has one relationship type (`name`) and one `state`. Its other columns are `source`
    and `target` (internal ids), `amount`, `time` (milliseconds since 1970) and the `property_names`.
    """
    parameters = {"pending": pending_load_ids, "given": mapping.given_names}
    if projection.item_type == "transactions":
        match = f"{chunk.relationship_match} {projection.text}"
    else:
        match = f"MATCH (r) WHERE id(r) IN range($first, $last) {projection.text}"
    if len(property_names) > MAX_INDIVIDUAL_PROPERTIES:  # a column pattern also selects properties that only nodes have
        key_query = f"{match} WITH DISTINCT keys(r) AS keys UNWIND keys AS key RETURN DISTINCT key"
        present_names = {key for (key,) in chunk.run_query(database, key_query, **parameters)}
        property_names = [name for name in property_names if name in present_names]
    # collect() drops nulls, so each group has all its amounts or none, and NaN stands for any other missing value.
    scalars = [SCALAR_TEMPLATE.format(f"own.{quote_identifier(name)}") for name in property_names]
    property_lists = "".join(
        f", collect(CASE WHEN state <> {NOT_TRANSACTION} THEN coalesce({scalar}, NaN) END)" for scalar in scalars
    )
    records = chunk.run_query(
        database,
        f"""{match} WITH *, {_build_property_source("r", property_names)} AS own
        RETURN count(*), name, state, amount IS NULL, time IS NULL,
        collect(s), collect(t), collect(amount), collect(time){property_lists}""",
        **parameters,
    )
    all_groups = [TransactionGroup.from_record(tuple(record)) for record in records]
    groups = [group for group in all_groups if group.state != NOT_TRANSACTION]
    groups.sort(key=lambda group: (group.relationship, group.state, group.has_no_amount, group.has_no_time))
    return _build_transaction_table(groups, property_names), sum(group.row_count for group in all_groups)


def select_user_columns(table: pa.Table) -> pa.Table:
    """Return the columns of a chunk's table that hold the user's properties, under their original names."""
    names = [name for name in table.schema.names if name.startswith(USER_COLUMN_PREFIX)]
    if not names:
        return table.select([])
    return table.select(names).rename_columns([name.removeprefix(USER_COLUMN_PREFIX) for name in names])


def _build_transaction_table(groups: Sequence[TransactionGroup], property_names: Sequence[str]) -> pa.Table:
    if not groups:
        return pa.table({})
    relationships = pa.array([group.relationship for group in groups], pa.string())
    # Each property is converted for all groups at once, so that it has one type in all batches.
    properties = {
        name: _to_arrow_array([value for group in groups for value in group.property_columns[index]])
        for index, name in enumerate(property_names)
    }
    batches = []
    offset = 0
    for index, group in enumerate(groups):
        row_count = group.row_count
        columns = {
            "name": pa.DictionaryArray.from_arrays(np.full(row_count, index, np.int16), relationships),
            "state": np.full(row_count, group.state, np.int8),
            "source": np.array(group.sources, np.int64),
            "target": np.array(group.targets, np.int64),
            "amount": np.full(row_count, np.nan) if group.has_no_amount else np.array(group.amounts, np.float64),
            "time": np.full(row_count, NO_TIME) if group.has_no_time else np.array(group.times, np.int64),
        }
        for name, values in properties.items():
            columns[USER_COLUMN_PREFIX + name] = values.slice(offset, row_count)
        batches.append(pa.record_batch(columns))
        offset += row_count
    return pa.Table.from_batches(batches)


def _build_property_source(variable: str, names: Sequence[str]) -> str:
    """Return Cypher for `variable` or, for many `names`, its property map: each direct lookup scans all properties."""
    return f"properties({variable})" if len(names) > MAX_INDIVIDUAL_PROPERTIES else variable


def _to_arrow_array(values: Sequence[Any]) -> pa.Array:
    """Return `values` as an Arrow array. NaN becomes null, and a mix of numbers and text becomes text."""
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return pa.array([None if value is None or value != value else str(value) for value in values], pa.string())
