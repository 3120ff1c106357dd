"""Prepare a database for a load: its constraints, indexes, Neo4j labels and property keys."""

import pyarrow.compute as pc

from graphsage_dist.database.connection import Database, quote_identifier
from graphsage_dist.database.metadata import BOOKKEEPING_PROPERTIES, record_format, record_labels
from graphsage_dist.database.write.embeddings import precreate_publish_tokens
from graphsage_dist.errors import InputError
from graphsage_dist.graph.columns import is_label
from graphsage_dist.ingest.loads import StagedSource
from graphsage_dist.ingest.records import LOAD_PROPERTIES
from graphsage_dist.ingest.reserved_names import LOAD_LABEL, UNFINISHED_LABEL
from graphsage_dist.utils.logging import log


def check_node_labels(database: Database, staging: StagedSource) -> None:
    """Raise InputError if a staged node type is also the Neo4j label of nodes that `ingest` did not create."""
    for name in _list_node_types(staging):
        if database.query(f"MATCH (n:{quote_identifier(name)}) WHERE NOT n:Entity RETURN 1 LIMIT 1"):
            raise InputError(f"The database has nodes of its own labelled {name!r}. Give the node type another name.")


def prepare_schema(database: Database, staging: StagedSource) -> None:
    """Create the indexes, constraints and property keys for `staging`, and record which columns are training labels."""
    node_types = _list_node_types(staging)
    if not staging.is_imported:
        _warn_of_new_types(database, node_types)
    database.query("CREATE INDEX IF NOT EXISTS FOR (n:Entity) ON n.id")
    for name in node_types:
        database.query(f"CREATE CONSTRAINT IF NOT EXISTS FOR (n:{quote_identifier(name)}) REQUIRE n.id IS UNIQUE")
    database.query(f"CREATE CONSTRAINT IF NOT EXISTS FOR (record:{LOAD_LABEL}) REQUIRE record.load IS UNIQUE")
    # Neo4j commits each new label or key separately, which `ReadCache` would mistake for a write by another client.
    database.query("CALL db.createLabel($label)", label=UNFINISHED_LABEL)
    names = [*LOAD_PROPERTIES, *BOOKKEEPING_PROPERTIES]
    database.query("UNWIND $names AS name CALL db.createProperty(name) FINISH", names=names)
    precreate_publish_tokens(database)
    record_format(database)
    labels = staging.reading.labels
    attribute_labels = [name for name in staging.attribute_names if is_label(name, labels, include_default=False)]
    column_labels = [name for name in staging.column_names if is_label(name, labels, include_default=False)]
    record_labels(database, attribute_labels, column_labels)
    database.query("CALL db.awaitIndexes(86400)")


def _list_node_types(staging: StagedSource) -> list[str]:
    return pc.unique(staging.statistics.get_nodes()["type"]).to_pylist()


def _warn_of_new_types(database: Database, node_types: list[str]) -> None:
    """Warn of a new node type: a forgotten data.source_type or data.target_type would store existing nodes twice."""

    def has_type(name: str) -> bool:
        cypher = f"MATCH (n:{quote_identifier(name)}) WITH n LIMIT 1 WHERE n.type = $name RETURN 1"
        return bool(database.query(cypher, name=name))

    if new_types := [name for name in node_types if not has_type(name)]:
        old_types = [name for (name,) in database.query("CALL db.labels()") if has_type(name)]
        advice = "If these are the same nodes, `unload` this data and give it data.source_type and data.target_type."
        if old_types:
            log.warning(
                "  new node types: %s. The graph has %s. %s", ", ".join(new_types), ", ".join(old_types), advice
            )
