"""Decide the `RowStatus` of every staged row (new, duplicate, corrected or erased) before anything is written."""

from collections.abc import Collection, Sequence

import numpy as np

from graphsage_dist.ingest.content_duplicates import mark_content_duplicates
from graphsage_dist.ingest.id_duplicates import mark_id_duplicates
from graphsage_dist.ingest.id_spelling import check_id_spelling
from graphsage_dist.ingest.identity import assign_load_id
from graphsage_dist.ingest.loads import Load, RowStatus, StagedSource
from graphsage_dist.ingest.records import LoadRecord, LoadState
from graphsage_dist.ingest.stored_graph import StoredGraph


def plan_first_loads(staging: StagedSource) -> None:
    """Give all staged loads their ids and statuses, for an empty graph."""
    assigned_ids = set[int]()
    for load in staging.loads:
        assign_load_id(load, [], assigned_ids)
    plan_loads(staging, staging.loads)


def plan_loads(
    staging: StagedSource,
    loads: Sequence[Load],
    graph: StoredGraph | None = None,
    records: Collection[LoadRecord] = (),
    is_erased_node: np.ndarray | None = None,
) -> None:
    """Set the `statuses` of `loads`, a subset of `staging.loads`, as if they were written in this order.

    `records` describes the loads in `graph`. An empty graph is None. `is_erased_node` is a mask of the staged nodes.
    """
    for load in loads:
        load.statuses[:] = RowStatus.NEW
        if is_erased_node is not None and is_erased_node.any():
            for batch in load.iter_batches():
                batch.statuses[is_erased_node[batch.node_indices].any(axis=0)] = RowStatus.ERASED
    if loads and staging.reading.overlap is not False:
        check_id_spelling(staging.statistics.get_nodes(), graph)
    staged_ids = {load.id for load in loads}
    stored_records = [
        record for record in records if record.state != LoadState.REMOVED and record.load not in staged_ids
    ]
    mark_id_duplicates(loads, staging.reading.allows_corrections, graph)
    mark_content_duplicates(loads, staging.reading, graph, stored_records)
