"""The `unload` command."""

from collections.abc import Sequence
from typing import Any

from graphsage_dist.commands.graph_access import apply_load_history, check_loadable, lock_graph
from graphsage_dist.config import Config
from graphsage_dist.database.ledger import read_history, read_records
from graphsage_dist.database.migration import ensure_ledger
from graphsage_dist.database.write.unload import remove_loads
from graphsage_dist.errors import InputError
from graphsage_dist.ingest.identity import find_load_records
from graphsage_dist.ingest.loads import Load, UpdateTable
from graphsage_dist.ingest.records import LoadRecord, LoadState
from graphsage_dist.ingest.staging import stage_source
from graphsage_dist.source import LoadHistory, Source
from graphsage_dist.utils.logging import log_stage
from graphsage_dist.workspace.graph_changes import record_graph_change
from graphsage_dist.workspace.layout import Workspace


def unload(config: Config, load: Source | int) -> dict[str, Any]:
    """Remove a load from Neo4j, and return the counts. `load` is a load id, or the `Source` that was ingested."""
    check_loadable(config.graph)
    workspace = Workspace.from_config(config)
    with log_stage("unload"), lock_graph(config.neo4j, workspace) as (database, read_cache):
        ensure_ledger(database)
        records = [record for record in read_records(database.query).values() if record.state != LoadState.REMOVED]
        if isinstance(load, int):
            selected_records = [record for record in records if record.load == load]
            if not selected_records:
                raise InputError(f"The graph does not have the load {load}. `loads` lists the numbers.")
        else:
            selected_records = _find_source_records(config, load, read_history(database), records)
        first_record = selected_records[0]
        record_graph_change(workspace, f"unload of {first_record.file or first_record}")
        return remove_loads(database, read_cache, [record.load for record in selected_records])


def _find_source_records(
    config: Config, source: Source, history: LoadHistory, records: Sequence[LoadRecord]
) -> list[LoadRecord]:
    """Return the `records` of the files of `source`. If none matches, retry with an earlier load's settings."""
    try:
        return _match_files(apply_load_history(source, history, config.given_keys, reuse_settings=False), records)
    except InputError:  # `refresh` reuses those settings, and may have loaded the files
        return _match_files(apply_load_history(source, history, config.given_keys, reuse_settings=True), records)


def _match_files(source: Source, records: Sequence[LoadRecord]) -> list[LoadRecord]:
    """Return the `records` that have the same content as a file of `source`. Raise InputError if there are none."""
    with stage_source(source) as staging:
        files: list[Load | UpdateTable] = [*staging.loads, *staging.update_tables]
    if not files:
        raise InputError("The data has no transactions.")
    records_by_id = {record.load: record for file in files for record in find_load_records(file, staging, records)}
    if records_by_id:
        return list(records_by_id.values())

    file_name = files[0].name
    hashes = {load.payments_hash for load in staging.loads}
    similar_records = [record for record in records if record.file == file_name or record.payments_hash in hashes]
    advice = "Or give load=NUMBER from `loads`."
    if similar_records:
        advice = f"For {similar_records[-1]}, give load={similar_records[-1].load}."
    raise InputError(
        f"The graph does not have {file_name} with this content. Give the settings that it was ingested with. {advice}"
    )
