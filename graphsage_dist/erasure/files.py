"""Erase one node from every artifact (snapshot, run, fraud or drift study) in each root (workspace and storage).

The files are of two classes. Aligned files, such as embeddings, have their rows in the order of a snapshot's nodes, so
they change atomically with that snapshot. Derived files, such as models and reports, name nodes or their values.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow.compute as pc

from graphsage_dist.erasure.artifacts import Artifact, ArtifactKind, list_artifacts
from graphsage_dist.erasure.drift_studies import delete_node_pages, erase_node_from_drift_study
from graphsage_dist.erasure.exclusive_values import add_exclusive_values
from graphsage_dist.erasure.fraud_studies import (
    NODE_ARRAY_FILES,
    erase_from_explanations,
    erase_from_node_array,
    erase_from_scores,
    store_missing_encoding,
)
from graphsage_dist.erasure.journal import ArtifactKey, StagedChanges, open_journal_transaction
from graphsage_dist.erasure.models import STUDY_ENCODING_FILE, erase_from_models, list_categorical_columns
from graphsage_dist.erasure.node import ErasedNode
from graphsage_dist.erasure.reports import erase_from_report
from graphsage_dist.erasure.runs import erase_from_run
from graphsage_dist.erasure.snapshots import erase_from_snapshot, locate_node
from graphsage_dist.erasure.state import list_pending_node_types, list_roots, record_erasure
from graphsage_dist.errors import InputError
from graphsage_dist.reporting.page import render_fraud_page
from graphsage_dist.retention.artifacts import NODE_PAGE_DIRECTORY
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.record_files import FRAUD_RECORD_FILE
from graphsage_dist.workspace.run import RunFile

# The key under which `erase` prints the number of changed artifacts of each kind.
COUNT_KEYS = {
    ArtifactKind.SNAPSHOT: "snapshots",
    ArtifactKind.RUN: "runs",
    ArtifactKind.FRAUD_STUDY: "fraud_studies",
    ArtifactKind.DRIFT_STUDY: "drift_studies",
}


@dataclass
class _SnapshotGroup:
    """A snapshot, with the runs and fraud studies in the same root that were computed from it."""

    snapshot: Artifact | None = None  # None if the root has no file of it
    runs: list[Artifact] = field(default_factory=list)
    fraud_studies: list[Artifact] = field(default_factory=list)

    @property
    def complete_snapshot(self) -> Artifact | None:
        """The snapshot, or None if it is missing or incomplete."""
        return self.snapshot if self.snapshot and self.snapshot.is_complete_snapshot else None


def find_stored_node_types(workspace: Workspace, node_id: str) -> list[str]:
    """Return the sorted node types under which a snapshot, run or study has `node_id`.

    If there is none, return the node types of interrupted erasures, which may have removed the node's rows already.
    """
    node_types = set()
    for root in list_roots(workspace):
        for artifact in list_artifacts(root):
            node_types |= _find_node_types_in_artifact(artifact, node_id)
    return sorted(node_types or list_pending_node_types(workspace))


def erase_from_files(
    workspace: Workspace, node_id: str, node_type: str, erase_from_database: Callable[[], dict[str, int]] | None = None
) -> dict[str, int]:
    """Erase a node, and return how many snapshots, runs, fraud studies and drift studies changed.

    The function is idempotent. From its start until it or a rerun completes, other commands refuse to use the files.
    `erase_from_database` is called first within that time, and the counts that it returns are included in the result.
    """
    node = ErasedNode(node_id, node_type)
    with record_erasure(workspace, node_type):
        database_counts = erase_from_database() if erase_from_database else {}
        changed_artifacts = _erase_from_roots(list_roots(workspace), node)
    counts_by_kind = Counter(artifact_key.kind for artifact_key in changed_artifacts)
    return database_counts | {count_key: counts_by_kind[kind] for kind, count_key in COUNT_KEYS.items()}


def _find_node_types_in_artifact(artifact: Artifact, node_id: str) -> set[str]:
    node_types = set()
    for file_name, key_columns in artifact.iter_key_columns():
        for batch in artifact.iter_batches(file_name, list(key_columns)):
            has_id = pc.equal(batch[key_columns.id_column], node_id)
            node_types.update(batch[key_columns.type_column].filter(has_id).to_pylist())
    return node_types


def _erase_from_roots(roots: list[StorageDirectory], node: ErasedNode) -> set[ArtifactKey]:
    """Erase `node` from all artifacts in `roots`, and return those that changed."""
    for root in roots:
        _store_missing_encodings(root, node)
    artifacts_by_root = {root: list_artifacts(root) for root in roots}
    all_artifacts = [artifact for artifacts in artifacts_by_root.values() for artifact in artifacts]
    categorical_columns = {name for artifact in all_artifacts for name in list_categorical_columns(artifact)}
    node = add_exclusive_values(node, all_artifacts, categorical_columns)

    # The values that only the node has are found from its rows in the aligned files. The derived files list those
    # values, so they change first in every root: a rerun after a crash then still finds the values.
    changed_artifacts = set()
    for root, artifacts in artifacts_by_root.items():
        with open_journal_transaction(root) as changes:
            for artifact in artifacts:
                _erase_from_derived_files(changes, artifact, node)
        changed_artifacts |= changes.changed_artifacts
    for root, artifacts in artifacts_by_root.items():
        for group in _group_by_snapshot(artifacts):
            with open_journal_transaction(root) as changes:
                _erase_from_aligned_files(changes, group, node)
            changed_artifacts |= changes.changed_artifacts
    return changed_artifacts


def _store_missing_encodings(root: StorageDirectory, node: ErasedNode) -> None:
    """Store the input encoders of each fraud study that would otherwise refit them on a snapshot without `node`."""
    artifacts = list_artifacts(root, [ArtifactKind.SNAPSHOT, ArtifactKind.FRAUD_STUDY])
    for group in _group_by_snapshot(artifacts):
        snapshot = group.complete_snapshot
        studies = [study for study in group.fraud_studies if STUDY_ENCODING_FILE not in study.file_names]
        if not studies or snapshot is None or locate_node(snapshot, node) is None:
            continue
        with open_journal_transaction(root) as changes:
            for study in studies:
                with suppress(InputError):  # the study can no longer be loaded, which must not stop the erasure
                    store_missing_encoding(changes, study, snapshot)


def _erase_from_derived_files(changes: StagedChanges, artifact: Artifact, node: ErasedNode) -> None:
    """Stage the files of `artifact` whose rows are not aligned with those of a snapshot, without `node`."""
    erase_from_models(changes, artifact, node)
    if artifact.kind == ArtifactKind.DRIFT_STUDY and artifact.name == NODE_PAGE_DIRECTORY:
        delete_node_pages(changes, artifact, node)
    elif artifact.kind == ArtifactKind.DRIFT_STUDY:
        erase_node_from_drift_study(changes, artifact, node)
    elif artifact.kind == ArtifactKind.FRAUD_STUDY:
        erase_from_scores(changes, artifact, node)
        new_record = erase_from_explanations(changes, artifact, node)
        if new_record and RunFile.REPORT in artifact.file_names:
            # This page depends only on fraud.json, so it is rendered again instead of edited.
            changes.replace_text(artifact, RunFile.REPORT, render_fraud_page(new_record))
            return
    erase_from_report(changes, artifact, node)


def _group_by_snapshot(artifacts: Sequence[Artifact]) -> list[_SnapshotGroup]:
    """Group the snapshots, runs and fraud studies among `artifacts` by the snapshot's fingerprint."""
    groups = defaultdict[str | None, _SnapshotGroup](_SnapshotGroup)
    for artifact in artifacts:
        if artifact.kind == ArtifactKind.SNAPSHOT:
            groups[artifact.name].snapshot = artifact
        elif artifact.kind == ArtifactKind.RUN:
            groups[_read_snapshot_fingerprint(artifact, RunFile.CONFIG)].runs.append(artifact)
        elif artifact.kind == ArtifactKind.FRAUD_STUDY:
            groups[_read_snapshot_fingerprint(artifact, FRAUD_RECORD_FILE)].fraud_studies.append(artifact)
    return list(groups.values())


def _read_snapshot_fingerprint(artifact: Artifact, file_name: str) -> str | None:
    if file_name not in artifact.file_names:
        return None
    return artifact.read_json(file_name)["snapshot"]


def _erase_from_aligned_files(changes: StagedChanges, group: _SnapshotGroup, node: ErasedNode) -> None:
    """Stage the snapshot of `group`, and the files that share its row order, without `node`."""
    snapshot = group.complete_snapshot
    location = locate_node(snapshot, node) if snapshot else None
    if snapshot and location:
        erase_from_snapshot(changes, snapshot, location)
    elif group.snapshot and not snapshot:  # an interrupted upload, or caches that were uploaded without their snapshot
        changes.delete_directory(group.snapshot)

    for run in group.runs:
        erase_from_run(changes, run, node)
    for study in group.fraud_studies:
        for file_name in sorted(NODE_ARRAY_FILES & study.file_names):
            if location:
                erase_from_node_array(changes, study, file_name, location)
            elif not snapshot:  # the node's row is unknown
                changes.delete_file(study, file_name)
