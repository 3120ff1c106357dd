"""The `inspect` command: summarise a source or an existing graph, without storing anything."""

from typing import Any

import numpy as np
import pyarrow as pa

from graphsage_dist.config import Config
from graphsage_dist.graph.columns import is_label
from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.graph.writer import GraphData
from graphsage_dist.ingest.loads import RowStatus, StagedSource
from graphsage_dist.ingest.plan import plan_first_loads
from graphsage_dist.ingest.staging import stage_source
from graphsage_dist.ingest.statistics import SourceStatistics
from graphsage_dist.source import Source
from graphsage_dist.utils.files import open_temporary_directory
from graphsage_dist.utils.logging import log
from graphsage_dist.workspace.layout import Workspace


def inspect(source: Source) -> dict[str, Any]:
    """Read `source`, and return its column mapping and the statistics of a graph built from it alone."""
    with stage_source(source) as staging:
        plan_first_loads(staging)
        duplicate_count = staging.statistics.row_count - sum(load.count_rows(RowStatus.NEW) for load in staging.loads)
        statistics = _compute_new_row_statistics(staging) if duplicate_count else staging.statistics
    source_data = staging.reading
    if source_data.rejected:
        log.warning("The first unreadable row: %s", source_data.rejected[0])

    summary = statistics.build_summary()
    if staging.update_tables:
        summary["update_rows"] = sum(len(table.rows) for table in staging.update_tables)
    property_names = staging.column_names + staging.attribute_names
    return summary | {
        "skipped": staging.statistics.skipped_count,
        "repeated": duplicate_count,
        "rejected": len(source_data.rejected),
        "files": len(staging.loads),
        "attribute_rows": len(source_data.attributes or ()),
        "labels": [name for name in property_names if is_label(name, source_data.labels)],
        "mapping": source_data.mapping(),
    }


def inspect_graph(config: Config) -> dict[str, Any]:
    """Return the statistics of an existing graph. If `graph.nodes` is not set, infer and return `graph` settings."""
    from graphsage_dist.commands.graph_access import read_configured_graph
    from graphsage_dist.database.connection import open_database
    from graphsage_dist.database.read.cache import ReadCache
    from graphsage_dist.database.read.schema_inference import infer_graph_config

    with (
        open_database(config.neo4j, Workspace(config.workspace)) as database,
        open_temporary_directory() as temporary_directory,
    ):
        if not config.graph.nodes:
            return infer_graph_config(database)
        read_cache = ReadCache(temporary_directory / "mirror")
        with read_cache.track_commits(database):
            graph = read_configured_graph(config, database, read_cache)
        statistics = _compute_graph_statistics(graph)
    return statistics.build_summary() | {"skipped": graph.skipped_count, "labels": graph.labels}


def _compute_new_row_statistics(staging: StagedSource) -> SourceStatistics:
    statistics = SourceStatistics()
    for load in staging.loads:
        for batch in load.iter_batches():
            statistics.add_batch(batch.select_rows(RowStatus.NEW)[0], skipped_count=0)
    return statistics


def _compute_graph_statistics(graph: GraphData) -> SourceStatistics:
    """Return the statistics of `graph`, by converting its transactions to the rows that a source yields."""
    node_ids = graph.nodes["id"].combine_chunks()
    node_types = graph.nodes["type"].combine_chunks()
    statistics = SourceStatistics()
    statistics.add_nodes(graph.nodes["type"].filter(graph.isolated_mask), graph.nodes["id"].filter(graph.isolated_mask))
    for relationship, chunk in graph.transaction_chunks():
        columns = {
            "source": node_ids.take(chunk.source),
            "source_type": node_types.take(chunk.source),
            "target": node_ids.take(chunk.target),
            "target_type": node_types.take(chunk.target),
            "relationship": pa.repeat(relationship, len(chunk.time)),
            "amount": pa.array(chunk.amount, mask=np.isnan(chunk.amount)),
            "timestamp": pa.array(chunk.time, pa.timestamp("ms", "UTC"), mask=chunk.time == NO_TIME),
        }
        statistics.add_batch(pa.table(columns), skipped_count=0)
    return statistics
