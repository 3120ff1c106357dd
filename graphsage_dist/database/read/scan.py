"""Scan all nodes or all relationships in chunks, which are ranges of Neo4j's internal ids, several at a time.

An `item_type` is "nodes", or "transactions" for relationships.
"""

import math
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

import pyarrow as pa

from graphsage_dist.database.connection import Database
from graphsage_dist.database.mapping import GraphMapping
from graphsage_dist.errors import Failure
from graphsage_dist.utils.logging import create_progress_bar
from graphsage_dist.utils.threads import map_with_prefetch

IDS_PER_CHUNK = 100_000
CONNECTION_COUNT = 3
MAX_IDS_PER_RELATIONSHIP = 10  # above this ratio of ids to relationships, enumerating the ids is too slow
PATTERN_BY_ITEM_TYPE = {"nodes": "(n)", "transactions": "()-[n]->()"}


class GraphChangedError(Failure):
    """Another client changed the graph during an operation that needs a consistent view of it."""

    def __str__(self) -> str:
        return "The graph changed while it was being read. Run the command again when nothing else is writing to it."


class IdChunk(NamedTuple):
    """IDS_PER_CHUNK consecutive internal ids.

    If `min_relationship_id` is set, these are node ids, and the chunk is their outgoing relationships with id >= it.
    """

    first_id: int
    min_relationship_id: int | None = None

    @property
    def relationship_match(self) -> str:
        """Cypher that matches the chunk's relationships `r`, from `s` to `t`."""
        if self.min_relationship_id is None:
            return "MATCH (s)-[r]->(t) WHERE id(r) IN range($first, $last)"
        return "MATCH (s)-[r]->(t) WHERE id(s) IN range($first, $last) AND id(r) >= $unread"

    def run_query(self, database: Database, text: str, **parameters: Any) -> list[Any]:
        """Run the Cypher `text`, with the id range in $first and $last, and `min_relationship_id` in $unread."""
        bounds = {"first": self.first_id, "last": self.first_id + IDS_PER_CHUNK - 1, "unread": self.min_relationship_id}
        return database.query(text, **bounds, **parameters)

    def is_full(self, item_count: int) -> bool:
        """Return whether every id is in use, so that no new item can fall in this chunk."""
        return self.min_relationship_id is None and item_count == IDS_PER_CHUNK


def read_nodes(
    database: Database, mapping: GraphMapping, condition: str, chunk: IdChunk, value: str, **parameters: Any
) -> tuple[pa.Table, list[Any], int]:
    """Read the chunk's nodes `n` that meet the Cypher `condition`.

    Return their table (internal id, id, type), each node's result of the Cypher expression `value`, and the chunk's
    unfiltered node count. No id, type or value may be null: collect() drops nulls, which would misalign the lists.
    """
    text = f"""MATCH (n) WHERE id(n) IN range($first, $last) WITH CASE WHEN {condition} THEN n END AS n
    RETURN count(*), collect(id(n)), collect({mapping.node_id}), collect({mapping.node_type}),
        collect(CASE WHEN n IS NOT NULL THEN {value} END)"""
    [record] = chunk.run_query(database, text, given=mapping.given_names, **parameters)
    node_count, internal_ids, ids, types, values = record
    columns = [pa.array(internal_ids, pa.int64()), pa.array(ids, pa.string()), pa.array(types, pa.string())]
    return pa.table(columns, ["internal", "id", "type"]), values, node_count


def scan_chunks[T](database: Database, item_type: str, read_chunk: Callable[[IdChunk], tuple[T, int]]) -> list[T]:
    """Call `read_chunk`, which returns (result, item count), on chunks that cover all items, and return the results.

    Raise GraphChangedError if the item counts do not add up to the total that Neo4j reported before the scan.
    """
    total_count = database.query(f"MATCH {PATTERN_BY_ITEM_TYPE[item_type]} RETURN count(n)")[0][0]
    read_count = 0
    results = []

    def read_chunks(first_ids: range, min_relationship_id: int | None = None) -> None:
        nonlocal read_count
        required_first_ids = takewhile(lambda _: read_count < total_count, first_ids)
        chunks: Iterator[IdChunk] = (IdChunk(first_id, min_relationship_id) for first_id in required_first_ids)
        for result, item_count in map_with_prefetch(read_chunk, chunks, CONNECTION_COUNT):
            read_count += item_count
            results.append(result)
            progress.update(item_count)

    with create_progress_bar("read", total_count, item_type) as progress:
        estimated_id_count = total_count + total_count // 8  # ids usually have a few gaps
        estimated_bound = math.ceil(estimated_id_count / IDS_PER_CHUNK) * IDS_PER_CHUNK
        read_chunks(range(0, estimated_bound, IDS_PER_CHUNK))
        if read_count < total_count:  # Neo4j Enterprise's block format leaves very large gaps
            id_bound = _read_id_bound(database, item_type)
            if item_type == "transactions" and id_bound > MAX_IDS_PER_RELATIONSHIP * (total_count + IDS_PER_CHUNK):
                # Find the remaining relationships through their source nodes.
                node_id_bound = _read_id_bound(database, "nodes")
                read_chunks(range(0, node_id_bound, IDS_PER_CHUNK), min_relationship_id=estimated_bound)
            else:
                read_chunks(range(estimated_bound, id_bound, IDS_PER_CHUNK))
    if read_count != total_count:
        raise GraphChangedError
    return results


def _read_id_bound(database: Database, item_type: str) -> int:
    """Return the largest internal id plus one."""
    return database.query(f"MATCH {PATTERN_BY_ITEM_TYPE[item_type]} RETURN coalesce(max(id(n)), 0) + 1")[0][0]
