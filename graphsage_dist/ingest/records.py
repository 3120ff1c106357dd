"""The record that the load ledger keeps for each file. `database.ledger` stores it, and describes the states."""

import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, Literal, Self

# The properties of a ledger node. `details` is the JSON of all other fields of its record.
LOAD_PROPERTIES = ("load", "file", "state", "progress", "details")
TIME_RESOLUTIONS = (1, 1000, 1_000_000, 60_000_000, 86_400_000_000)  # in microseconds, up to a day


class LoadState(StrEnum):
    """The state of a load. A PENDING load is written, but its refresh has not passed all checks yet."""

    WRITING = "writing"
    PENDING = "pending"
    COMMITTED = "committed"
    REMOVING = "removing"
    REMOVED = "removed"

    @property
    def is_unfinished(self) -> bool:
        return self not in (LoadState.COMMITTED, LoadState.REMOVED)


@dataclass(frozen=True)
class Coverage:
    """What deduplication needs to know about a load without reading its rows. Times are microseconds since 1970."""

    first_time: int | None = None
    last_time: int | None = None
    time_resolution: int = 1  # every timestamp is a multiple of this
    has_undated_rows: bool = False
    has_rows_without_id: bool = False


@dataclass(frozen=True)
class LoadRecord:
    """One load. The field names are the stored format."""

    load: int
    file: str | None  # None for a load that predates the ledger (graph format 1 or 2)
    state: LoadState
    progress: int = 0  # up to 2 * row_count: pass 1 creates payments, and pass 2 adds this load to stored duplicates
    kind: Literal["transactions", "updates"] = "transactions"
    sequence: int = 0  # orders the loads by the time at which they began
    is_from_refresh: bool = False
    was_refused: bool = False
    row_count: int = 0
    payment_count: int = 0  # the rows that are neither repeated within the file nor of an erased node
    changed_count: int = 0  # stored payments whose values it changed
    unmatched_count: int = 0  # rows of an update table whose transaction id was not in the graph
    allows_corrections: bool = False
    content_hash: int | None = None  # of all columns, in any row order; None if the load predates the ledger
    payments_hash: int | None = None  # of the endpoints, amounts and times alone
    plan_hash: int | None = None  # of the row order, and of which rows are new
    coverage: Coverage = Coverage()
    settings: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"load {self.load} ({self.file})" if self.file else f"load {self.load}"

    @classmethod
    def from_properties(cls, properties: dict[str, Any]) -> Self:
        """Return the record that a ledger node with these `properties` stores."""
        details = json.loads(properties["details"])
        details["coverage"] = Coverage(**details["coverage"])
        state = LoadState(properties["state"])
        return cls(properties["load"], properties.get("file"), state, properties["progress"], **details)

    def to_properties(self) -> dict[str, Any]:
        """Return the properties of the ledger node for this record."""
        details = asdict(self)
        properties = {name: details.pop(name) for name in LOAD_PROPERTIES[:-1]}
        return properties | {"state": str(self.state), "details": json.dumps(details)}
