"""Reject the names and ids that Neo4j cannot store, or that the product reserves."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.errors import InputError
from graphsage_dist.ingest.reserved_names import RESERVED_ATTRIBUTES, RESERVED_TYPES
from graphsage_dist.ingest.statistics import SourceStatistics

MAX_ID_BYTES = 4000  # Neo4j indexes keys of up to about 8,000 bytes
MAX_NAME_LENGTH = 200
MAX_NODE_TYPES = 100
MAX_EDGE_TYPES = 1000


def check_types(statistics: SourceStatistics) -> None:
    """Raise InputError if the source has too many node or edge types, or an invalid name for one."""
    node_types = {name for source, _, target in statistics.edge_type_counts for name in (source, target)}
    if len(statistics.edge_type_counts) > MAX_EDGE_TYPES or len(node_types) > MAX_NODE_TYPES:
        raise InputError(
            f"The data has more than {MAX_NODE_TYPES} node types or {MAX_EDGE_TYPES} edge types. "
            "Check data.columns.source_type, data.columns.target_type and data.columns.relationship."
        )
    check_names("node type", sorted(node_types), RESERVED_TYPES)
    check_names("relationship", [name for _, name, _ in statistics.edge_type_counts], ())


def check_names(category: str, names: list[str], reserved_names: tuple[str, ...]) -> None:
    """Raise InputError for a reserved, empty, too long or unprintable name. `category` is, for example, "node type"."""
    for name in names:
        if name in reserved_names:
            raise InputError(f"The {category} name {name!r} is reserved. Rename it.")
        if not 0 < len(name) <= MAX_NAME_LENGTH or re.search(r"[\x00-\x1f]", name):
            raise InputError(f"The {category} name {name[:50]!r} must be 1 to {MAX_NAME_LENGTH} printable characters.")


def check_id_lengths(ids: pa.ChunkedArray) -> None:
    """Raise InputError if one of the `ids` is too long for a Neo4j index."""
    if ids.type != pa.string():
        return
    long_ids = ids.filter(pc.greater(pc.binary_length(ids), MAX_ID_BYTES))
    if len(long_ids):
        raise InputError(f"The id that starts {long_ids[0].as_py()[:50]!r} is longer than {MAX_ID_BYTES} bytes.")


def check_nodes(nodes: pa.Table, attributes: pa.Table | None) -> None:
    """Raise InputError for an invalid id or attribute name, or for an attribute row that matches several nodes."""
    check_id_lengths(nodes["id"])
    if attributes is None:
        return
    check_names("attribute", attributes.schema.names, RESERVED_ATTRIBUTES)
    if "type" not in attributes.schema.names:
        counts = pc.value_counts(nodes["id"].filter(pc.is_in(nodes["id"], attributes["id"])))
        shared_ids = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        if len(shared_ids):
            raise build_shared_id_error(shared_ids[0].as_py())


def build_shared_id_error(node_id: str) -> InputError:
    """Return the error for an attribute row without a type, whose `node_id` matches several nodes."""
    return InputError(
        f"Nodes of several types have the id {node_id!r}, so no attribute was set. Give data.nodes a `type` column."
    )
