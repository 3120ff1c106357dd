"""Erase a node from a fraud study's alerts, scores, explanations, embeddings and flow features.

An alert is a high-scoring transaction or node. Its explanation in fraud.json has the scored nodes (`roots`), the
transactions that contributed most to the score (`edges`), and a Cypher query that returns those transactions.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from graphsage_dist.erasure.artifacts import Artifact
from graphsage_dist.erasure.journal import StagedChanges
from graphsage_dist.erasure.node import ErasedNode
from graphsage_dist.erasure.snapshots import NodeLocation
from graphsage_dist.erasure.tables import compute_node_row_mask, delete_rows
from graphsage_dist.fraud.alerts_csv import MAX_CSV_ALERTS, write_alerts_csv
from graphsage_dist.fraud.study_files import ALERTS_CSV_FILE, ALERTS_FILE
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.utils.arrays import iter_chunk_slices, map_array, write_array
from graphsage_dist.workspace.record_files import FRAUD_RECORD_FILE

NODE_ARRAY_FILES = {"embeddings.npy", "flows.npy", "folds.npy"}  # each has a row for each node of the study's snapshot
QUERY_SEPARATOR = "\nUNION "  # an explanation's Cypher has one query for each of its edges


def erase_from_scores(changes: StagedChanges, study: Artifact, node: ErasedNode) -> None:
    """Stage the alerts and the later scores without the rows of `node` or of its transactions."""
    if ALERTS_FILE not in study.file_names and ALERTS_CSV_FILE in study.file_names:
        changes.delete_file(study, ALERTS_CSV_FILE)  # after an interrupted copy; a rewrite would need alerts.parquet
    for file_name in study.list_score_tables():
        key_columns = study.list_score_key_columns(file_name)
        deleted_mask = np.logical_or.reduce([compute_node_row_mask(study, file_name, node, key) for key in key_columns])
        delete_rows(changes, study, file_name, deleted_mask)
        if file_name == ALERTS_FILE and deleted_mask.any():
            with changes.replace_file(study, ALERTS_CSV_FILE) as path:
                write_alerts_csv(_read_top_alerts(study, deleted_mask), path)


def erase_from_explanations(changes: StagedChanges, study: Artifact, node: ErasedNode) -> dict[str, Any] | None:
    """Stage fraud.json without the explanations of the node's alerts, and without its edges in other explanations.

    Return the new JSON object, or None if the file does not change.
    """
    if FRAUD_RECORD_FILE not in study.file_names:
        return None
    record = study.read_json(FRAUD_RECORD_FILE)
    remaining_explanations = [
        _remove_incident_edges(explanation, node)
        for explanation in record["explanations"]
        if not _has_node(explanation["roots"], node)
    ]
    if remaining_explanations == record["explanations"]:
        return None
    record["explanations"] = remaining_explanations
    changes.replace_json(study, FRAUD_RECORD_FILE, record)
    return record


def erase_from_node_array(changes: StagedChanges, study: Artifact, file_name: str, location: NodeLocation) -> None:
    """Stage one of `NODE_ARRAY_FILES` without the row at `location`."""
    with study.open_local_directory() as directory, changes.replace_file(study, file_name) as path:
        array = map_array(directory / file_name)
        remaining_mask = np.arange(len(array)) != location.global_index
        chunks = (array[row_slice][remaining_mask[row_slice]] for row_slice in iter_chunk_slices(len(array)))
        write_array(path, chunks, array.dtype, *array.shape[1:])


def store_missing_encoding(changes: StagedChanges, study: Artifact, snapshot_artifact: Artifact) -> None:
    """Stage the `StudyEncoding` (input encoders and cross-validation folds) of a study that was stored without one.

    Such a study refits its encoding to its snapshot whenever it is opened, and the erasure would change the result.
    Like the `fraud` command, this function holds the snapshot's transactions in memory.
    """
    # These modules import torch, which the rest of the erasure does not need.
    from graphsage_dist.fraud.encoding import ENCODING_FILE, FOLDS_FILE
    from graphsage_dist.fraud.migration import derive_encoding

    with snapshot_artifact.open_local_directory() as directory:
        encoding = derive_encoding(Snapshot(directory), study.read_json(FRAUD_RECORD_FILE))
    with changes.replace_file(study, FOLDS_FILE) as path:
        np.save(path, encoding.folds)
    changes.replace_json(study, ENCODING_FILE, encoding.to_json())


def _read_top_alerts(study: Artifact, deleted_mask: np.ndarray) -> pa.Table:
    """Return the first alerts that are not in `deleted_mask`: at least `MAX_CSV_ALERTS`, if there are so many."""
    batches = []
    row_offset = 0
    for batch in study.iter_batches(ALERTS_FILE):
        batches.append(batch.filter(~deleted_mask[row_offset : row_offset + len(batch)]))
        row_offset += len(batch)
        if sum(map(len, batches)) >= MAX_CSV_ALERTS:
            break
    return pa.concat_tables(batches)


def _has_node(node_records: list[dict[str, Any]], node: ErasedNode) -> bool:
    return any(node.is_same_node(record["id"], record["type"]) for record in node_records)


def _remove_incident_edges(explanation: dict[str, Any], node: ErasedNode) -> dict[str, Any]:
    """Return `explanation` without the edges from or to `node`, and without their Cypher queries."""
    edges = explanation["edges"]
    kept_indices = [index for index, edge in enumerate(edges) if not _has_node([edge["source"], edge["target"]], node)]
    if len(kept_indices) == len(edges):
        return explanation
    queries = explanation["cypher"].split(QUERY_SEPARATOR)
    return explanation | {
        "edges": [edges[index] for index in kept_indices],
        "cypher": QUERY_SEPARATOR.join(queries[index] for index in kept_indices),
    }
