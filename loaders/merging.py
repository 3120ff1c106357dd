"""Merge rows that describe the same node or the same transaction."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.errors import InputError
from graphsage_dist.graph.arrow_tables import concat_with_promotion
from graphsage_dist.graph.columns import TRANSACTION_ID_COLUMN


def merge_attributes(tables: Iterable[pa.Table]) -> pa.Table:
    """Combine tables of node attributes into one table with one row for each node.

    Rows of the same node may repeat values or fill each other's nulls. Conflicting values raise `InputError`.
    """
    nonempty_tables = [table for table in tables if len(table)]
    if not nonempty_tables:
        raise InputError("The table of node attributes has no rows. Check data.nodes and data.node_tables.")
    combined = concat_with_promotion(nonempty_tables)
    key_columns = [name for name in ("id", "type") if name in combined.schema.names]
    if "type" in key_columns and combined["type"].null_count:
        raise InputError("Some tables of attributes give a node type, so all must. Set data.node_tables.NAME.type.")
    return merge_rows(combined, key_columns, error_prefix="The attributes give")


def merge_rows(table: pa.Table, key_columns: list[str], error_prefix: str) -> pa.Table:
    """Return one row for each distinct value of `key_columns`, with the non-null values of all its rows.

    Conflicting values raise an `InputError` whose message starts with `error_prefix`, such as "a.csv gives".
    """
    distinct_keys = table.select(key_columns).group_by(key_columns).aggregate([])
    if len(distinct_keys) == len(table):
        return table

    # Arrow parses a column's name as a field path, so the aggregation uses indices as names.
    value_columns = [name for name in table.schema.names if name not in key_columns]
    aliases = [str(index) for index in range(len(value_columns))]
    aliased = table.select([*key_columns, *value_columns]).rename_columns([*key_columns, *aliases])
    ranges = aliased.group_by(key_columns, use_threads=False).aggregate([(alias, "min_max") for alias in aliases])

    id_column = "id" if "id" in key_columns else TRANSACTION_ID_COLUMN
    columns = {name: ranges[name] for name in key_columns}
    for name, alias in zip(value_columns, aliases, strict=True):
        minimum, maximum = ranges[f"{alias}_min_max"].flatten()
        conflicting_ids = ranges[id_column].filter(pc.not_equal(minimum, maximum))
        if len(conflicting_ids):
            first_id = conflicting_ids[0].as_py()
            raise InputError(f"{error_prefix} the id {first_id!r} differing rows, in {name!r}. Keep one.")
        columns[name] = minimum
    return pa.table(columns)
