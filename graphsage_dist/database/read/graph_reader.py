"""Read the graph's nodes and a time window of its transactions, through the workspace's read cache.

A load is one ingested file. A label is a property that is a training target, such as `is_fraud`. A chunk is a range of
Neo4j's internal ids.
"""

import hashlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.config import FraudConfig, GraphConfig, SnapshotConfig
from graphsage_dist.database.connection import Database
from graphsage_dist.database.mapping import GraphMapping, build_graph_mapping
from graphsage_dist.database.metadata import GraphMetadata
from graphsage_dist.database.read.cache import CachedChunk, ReadCache, open_chunk_file
from graphsage_dist.database.read.chunk_reader import read_node_chunk, read_transaction_chunk, select_user_columns
from graphsage_dist.database.read.scan import GraphChangedError, IdChunk, scan_chunks
from graphsage_dist.database.read.transaction_window import TransactionWindow, WindowTotals
from graphsage_dist.errors import InputError
from graphsage_dist.graph.arrow_tables import concat_with_promotion
from graphsage_dist.graph.columns import BUILTIN_COLUMNS, TRANSACTION_ID_COLUMN, is_label, match_names
from graphsage_dist.graph.writer import GraphData
from graphsage_dist.ingest.reserved_names import UNFINISHED_LABEL, UNLOADED_PROPERTY
from graphsage_dist.ingest.statistics import match_attribute_rows
from graphsage_dist.source import LEDGER_PROPERTIES, NODE_KEY_COLUMNS
from graphsage_dist.utils.cache_keys import compute_cache_key
from graphsage_dist.utils.logging import log

MAX_READ_ATTEMPTS = 3
SKIP_ADVICE = "To leave them out, set graph.skip_unreadable=true."


def read_graph(
    database: Database,
    read_cache: ReadCache,
    graph: GraphConfig,
    snapshot: SnapshotConfig,
    feature_patterns: Sequence[str],
    fraud: FraudConfig,
    pending_load_ids: Collection[int] = (),
    pending_attributes: pa.Table | None = None,
) -> GraphData:
    """Return the graph in `snapshot.window`, without the nodes whose last transaction `unload` removed.

    It has the committed loads, plus the uncommitted `pending_load_ids` and the unwritten `pending_attributes`.
    The transactions have their labels, and the properties that `feature_patterns`, `snapshot` and `fraud` name. If they
    have a label, they also have their ids.
    """
    window = snapshot.window
    mapping = build_graph_mapping(graph)
    metadata = GraphMetadata.read(database)
    transaction_labels = [*graph.label_properties, *metadata.transaction_labels]
    fraud_names = [name for name in (fraud.label, fraud.known, fraud.baseline) if name]
    requested = _select_properties(
        metadata, mapping, [*feature_patterns, *snapshot.columns, *fraud_names], transaction_labels
    )
    label_names = {name for name in requested if name == fraud.label or is_label(name, transaction_labels)}
    alert_patterns = [*fraud.alert_columns, TRANSACTION_ID_COLUMN] if label_names else fraud.alert_columns
    properties = sorted({*requested, *_select_properties(metadata, mapping, alert_patterns, transaction_labels)})
    node_files, transaction_files = _read_consistently(database, read_cache, mapping, properties, pending_load_ids)

    nodes, row_by_internal_id = _build_node_table([open_chunk_file(path) for path in node_files], mapping, graph)
    is_unloaded = nodes[UNLOADED_PROPERTY].is_valid().to_numpy() if UNLOADED_PROPERTY in nodes.schema.names else False
    nodes = nodes.drop_columns(
        [name for name in (*metadata.score_properties, UNLOADED_PROPERTY) if name in nodes.schema.names]
    )
    if pending_attributes is not None:
        nodes = _apply_attributes(nodes, pending_attributes)

    transactions = TransactionWindow(transaction_files, row_by_internal_id, *window)
    # The metadata does not say whether `is_fraud` is a property of transactions or of nodes.
    if label_names.isdisjoint(transactions.schema.names) and TRANSACTION_ID_COLUMN not in (
        *requested,
        *fraud.alert_columns,
    ):
        transactions.schema = pa.schema(field for field in transactions.schema if field.name != TRANSACTION_ID_COLUMN)
    totals = transactions.compute_totals(len(nodes))
    _check_totals(totals, mapping, graph.skip_unreadable, has_window=any(window))

    attribute_names = nodes.schema.names[2:]  # after `id` and `type`
    property_names = sorted({*transactions.schema.names, *attribute_names})
    _check_label_properties(graph.label_properties, property_names)
    labels = [name for name in property_names if is_label(name, transaction_labels + metadata.node_labels)]
    return GraphData(
        nodes,
        transactions.iter_transactions,
        totals.is_isolated & ~np.asarray(is_unloaded),
        transactions.schema,
        transactions.iter_properties,
        labels,
        totals.excluded_count,
        [name for name in transactions.schema.names if name not in (*requested, TRANSACTION_ID_COLUMN)],
    )


def _select_properties(
    metadata: GraphMetadata, mapping: GraphMapping, patterns: Sequence[str], labels: Sequence[str]
) -> list[str]:
    """Return the sorted transaction properties to read: those that match `patterns`, and the `labels`."""
    reserved = (*BUILTIN_COLUMNS, *LEDGER_PROPERTIES, *mapping.embedding_properties, *metadata.score_properties)
    available = [name for name in metadata.property_names if name not in reserved]
    return sorted({*match_names(patterns, available), *(name for name in available if is_label(name, labels))})


def _check_totals(totals: WindowTotals, mapping: GraphMapping, skip_unreadable: bool, has_window: bool) -> None:
    """Raise InputError for unreadable transactions or an empty window, and log how many are excluded."""
    if totals.unreadable_counts and not skip_unreadable:
        [(relationship, count)] = totals.unreadable_counts.most_common(1)
        raise InputError(
            f"{count:,} {relationship!r} transactions have no readable amount or time, or several senders or "
            f"receivers. Check their graph settings, and graph.time_unit if the times are numbers. {SKIP_ADVICE}"
        )
    if not totals.included_count:
        if has_window:
            raise InputError("No transaction lies between snapshot.start and snapshot.end.")
        raise InputError(mapping.empty_message)
    if totals.excluded_count:
        log.info(
            "  %s transactions are outside the window, in unfinished loads, unreadable or between other nodes",
            f"{totals.excluded_count:,}",
        )


def _check_label_properties(label_properties: Sequence[str], property_names: Sequence[str]) -> None:
    for label in label_properties:
        if not any(is_label(name, [label], include_default=False) for name in property_names):
            raise InputError(f"graph.label_properties names {label!r}, which no node or transaction has.")


def _read_consistently(
    database: Database,
    read_cache: ReadCache,
    mapping: GraphMapping,
    property_names: Sequence[str],
    visible_load_ids: Collection[int],
) -> tuple[list[Path], list[Path]]:
    """Return the cache files of the nodes, and those of the transactions with their `property_names`.

    Neo4j has no snapshot isolation, so the read repeats until no commit overlaps it or two attempts are identical.
    """
    previous_digest = None
    start_commit = read_cache.validated_commit
    for attempt in range(MAX_READ_ATTEMPTS):
        if attempt:
            log.info("  the database was written to meanwhile, so it is read again")
            read_cache.invalidate_all()
            start_commit = database.read_last_commit()
        with suppress(GraphChangedError):
            node_files, transaction_files = _read_once(database, read_cache, mapping, property_names, visible_load_ids)
            if start_commit is not None and start_commit == database.read_last_commit():
                return node_files, transaction_files
            files_digest = _hash_files([*node_files, *transaction_files])
            if files_digest == previous_digest:
                return node_files, transaction_files
            previous_digest = files_digest
    raise GraphChangedError


def _read_once(
    database: Database,
    read_cache: ReadCache,
    mapping: GraphMapping,
    property_names: Sequence[str],
    visible_load_ids: Collection[int],
) -> tuple[list[Path], list[Path]]:
    unfinished_files = dict(map(tuple, database.query(f"MATCH (n:{UNFINISHED_LABEL}) RETURN n.load, n.file")))
    hidden_load_ids = [load_id for load_id in unfinished_files if load_id not in visible_load_ids]
    for load_id in hidden_load_ids:
        name = unfinished_files[load_id] or "a file"
        log.warning("  leaving out %s, which is unfinished. Load it again, or run `unload load=%d`.", name, load_id)
    scan_into_cache = partial(_scan_into_cache, database, read_cache, has_unfinished_loads=bool(unfinished_files))

    node_key = compute_cache_key(mapping.node_id, mapping.reserved_properties, mapping.given_names)
    node_files = scan_into_cache("nodes", "nodes/", node_key, partial(read_node_chunk, database, mapping))

    transaction_files = []
    projections = mapping.build_projections(has_pending_loads=bool(hidden_load_ids))
    # The keys can omit unfinished loads, because a reused chunk was full before those loads began.
    key_projections = mapping.build_projections(has_pending_loads=False)
    for index, (projection, key_projection) in enumerate(zip(projections, key_projections, strict=True)):
        query_key = compute_cache_key(key_projection, mapping.given_names, property_names)
        read_chunk = partial(read_transaction_chunk, database, mapping, projection, property_names, hidden_load_ids)
        transaction_files += scan_into_cache(projection.item_type, f"transactions/{index}-", query_key, read_chunk)
    return node_files, transaction_files


def _hash_files(paths: list[Path]) -> bytes:
    sha256 = hashlib.sha256()
    for path in paths:
        sha256.update(path.read_bytes())
    return sha256.digest()


def _scan_into_cache(
    database: Database,
    read_cache: ReadCache,
    item_type: str,
    file_prefix: str,
    query_key: str,
    read_chunk: Callable[[IdChunk], tuple[pa.Table, int]],
    has_unfinished_loads: bool,
) -> list[Path]:
    """Return a cache file for each chunk of `item_type`. Only final chunks, which cannot gain rows, are reused."""

    def read_from_database(chunk: IdChunk) -> tuple[pa.Table, int, bool]:
        table, item_count = read_chunk(chunk)
        is_final = not has_unfinished_loads and chunk.is_full(item_count)
        return table, item_count, is_final

    def fetch_chunk(chunk: IdChunk) -> tuple[CachedChunk, int]:
        name = f"{chunk.first_id}" if chunk.min_relationship_id is None else f"senders-{chunk.first_id}"
        cached_chunk = read_cache.fetch_chunk(file_prefix + name, query_key, partial(read_from_database, chunk))
        return cached_chunk, cached_chunk.item_count

    chunks = scan_chunks(database, item_type, fetch_chunk)
    if reused_count := sum(chunk.item_count for chunk in chunks if chunk.is_cache_hit):
        log.info("  %s %s are unchanged, and were not read again", f"{reused_count:,}", item_type)
    return [chunk.path for chunk in chunks]


def _build_node_table(tables: list[pa.Table], mapping: GraphMapping, graph: GraphConfig) -> tuple[pa.Table, np.ndarray]:
    """Return the nodes (id, type, attributes), and the row of each internal id.

    The row is -1 for an id that is not a graph node. The array ends with an extra -1, for ids beyond the largest.
    """
    if not sum(map(len, tables)):
        raise InputError(mapping.empty_message)
    all_nodes = concat_with_promotion(tables)
    if graph.nodes:
        all_nodes = _validate_node_ids(all_nodes, graph)
    nodes = all_nodes.select(["id", "type"])
    attributes = select_user_columns(all_nodes)
    for name in sorted(attributes.schema.names):
        nodes = nodes.append_column(name, attributes[name])
    internal_ids = all_nodes["internal"].to_numpy()
    row_by_internal_id = np.full(internal_ids.max(initial=0) + 2, -1, np.int32)
    row_by_internal_id[internal_ids] = np.arange(len(nodes))
    return nodes, row_by_internal_id


def _apply_attributes(nodes: pa.Table, attributes: pa.Table) -> pa.Table:
    """Return the `nodes` as they will be once the `attributes` are written."""
    updates = attributes.take(match_attribute_rows(nodes, attributes))
    names = [
        name
        for name in updates.schema.names
        if name not in NODE_KEY_COLUMNS and updates[name].null_count < len(updates)
    ]
    combined = concat_with_promotion([updates.select(["id", *names]), nodes])
    new, old = combined[: len(nodes)], combined[len(nodes) :]
    columns = {
        name: pc.coalesce(new[name], old[name]) for name in sorted(set(combined.schema.names) - set(NODE_KEY_COLUMNS))
    }
    return pa.table({"id": nodes["id"], "type": nodes["type"]} | columns)


def _validate_node_ids(nodes: pa.Table, graph: GraphConfig) -> pa.Table:
    """Return the `nodes` that have an id. A user's graph may lack constraints, so ids may be missing or duplicated."""
    types_without_id = nodes["type"].filter(pc.equal(nodes["id"], ""))
    if len(types_without_id):
        name = types_without_id[0].as_py()
        problem = f"{len(types_without_id):,} nodes have no id, such as a {name!r} without {graph.nodes[name]!r}."
        if not graph.skip_unreadable:
            raise InputError(f"{problem} Check graph.nodes. {SKIP_ADVICE}")
        log.warning("  %s They are left out.", problem)
        nodes = nodes.filter(pc.field("id") != "")
    counts = nodes.group_by(["type", "id"]).aggregate([([], "count_all")])
    duplicates = counts.filter(pc.field("count_all") > 1)
    if len(duplicates):
        [node] = duplicates[:1].to_pylist()
        raise InputError(f"{node['count_all']} {node['type']!r} nodes have the id {node['id']!r}. Check graph.nodes.")
    return nodes
