"""Create the graph's nodes, set their attributes, and delete those that have lost all their relationships."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.database.connection import Database, QueryFunction, quote_identifier
from graphsage_dist.database.metadata import GraphMetadata
from graphsage_dist.database.read.cache import ReadCache
from graphsage_dist.ingest.reserved_names import UNLOADED_PROPERTY
from graphsage_dist.ingest.validation import build_shared_id_error
from graphsage_dist.source import NODE_KEY_COLUMNS
from graphsage_dist.utils.arrays import iter_chunk_slices
from graphsage_dist.utils.logging import create_progress_bar, log

NODES_PER_TRANSACTION = 12_000
ATTRIBUTE_CELLS_PER_TRANSACTION = 500_000
ROW_OVERHEAD_CELLS = 10  # the fixed cost of a row, counted in values


def merge_nodes(query: QueryFunction, nodes: pa.Table) -> np.ndarray:
    """Return Neo4j's internal id for each (type, id), creating the nodes that are missing."""
    internal_ids = np.empty(len(nodes), np.int64)
    for name in pc.unique(nodes["type"]).to_pylist():
        indices = np.flatnonzero(pc.equal(nodes["type"], name).to_numpy())
        indices = indices[pc.sort_indices(nodes["id"].take(indices)).to_numpy()]  # in Neo4j's index order
        [(internal_ids[indices],)] = query(
            f"""UNWIND $ids AS id MERGE (n:{quote_identifier(name)} {{id: id}}) ON CREATE SET n:Entity, n.type = $type
            RETURN collect(id(n))""",
            ids=nodes["id"].take(indices).to_pylist(),
            type=name,
        )
    return internal_ids


def check_attribute_ids(database: Database, attributes: pa.Table) -> None:
    """Raise InputError if the table has no `type` column, and one of its ids belongs to several nodes."""
    if "type" in attributes.schema.names:
        return
    for row_slice in iter_chunk_slices(len(attributes), 10 * NODES_PER_TRANSACTION):
        duplicates = database.query(
            "UNWIND $ids AS id MATCH (n:Entity {id: id}) WITH id, count(n) AS nodes WHERE nodes > 1 RETURN id LIMIT 1",
            ids=attributes["id"][row_slice].to_pylist(),
        )
        if duplicates:
            [(shared_id,)] = duplicates
            raise build_shared_id_error(shared_id)


@dataclass(frozen=True)
class AttributeUpdate:
    """A checked table of node attributes that is still to be written."""

    table: pa.Table
    creates_nodes: bool  # whether a row makes a node even if it has no transaction
    example_ids: pa.ChunkedArray  # node ids from the transactions, shown in the warning if no row matches

    def write(self, database: Database, read_cache: ReadCache) -> None:
        """Set the attributes on the matching nodes. An empty cell leaves a stored value as it is."""
        read_cache.invalidate("nodes")
        names = [name for name in self.table.schema.names if name not in NODE_KEY_COLUMNS]
        values = [
            f"{quote_identifier(name)}: coalesce($values[{index}][i], n.{quote_identifier(name)})"
            for index, name in enumerate(names)
        ]
        if self.creates_nodes:
            values.append(f"{UNLOADED_PROPERTY}: null")
            for row_slice in iter_chunk_slices(len(self.table), NODES_PER_TRANSACTION):
                database.run_transaction(partial(merge_nodes, nodes=self.table[row_slice]))
        matched_count = 0
        with create_progress_bar("attributes", len(self.table), "nodes") as progress:
            for rows in self.table.to_batches(ATTRIBUTE_CELLS_PER_TRANSACTION // (ROW_OVERHEAD_CELLS + len(names))):
                matched_count += database.query(
                    f"""UNWIND range(0, size($ids) - 1) AS i MATCH (n:Entity {{id: $ids[i]}}) USING INDEX n:Entity(id)
                    WHERE $types IS NULL OR n.type = $types[i] SET n += {{{", ".join(values)}}} RETURN count(n)""",
                    ids=rows["id"].to_pylist(),
                    types=rows["type"].to_pylist() if "type" in rows.schema.names else None,
                    values=[rows[name].to_pylist() for name in names],
                )[0][0]
                progress.update(len(rows))
        log_attribute_matches(self.table, matched_count, self.example_ids)


def log_attribute_matches(attributes: pa.Table, matched_count: int, node_ids: pa.ChunkedArray) -> None:
    """Log how many nodes got attributes. If none did, show ids of `attributes` next to the graph's `node_ids`."""
    unmatched_count = max(len(attributes) - matched_count, 0)
    log.info("  set attributes on %s nodes; %s rows match none", f"{matched_count:,}", f"{unmatched_count:,}")
    if unmatched_count and not matched_count:
        comparison = f", and the transactions' like {node_ids[:3].to_pylist()}" if len(node_ids) else ""
        examples = attributes["id"][:3].to_pylist()
        log.warning("  Ids and types are matched exactly. The attributes' ids are like %s%s.", examples, comparison)


def delete_isolated_nodes(query: QueryFunction, internal_ids: Iterable[int]) -> int:
    """Delete those of the nodes that have no relationship, and return their number.

    A node with user attributes or extra Neo4j labels is kept, in case its payments are loaded again. It loses its
    embedding and scores, and gets UNLOADED_PROPERTY, which excludes it from snapshots while it is isolated.
    """
    ids = sorted(set(internal_ids))
    if not ids:
        return 0
    result_properties = ["embedding", "embedding_version", *GraphMetadata.from_query(query).score_properties]
    match = "UNWIND $ids AS i MATCH (n:Entity) WHERE id(n) = i AND NOT EXISTS { (n)--() }"
    [(deleted_count,)] = query(
        f"{match} AND size(labels(n)) <= 2 AND all(key IN keys(n) WHERE key IN $own) DELETE n RETURN count(*)",
        ids=ids,
        own=[*NODE_KEY_COLUMNS, UNLOADED_PROPERTY, *result_properties],
    )
    query(
        f"{match} SET n += $properties",
        ids=ids,
        properties=dict.fromkeys(result_properties) | {UNLOADED_PROPERTY: True},
    )
    return deleted_count
