"""The record of an embedding version, and the series that the records form.

A version is a run that `refresh` or `backfill` created from a time window of the graph. Its version.json names the
previous version. The `prune` command deletes old versions, but keeps their records.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from graphsage_dist.utils.cache_keys import format_key_record
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.utils.versioned_json import write_json
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import RunFile

PERIOD_RETRIEVAL_COLUMNS = ("period_recall_at_100", "period_candidates")


@dataclass(frozen=True)
class Version:
    """The content of version.json. Times are ISO 8601 text."""

    run: str  # the name of the run
    previous_run_name: str | None  # the run whose embedding space this version is aligned with
    model: Literal["frozen", "warm", "scratch"]  # the previous model was reused, fine-tuned or replaced
    start: str  # of the window
    new_period_start: str  # the transactions from this time on are new in this version
    end: str  # of the window
    scratch_transaction_count: int  # the window's transaction count when the model was last trained from scratch
    node_count: int  # how many nodes have an embedding
    idle_count: int  # how many of those are outside the window, and keep their previous embedding
    retired_count: int  # how many of the previous version's nodes lost their embedding
    median_cosine: float | None  # between a node's embeddings in this version and in the previous one
    cosine_gap: float | None  # the difference in mean cosine similarity between connected and unconnected nodes
    metrics: dict[str, float]  # the data-quality metrics of the new transactions
    problems: list[str]  # the failed data-quality checks, which `refresh.force` or a backfill accepted
    label_names: list[str]  # the names of the node attributes that are labels
    is_backfilled: bool = False
    feed_gaps: list[str] = field(default_factory=list)  # the periods since the previous version with missing data
    feed_start: str | None = None  # the first timestamp in the new files, if it is well after the previous version ends
    period_retrieval: dict[str, Any] | None = None  # of the previous version's embeddings, on the pairs new since then

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        """Build a version from version.json, whose last four keys are optional."""
        return cls(
            record["run"],
            record["previous"],
            record["model"],
            record["start"],
            record["since"],
            record["end"],
            record["fitted_to"],
            record["nodes"],
            record["idle"],
            record["retired"],
            record["median_cosine"],
            record["gap"],
            record["figures"],
            record["problems"],
            record["labels"],
            record.get("backfilled", False),
            record.get("feed_gaps", []),
            record.get("feed_start"),
            record.get("period_retrieval"),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the content of version.json, which has `period_retrieval` only if that was measured."""
        return {
            "run": self.run,
            "previous": self.previous_run_name,
            "model": self.model,
            "start": self.start,
            "since": self.new_period_start,
            "end": self.end,
            "fitted_to": self.scratch_transaction_count,
            "nodes": self.node_count,
            "idle": self.idle_count,
            "retired": self.retired_count,
            "median_cosine": self.median_cosine,
            "gap": self.cosine_gap,
            "figures": self.metrics,
            "problems": self.problems,
            "labels": self.label_names,
            "backfilled": self.is_backfilled,
            "feed_gaps": self.feed_gaps,
            "feed_start": self.feed_start,
            **({"period_retrieval": self.period_retrieval} if self.period_retrieval else {}),
        }

    def to_key(self) -> str:
        """Return the text that represents this version in a drift study's cache key.

        It omits `feed_start` and `period_retrieval`.
        """
        stored_fields = replace(self, period_retrieval=None).to_json()
        del stored_fields["feed_start"]
        return format_key_record("Version", stored_fields)

    @classmethod
    def read(cls, workspace: Workspace, run_name: str | None) -> Self | None:
        """Return the record of the run `run_name`, or None if there is no such run or it is not a version."""
        if not run_name:
            return None
        storage_directory = workspace.get_storage_directory(workspace.runs / run_name)
        if not storage_directory.has_file(RunFile.VERSION):
            return None
        return cls.from_json(storage_directory.read_json(RunFile.VERSION))

    @classmethod
    def read_pruned_version(cls, workspace: Workspace, run_name: str | None) -> Self | None:
        """Return the record that `prune` kept of a deleted version, or None if there is none."""
        if not run_name:
            return None
        try:
            return cls.from_json(get_history_directory(workspace).read_json(f"{run_name}.json"))
        except FileNotFoundError:
            return None

    def write(self, run_directory: Path) -> None:
        """Write version.json into `run_directory`."""
        write_json(run_directory / RunFile.VERSION, self.to_json())


def get_period_retrieval_columns(period_retrieval: dict[str, Any] | None) -> dict[str, Any]:
    """Return the values of PERIOD_RETRIEVAL_COLUMNS for a version's row in a table. They are None if not measured."""
    return {name: (period_retrieval or {}).get(name.removeprefix("period_")) for name in PERIOD_RETRIEVAL_COLUMNS}


def get_history_directory(workspace: Workspace) -> StorageDirectory:
    """Return the directory that has the version.json of each pruned version, as NAME.json."""
    return workspace.get_storage_directory(workspace.root / "history")


def read_version_series(workspace: Workspace, run_name: str | None) -> list[Version]:
    """Return the versions up to `run_name` whose files exist, oldest first. They begin after the latest pruned one."""
    ancestors = takewhile(lambda ancestor: not ancestor.is_pruned, _iter_ancestors(workspace, run_name))
    return [ancestor.version for ancestor in ancestors][::-1]


def read_version_history(workspace: Workspace, run_name: str | None) -> list[Version]:
    """Return the records of all versions up to `run_name`, oldest first. Those of pruned versions are included."""
    return [ancestor.version for ancestor in _iter_ancestors(workspace, run_name)][::-1]


class _Ancestor(NamedTuple):
    version: Version
    is_pruned: bool


def _iter_ancestors(workspace: Workspace, run_name: str | None) -> Iterator[_Ancestor]:
    """Yield the version `run_name` and its predecessors, newest first.

    A version is skipped if a newer one ends at the same time or earlier, since that one supersedes it.
    """
    successor_end = None
    while run_name:
        unpruned_version = Version.read(workspace, run_name)
        version = unpruned_version or Version.read_pruned_version(workspace, run_name)
        if version is None:
            return
        if successor_end is None or version.end < successor_end:
            yield _Ancestor(version, is_pruned=unpruned_version is None)
            successor_end = version.end
        run_name = version.previous_run_name
