"""Write fraud and drift scores to the graph. Each property NAME gets a NAME_version that says what produced it."""

from collections.abc import Collection

import pyarrow as pa

from graphsage_dist.database.connection import Database, quote_identifier
from graphsage_dist.database.metadata import GraphMetadata, record_score_property
from graphsage_dist.errors import InputError
from graphsage_dist.graph.arrow_tables import iter_groups
from graphsage_dist.graph.columns import EDGE_TYPE_COLUMNS, TRANSACTION_ID_COLUMN
from graphsage_dist.utils.logging import create_progress_bar

BATCH_ROW_COUNT = 10_000
MAX_IDS_PER_SCAN = 1_000_000


def check_properties_available(database: Database, properties: Collection[str], setting: str) -> None:
    """Raise InputError if writing `properties` would overwrite user data. `setting` is the key that names them."""
    metadata = GraphMetadata.read(database)
    for name in properties:
        is_in_use = name in metadata.property_names or f"{name}_version" in metadata.property_names
        if is_in_use and name not in metadata.score_names:
            raise InputError(f"The graph has or had a property {name!r} of its own. Choose another with {setting}.")


def list_drift_properties(database: Database) -> list[str]:
    """Return the properties that `drift` has written, under any `drift.property`.

    The metadata lists all score properties. Those of `drift` are the pairs PREFIX_score and PREFIX_shift.
    """
    recorded_names = GraphMetadata.read(database).score_names
    drift_names = []
    for name in recorded_names:
        score_name = name.removesuffix("_shift") + "_score"
        if name.endswith("_shift") and score_name in recorded_names:
            drift_names += [score_name, name]
    return drift_names


def write_scores(database: Database, alerts: pa.Table, column_by_property: dict[str, str], version: str) -> int:
    """Write columns of `alerts`, one of which is `score`, and return the number of nodes or relationships updated.

    Rows with an edge type are payments, matched by `source`, `target` and `transaction_id`, or without an id by `time`
    and `amount`. Other rows are nodes, with a `type` and an `id`. Call `check_properties_available` first.
    """
    assignments = []
    for name, column in column_by_property.items():
        record_score_property(database, name)
        assignments.append(
            f"x.{quote_identifier(name)} = ${column}[i], x.{quote_identifier(f'{name}_version')} = $version"
        )
    set_clause = f"SET {', '.join(assignments)} RETURN count(DISTINCT x)"
    is_node_table = not set(EDGE_TYPE_COLUMNS) <= set(alerts.schema.names)
    type_columns = ["type"] if is_node_table else EDGE_TYPE_COLUMNS
    written_count = 0
    with create_progress_bar("scores", len(alerts), "rows") as progress:
        for types, rows in iter_groups(alerts, type_columns):
            if is_node_table:
                match = f"MATCH (x:{quote_identifier(types['type'])} {{id: $id[i]}})"
            else:
                source, relationship, target = map(quote_identifier, types.values())
                rows = rows.set_column(rows.schema.get_field_index("time"), "time", rows["time"].cast(pa.int64()))
                condition = "x.timestamp.epochMillis = $time[i] AND coalesce(x.amount = $amount[i], true)"
                if TRANSACTION_ID_COLUMN in rows.schema.names:
                    condition = f"""CASE WHEN $transaction_id[i] IS NULL THEN x.transaction_id IS NULL AND {condition}
                    ELSE toString(x.transaction_id) = toString($transaction_id[i]) END"""
                match = f"""MATCH (s:{source} {{id: $source[i]}}) MATCH (t:{target} {{id: $target[i]}}) WITH i, s, t
                MATCH (s)-[x:{relationship}]->(t) WHERE {condition}"""
            cypher = f"UNWIND range(0, size($score) - 1) AS i {match} {set_clause}"
            for batch in rows.drop_columns(type_columns).to_batches(BATCH_ROW_COUNT):
                used_columns = {name: batch[name].to_pylist() for name in batch.schema.names if f"${name}[" in cypher}
                written_count += database.query(cypher, **used_columns, version=version)[0][0]
                progress.update(len(batch))
            if is_node_table:
                for name in column_by_property:  # such as of an account that is now a known fraud
                    _remove_scores(database, f"(x:{quote_identifier(types['type'])})", name, version)
    return written_count


def replace_fraud_scores(database: Database, alerts: pa.Table, score_property: str | None, study_name: str) -> int:
    """Write the `score` of `alerts` unless `score_property` is None, and return the number of scores written.

    Then remove all fraud scores of other studies or under other properties, from all payments and nodes.
    """
    earlier_properties = set(GraphMetadata.read(database).score_names) - set(list_drift_properties(database))
    written_count = write_scores(database, alerts, {score_property: "score"}, study_name) if score_property else 0
    for name in sorted(earlier_properties):
        for pattern in ("(x:Entity)", "()-[x]->()"):
            _remove_scores(database, pattern, name, study_name if name == score_property else "")
    return written_count


def _remove_scores(database: Database, pattern: str, name: str, kept_version: str) -> None:
    """Remove the score `name` from each `x` of the Cypher `pattern` unless it has `kept_version`, in batches."""
    score_property = f"x.{quote_identifier(name)}"
    version_property = f"x.{quote_identifier(f'{name}_version')}"
    is_outdated = f"{version_property} <> $version"
    while True:
        [(ids,)] = database.query(
            f"MATCH {pattern} WHERE {is_outdated} WITH x LIMIT {MAX_IDS_PER_SCAN} RETURN collect(id(x))",
            version=kept_version,
        )
        for start in range(0, len(ids), BATCH_ROW_COUNT):
            database.query(
                f"UNWIND $ids AS i MATCH {pattern} WHERE id(x) = i AND {is_outdated} "
                f"REMOVE {score_property}, {version_property}",
                ids=ids[start : start + BATCH_ROW_COUNT],
                version=kept_version,
            )
        if len(ids) < MAX_IDS_PER_SCAN:
            return
