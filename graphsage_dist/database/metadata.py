"""The graph's metadata: its property names, which of them are training labels or scores, and its format version.

Each fact is stored as a property key with a prefix, such as `_label:is_fraud`, that no node or relationship uses. That
adds no node, and every workspace sees it.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

from graphsage_dist.database.connection import Database, QueryFunction
from graphsage_dist.errors import InputError
from graphsage_dist.ingest.reserved_names import UNLOADED_PROPERTY
from graphsage_dist.source import LEDGER_PROPERTIES

NODE_LABEL_PREFIX = "_node_label:"
TRANSACTION_LABEL_PREFIX = "_label:"
SCORE_PREFIX = "_score:"
FORMAT_PREFIX = "_format:"
METADATA_PREFIXES = (NODE_LABEL_PREFIX, TRANSACTION_LABEL_PREFIX, SCORE_PREFIX, FORMAT_PREFIX)
GRAPH_FORMAT_VERSION = 3  # the first with a load ledger
BOOKKEEPING_PROPERTIES = (*LEDGER_PROPERTIES, UNLOADED_PROPERTY)


class GraphMetadata(NamedTuple):
    """Sorted lists of property names. A label here is a training target such as `is_fraud`, not a Neo4j label."""

    property_names: list[str]  # of nodes or of relationships, now or at any earlier time
    node_labels: list[str]
    transaction_labels: list[str]
    score_names: list[str]  # the properties that `fraud` and `drift` wrote; snapshots omit them

    @property
    def score_properties(self) -> list[str]:
        """The property of each score, and the property that has its version."""
        return [name + suffix for name in self.score_names for suffix in ("", "_version")]

    @classmethod
    def read(cls, database: Database) -> Self:
        """Read the metadata, or raise InputError if the graph has a newer format than this release."""
        return cls.from_query(database.query)

    @classmethod
    def from_query(cls, query: QueryFunction) -> Self:
        """Like `read`, but through `query`, which may belong to an open transaction."""
        keys = sorted(key for (key,) in query("CALL db.propertyKeys()"))

        def list_suffixes(prefix: str) -> list[str]:
            return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]

        version = max((int(suffix) for suffix in list_suffixes(FORMAT_PREFIX) if suffix.isdecimal()), default=1)
        if version > GRAPH_FORMAT_VERSION:
            raise InputError(
                f"The graph in Neo4j has format {version}, and this release reads {GRAPH_FORMAT_VERSION}. "
                "Upgrade graphsage-dist."
            )
        return cls(
            [key for key in keys if not key.startswith(METADATA_PREFIXES)],
            list_suffixes(NODE_LABEL_PREFIX),
            list_suffixes(TRANSACTION_LABEL_PREFIX),
            list_suffixes(SCORE_PREFIX),
        )


def record_format(database: Database) -> None:
    """Record that the graph has this release's format version."""
    _create_property_key(database, f"{FORMAT_PREFIX}{GRAPH_FORMAT_VERSION}")


def record_score_property(database: Database, name: str) -> None:
    """Record that the property `name` holds a score."""
    _create_property_key(database, SCORE_PREFIX + name)


def record_labels(database: Database, node_labels: Sequence[str], transaction_labels: Sequence[str]) -> None:
    """Record that these properties of nodes and of transactions are training labels."""
    for name in node_labels:
        _create_property_key(database, NODE_LABEL_PREFIX + name)
    for name in transaction_labels:
        _create_property_key(database, TRANSACTION_LABEL_PREFIX + name)


def _create_property_key(database: Database, key: str) -> None:
    database.query("CALL db.createProperty($key)", key=key)
