"""Group Arrow tables, and combine those whose schemas differ."""

from collections.abc import Iterator, Sequence

import pyarrow as pa


def iter_groups(table: pa.Table, keys: list[str]) -> Iterator[tuple[dict[str, str], pa.Table]]:
    """Yield each distinct combination of values in the columns `keys`, with the rows of `table` that have it."""
    indexed_keys = table.select(keys).append_column("row", pa.arange(0, len(table)))
    groups = indexed_keys.group_by(keys, use_threads=False).aggregate([("row", "list")])
    for key_values, row_indices in zip(groups.select(keys).to_pylist(), groups["row_list"], strict=True):
        yield key_values, table.take(row_indices.values)


def unify_schemas(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Return a schema with every column of `schemas`, except those that have only the null type.

    A column that is int64 in some schemas and float64 in the others becomes float64. Any other mixture becomes string.
    """
    types_by_name: dict[str, set[pa.DataType]] = {}
    for schema in schemas:
        for field in schema:
            if field.type != pa.null():
                types_by_name.setdefault(field.name, set()).add(field.type)
    return pa.schema((name, _promote_types(types)) for name, types in types_by_name.items())


def cast_to_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return `table` with exactly the columns and types of `schema`. A column that it lacks is filled with nulls."""
    present_names = set(table.schema.names)
    columns = []
    for field in schema:
        if field.name in present_names:
            columns.append(table[field.name].cast(field.type, safe=False))
        else:
            columns.append(pa.nulls(len(table), field.type))
    return pa.table(columns, schema=schema)


def concat_with_promotion(tables: Sequence[pa.Table]) -> pa.Table:
    """Return the rows of all `tables` as one table, whose schema is that of `unify_schemas`."""
    schema = unify_schemas([table.schema for table in tables])
    return pa.concat_tables(cast_to_schema(table, schema) for table in tables)


def _promote_types(types: set[pa.DataType]) -> pa.DataType:
    if len(types) == 1:
        return next(iter(types))
    if types == {pa.int64(), pa.float64()}:
        return pa.float64()
    return pa.string()
