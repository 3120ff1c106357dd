"""Read the transactions of some nodes from Neo4j with one query, for serving."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from neo4j import Query
from neo4j.exceptions import DriverError, Neo4jError

from graphsage_dist.database.connection import Commit, Database, quote_identifier
from graphsage_dist.database.read.chunk_reader import SCALAR_TEMPLATE
from graphsage_dist.errors import Failure
from graphsage_dist.graph.schema import NodeKey, Transaction

TIMEOUT_SECONDS = 10
MIN_HUB_DEGREE = 100
MAX_CACHED_HUBS = 10_000
COMMIT_CHECK_DEGREE = 3000  # scanning this many relationships takes about as long as reading the latest commit


class NodeTransactions(NamedTuple):
    """A node's transactions, and the latest commit before they were read, if it is known."""

    commit: Commit | None
    degree: int  # the number of relationships that Neo4j scanned
    transactions: list[Transaction]


class NeighborReader:
    """Reads nodes' transactions. A hub (high-degree node) is slow to scan, so it is cached until the next commit."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._hub_cache: dict[Hashable, NodeTransactions] = {}

    def __call__(
        self, after_times: Mapping[NodeKey, int | None], columns: Sequence[str]
    ) -> dict[NodeKey, list[Transaction]]:
        """Return the transactions of each node (type, id) in `after_times`, with the properties in `columns`.

        If a node has a time, in milliseconds since 1970, only later and undated ones are returned. A failed read is not
        retried, so that the request fails fast.
        """
        keys = {node: (node, after_time, *columns) for node, after_time in after_times.items()}
        cached = {node: entry for node, key in keys.items() if (entry := self._hub_cache.get(key))}
        commit = None
        try:
            if sum(entry.degree for entry in cached.values()) >= COMMIT_CHECK_DEGREE:
                commit = self._database.read_last_commit(max_transaction_retry_time=0)
            entries = {node: entry for node, entry in cached.items() if commit and entry.commit == commit}
            uncached_times = {node: after_time for node, after_time in after_times.items() if node not in entries}
            read_entries = _read_transactions(self._database, uncached_times, columns, commit) if uncached_times else {}
        except (DriverError, Neo4jError, OSError) as error:
            raise Failure(f"Neo4j did not answer ({type(error).__name__}), so there is no result.") from error
        if len(self._hub_cache) >= MAX_CACHED_HUBS:
            self._hub_cache = {}
        for node, entry in read_entries.items():
            if entry.degree >= MIN_HUB_DEGREE and (commit or node not in cached):
                self._hub_cache[keys[node]] = entry
        entries |= read_entries
        return {node: entries[node].transactions if node in entries else [] for node in after_times}


def _read_transactions(
    database: Database, after_times: Mapping[NodeKey, int | None], columns: Sequence[str], commit: Commit | None
) -> dict[NodeKey, NodeTransactions]:
    """Return an entry for each node of `after_times` that exists.

    A transaction joins two `Entity` nodes, and has an amount and a timestamp or, if ingested, a `_load` id.
    """
    scalars = ", ".join(SCALAR_TEMPLATE.format(f"r.{quote_identifier(name)}") for name in columns)
    text = f"""UNWIND $nodes AS node MATCH (n:Entity {{id: node[1]}}) USING INDEX n:Entity(id)
    WHERE node[0] IN labels(n)
    WITH node, n, CASE WHEN node[2] IS NOT NULL THEN datetime({{epochMillis: node[2]}}) END AS after
    WITH node, COUNT {{ (n)--() }} AS degree, COLLECT {{
        MATCH (n)-[r]-() WHERE coalesce(r.timestamp > after, true)
        WITH DISTINCT r, startNode(r) AS s, endNode(r) AS t
        WHERE s:Entity AND t:Entity AND (r._load IS NOT NULL OR r.amount IS NOT NULL AND r.timestamp IS NOT NULL)
        RETURN [s.type, s.id, type(r), t.type, t.id, r.amount, r.timestamp.epochMillis, [{scalars}]]
    }} AS transactions
    RETURN collect([node[0], node[1], degree, transactions])"""
    nodes = [[*node, after_time] for node, after_time in after_times.items()]
    with database.open_session() as session:
        [node_rows] = session.run(Query(text, timeout=TIMEOUT_SECONDS), nodes=nodes).value()
    entries = {}
    for node_type, node_id, degree, rows in node_rows:
        transactions = []
        for source_type, source_id, relationship, target_type, target_id, amount, timestamp, values in rows:
            source, target = (source_type, source_id), (target_type, target_id)
            properties = dict(zip(columns, values, strict=True))
            transactions.append(Transaction(source, relationship, target, amount, timestamp, properties))
        entries[node_type, node_id] = NodeTransactions(commit, degree, transactions)
    return entries
