"""Select the snapshot that a stored fraud model scores with: the graph as it is now, read as it was for training."""

from dataclasses import replace
from typing import Any

from graphsage_dist.commands.graph_access import lock_graph, read_configured_graph
from graphsage_dist.commands.snapshot import load_snapshot
from graphsage_dist.config import Config, SnapshotConfig
from graphsage_dist.graph.columns import BUILTIN_COLUMNS, TRANSACTION_ID_COLUMN
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.graph.time_range import find_regular_range
from graphsage_dist.graph.writer import write_snapshot
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.time import format_iso_timestamp, get_next_second, parse_iso_timestamp
from graphsage_dist.workspace.graph_changes import read_graph_changes
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.snapshot_selection import read_selection


def list_scoring_columns(record: dict[str, Any]) -> list[str]:
    """Return the names of the user's transaction columns that scoring reads. `record` is the study's fraud.json."""
    names = list(record["settings"]["features"]["transactions"])
    if not record["node_types"]:  # the labels are on payments
        settings = record["settings"]["fraud"]
        names += [record["label"], settings["known"], settings["baseline"], TRANSACTION_ID_COLUMN]
    return [name for name in dict.fromkeys(names) if name and name not in BUILTIN_COLUMNS]


def add_scoring_columns(config: Config, record: dict[str, Any]) -> Config:
    """Return `config` so that a snapshot also has the columns of the study whose fraud.json is `record`."""
    column_names = dict.fromkeys([*config.snapshot.columns, *list_scoring_columns(record)])
    alert_names = dict.fromkeys([*config.fraud.alert_columns, *record["settings"]["fraud"].get("alert_columns", ())])
    return replace(
        config,
        snapshot=replace(config.snapshot, columns=tuple(column_names)),
        fraud=replace(config.fraud, alert_columns=tuple(alert_names)),
    )


def select_scoring_snapshot(config: Config, workspace: Workspace, record: dict[str, Any]) -> Snapshot:
    """Return a current snapshot with the history and the columns of the study whose fraud.json is `record`.

    That is the latest snapshot if it qualifies. Otherwise one is read from Neo4j, which does not become the latest.
    The history begins where the study's did. If that was a window with both bounds, it has the same length instead.
    """
    trained = read_selection(workspace, record["snapshot"]) or SnapshotConfig()
    is_sliding = bool(trained.start and trained.end)
    latest_snapshot = load_snapshot(workspace)
    required_names = set(list_scoring_columns(record)) & set(load_snapshot(workspace, record["snapshot"]).columns)
    if read_graph_changes(workspace):
        cause = "the graph has changed since the latest snapshot"
    elif is_sliding or (read_selection(workspace) or SnapshotConfig()).window != (trained.window[0], None):
        cause = "the fraud model needs another period than the latest snapshot has"
    elif missing_names := required_names - set(latest_snapshot.columns):
        cause = f"the latest snapshot lacks the fraud model's column {min(missing_names)!r}"
    else:
        return latest_snapshot

    log.info("  %s, so the graph is read from Neo4j", cause)
    config = add_scoring_columns(
        replace(config, snapshot=replace(config.snapshot, start=trained.start, end=None)), record
    )
    with lock_graph(config.neo4j, workspace) as (database, read_cache):
        graph = read_configured_graph(config, database, read_cache)
        if trained.start and trained.end:
            time_range = find_regular_range(lambda: (chunk.time for _, chunk in graph.transaction_chunks()))
            shift = get_next_second(time_range.last) - parse_iso_timestamp(trained.end) if time_range else 0
            if shift > 0:
                start = format_iso_timestamp(parse_iso_timestamp(trained.start) + shift)
                config = replace(config, snapshot=replace(config.snapshot, start=start))
                graph = read_configured_graph(config, database, read_cache)
        return write_snapshot(workspace.snapshots, graph)
