"""Cache the rows that `snapshot` reads from Neo4j in the workspace, so that the next snapshot reads only new rows.

Neo4j numbers its commits. The cache stays valid only while that number shows that every later commit came from this
workspace, whose commands either add to the graph or invalidate what they change. Any other write clears it.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from graphsage_dist.database.connection import Commit, Database
from graphsage_dist.utils.files import atomic_write, remove_directory
from graphsage_dist.utils.versioned_json import read_json, write_json

STAMP_FILE = "stamp.json"  # records the commit at which the cache is valid


class CachedChunk(NamedTuple):
    """The cache file of one range of internal ids."""

    path: Path
    item_count: int  # of all nodes or relationships in the range, including those that the file omits
    is_cache_hit: bool


class ReadCache:
    """An Arrow file for each range of Neo4j's internal ids, in the subdirectories `nodes` and `transactions`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.validated_commit: Commit | None = None  # the latest commit when `track_commits` began

    @contextmanager
    def track_commits(self, database: Database) -> Iterator[None]:
        """Clear the cache if it is stale, and mark it as valid after the block if no other client committed meanwhile.

        Do all work on the graph inside this block, one command at a time.
        """
        stamp_path = self.directory / STAMP_FILE
        start_commit = database.read_last_commit()
        start_commit_count = database.commit_count
        if start_commit is None or _read_stamp(stamp_path) != start_commit:
            self.clear()
        self.validated_commit = start_commit
        yield
        if start_commit is None:
            return
        end_commit = database.read_last_commit()
        own_commit_count = database.commit_count - start_commit_count
        if end_commit == Commit(start_commit.database_id, start_commit.number + own_commit_count):
            write_json(stamp_path, {"valid_at": end_commit})

    def invalidate(self, item_type: str) -> None:
        """Delete the cached "nodes" or "transactions". Call it before changing such items in Neo4j."""
        remove_directory(self.directory / item_type)

    def invalidate_all(self) -> None:
        """Delete the cached nodes and transactions. Call it before changing or deleting a stored payment."""
        self.invalidate("nodes")
        self.invalidate("transactions")

    def clear(self) -> None:
        """Delete everything, including what an interrupted `invalidate` has left."""
        (self.directory / STAMP_FILE).unlink(missing_ok=True)
        shutil.rmtree(self.directory, ignore_errors=True)
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def fetch_chunk(self, name: str, query_key: str, read: Callable[[], tuple[pa.Table, int, bool]]) -> CachedChunk:
        """Return the cache file `name`. Rewrite it with `read()`, unless it was stored as final with this `query_key`.

        `read` returns (table, item count, is_final). A chunk is final if no addition to the graph can change it.
        """
        path = self.directory / f"{name}.arrow"
        if path.exists():
            metadata = open_chunk_file(path).schema.metadata
            if metadata[b"final"] == query_key.encode():
                return CachedChunk(path, int(metadata[b"count"]), is_cache_hit=True)
        table, item_count, is_final = read()
        table = table.replace_schema_metadata({"count": str(item_count), "final": query_key if is_final else ""})
        with atomic_write(path) as temporary_path, pa.ipc.new_file(temporary_path, table.schema) as writer:
            writer.write(table)
        return CachedChunk(path, item_count, is_cache_hit=False)


def open_chunk_file(path: Path) -> pa.Table:
    """Return a cache file as a memory-mapped table."""
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).read_all()


def _read_stamp(path: Path) -> tuple[str | int, ...]:
    return tuple(read_json(path).get("valid_at", ())) if path.exists() else ()
