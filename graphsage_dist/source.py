"""The interface between loaders and ingestion. The setting `data._target_` names a class that implements `Source`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

# The leading columns of every batch of transactions.
TRANSACTIONS = pa.schema(
    {
        "source": pa.string(),
        "source_type": pa.string(),
        "target": pa.string(),
        "target_type": pa.string(),
        "relationship": pa.string(),
        "amount": pa.float64(),
        "timestamp": pa.timestamp("us", "UTC"),
    }
)
LEDGER_PROPERTIES = ("_load", "_also", "_updated_by", "_previous")  # record which loads wrote a relationship
NODE_KEY_COLUMNS = ("type", "id")  # the columns that identify a node
TEST_ID_PREFIX = "test-"  # the prefix of generated node ids in the test period of NVIDIA's layout
INTEGER_PATTERN = r"^(0|-?[1-9]\d{0,17})$"  # matches text that survives a round trip through int64
Batches = Iterator[tuple[pa.Table, int]]  # (batch, count of rows skipped while reading it)


class Source(Protocol):
    """A provider of transactions and node attributes.

    A source may also define `reading()`, which returns a `Reading` and is then called instead of these two methods.
    If it has a `size` (a `graph.schema.Size`), data too large for the machine is rejected before it is read.
    """

    def transactions(self) -> Batches:
        """Yield batches of transactions, each with the count of rows that were skipped while reading it.

        A batch has the columns of `TRANSACTIONS`, followed by any others as string, int64, float64 or bool. In
        the schema's columns, only the amount and timestamp of a link (such as a shared device) may be null. An optional
        column `transaction_id` identifies each payment.
        """

    def attributes(self) -> pa.Table | None:
        """Return the node attributes (`id`, optionally `type`, and any other columns), or None if there are none."""


class Reject(NamedTuple):
    """A row that could not be parsed. The field names are the header of the `data.rejects` file."""

    file: str
    row: int  # counted from 1, as in a spreadsheet
    column: str | None  # None if the row has the wrong number of cells
    problem: str
    content: str  # the row as text, without the dropped columns

    def __str__(self) -> str:
        location = f"{self.file}, row {self.row}"
        if self.column:
            location += f", column {self.column!r}"
        return f"{location}: {self.problem}."

    @property
    def error_message(self) -> str:
        """The message with which this row stops a load when `data.rejects` is not set."""
        return f"{self} To load the other rows, set data.rejects=FILE."


@dataclass(frozen=True)
class Reading:
    """The data of a source, and the options for ingesting it.

    A load is one ingested file, and the ledger is Neo4j's record of all loads.
    `files` is lazy, so `mapping` and `rejected` are complete only after all its batches have been consumed.
    """

    files: Iterable[tuple[str, Batches]]  # each file's name and batches; every file is a separate load
    attributes: pa.Table | None  # as `Source.attributes` returns them
    labels: Sequence[str] = ()  # columns that must never become features
    mapping: Callable[[], dict[str, Any]] = dict  # describes how each column was parsed, for `inspect`
    rejected: Sequence[Reject] = ()  # the rows that could not be parsed
    rejects: str | None = None  # the path of the CSV file that receives the `rejected` rows
    lists_nodes: bool = False  # whether a row of `attributes` creates a node even if it has no transaction
    overlap: bool | None = False  # data.overlap: whether equal rows without ids in two files are one payment
    separates_files: bool = False  # data.overlap=false: load a file even if one with another name has the same rows
    allows_corrections: bool = False  # data.corrections: whether a row may change a stored payment
    # Each update table's name and rows (transaction_id and new values); every table is a separate load.
    update_tables: Iterable[tuple[str, pa.Table]] = ()
    settings: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # JSON for the ledger, by file name
    dropped_columns: Sequence[str] = ()  # transaction columns that this load and all later ones omit
    dropped_attributes: Sequence[str] = ()  # node attributes that this load and all later ones omit
    kept_columns: Sequence[str] = ()  # data.keep: columns to store although an earlier load dropped them

    def chain_batches(self) -> Batches:
        """Yield the batches of all `files` in order."""
        for _name, batches in self.files:
            yield from batches


@dataclass(frozen=True)
class LoadHistory:
    """The settings and dropped columns of earlier loads, as the ledger records them."""

    settings: Sequence[tuple[str, dict[str, Any]]] = ()  # each file's name and `Reading.settings`, newest first
    dropped_columns: Sequence[str] = ()
    dropped_attributes: Sequence[str] = ()


def has_input(source: Source | None) -> bool:
    """Return whether `source` has data to read. A loader without a path, as with `data=nvidia` alone, has none."""
    if source is None:
        return False
    if hasattr(source, "is_unset"):
        return not source.is_unset
    if hasattr(source, "path"):
        return source.path is not None
    return True


def read_source(source: Source) -> Reading:
    """Return `source.reading()` if it applies, or else a `Reading` built from the two methods of `Source`."""
    if _is_reading_preferred(type(source)):
        return source.reading()  # type: ignore[attr-defined]
    return Reading(files=[("the data", source.transactions())], attributes=source.attributes())


def _is_reading_preferred(source_class: type) -> bool:
    """Return whether `reading` exists, and would not bypass a subclass's own `transactions` or `attributes`."""
    for base_class in source_class.__mro__:
        members = vars(base_class)
        if "reading" in members:
            return True
        if "transactions" in members or "attributes" in members:
            return False
    return False
