"""Parse the values of a request as `ingest` parses the cells of a CSV file, with the loaders' parsers.

Each value is parsed as a column of one cell, so that no other value can change its meaning. A value in its canonical
notation, such as a JSON number for an amount, bypasses the parsers, which take 100 times as long.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.errors import InputError
from graphsage_dist.features.column_encoder import ColumnEncoder
from graphsage_dist.graph.columns import BUILTIN_COLUMNS
from graphsage_dist.loaders.parsing.amounts import AmountParser
from graphsage_dist.loaders.parsing.cells import MAX_QUOTED_VALUE_LENGTH, CellParseError
from graphsage_dist.loaders.parsing.ids import parse_ids
from graphsage_dist.loaders.parsing.properties import PropertyParser, replace_missing_with_null
from graphsage_dist.loaders.parsing.timestamps import TimestampParser
from graphsage_dist.utils.time import EPOCH

MAX_TEXT_LENGTH = 4000
MAX_AMOUNT = 1e30  # exclusive; sums of amounts must fit in float32
MAX_CACHED_VALUES = 10_000
MILLISECOND = timedelta(milliseconds=1)
CANONICAL_TIMESTAMP = re.compile(
    r"(19[1-9]\d|20\d\d)-\d\d-\d\d([T ]([01]\d|2[0-3]):\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:[0-5]\d)?)?", re.ASCII
)
NUMBER_KINDS = ("number", "skewed")  # values of `ColumnEncoder.kind`
TEXT_KINDS = ("category", "hashed")


def parse_id(field_name: str, value: Any) -> str:
    """Return a node id as text. It keeps its padding, which `NodeLookup.trim_key` removes."""
    is_canonical = isinstance(value, str) and "E+" not in value and len(value) <= MAX_TEXT_LENGTH
    if is_canonical and value.strip():
        return value
    convert = _convert_float_id if isinstance(value, float) else parse_ids
    node_id = _parse_cell(field_name, value, convert, "Send the id as text")
    if node_id is None:
        raise InputError(f"{field_name} is empty. Give the node's id.")
    return node_id


def parse_amount(field_name: str, value: Any) -> float | None:
    """Return an amount, or None if `value` is null or empty."""
    amount = value
    if type(value) not in (int, float):
        amount = _parse_cell(field_name, value, _convert_amounts, "Send a JSON number, such as 1250.5")
    if amount is not None and not abs(amount) < MAX_AMOUNT:
        raise InputError(f"{field_name}: {_quote_value(value)} is not an amount below {MAX_AMOUNT}.")
    return None if amount is None else float(amount)


def parse_timestamp(field_name: str, value: Any) -> int | None:
    """Return milliseconds since 1970, rounded down as Neo4j does, or None if `value` is null or empty."""
    time = None
    if isinstance(value, str) and CANONICAL_TIMESTAMP.fullmatch(value):
        with suppress(ValueError):
            time = datetime.fromisoformat(value)
    time = time or _parse_cell(field_name, value, _convert_timestamps, "Send a time such as 2024-04-09T10:00:00Z")
    return None if time is None else (time.replace(tzinfo=time.tzinfo or UTC) - EPOCH) // MILLISECOND


class ColumnParser:
    """Checks and parses the `columns` of a request's transactions for a model's `encoders`.

    `stored_chunks` yields the stored values of those columns. The first chunk shows which hashed columns were ingested
    with their padding, as a Parquet file is.
    """

    def __init__(self, encoders: list[ColumnEncoder], stored_chunks: Iterator[pa.Table]) -> None:
        self._known_names = [encoder.name for encoder in encoders]
        self._encoders = {encoder.name: encoder for encoder in encoders if encoder.name not in BUILTIN_COLUMNS}
        self._categories = {
            name: set(encoder.categories) for name, encoder in self._encoders.items() if encoder.kind == "category"
        }
        hashed_names = [name for name, encoder in self._encoders.items() if encoder.kind == "hashed"]
        sample = next(stored_chunks, None) if hashed_names else None
        self._padded_names = {name for name in hashed_names if sample and _has_padding(sample[name])}

    def parse_columns(self, field_name: str, columns: dict[str, Any], is_link: bool) -> dict[str, Any]:
        """Return the parsed values. Raise InputError if a column is unknown, or absent unless `is_link` is set."""
        if columns.keys() != self._encoders.keys():
            self._check_names(field_name, columns, is_link)
        return {
            name: self._parse_value(f"{field_name}.{name}", encoder, columns.get(name))
            for name, encoder in self._encoders.items()
        }

    def list_unseen_categories(self, columns: dict[str, Any]) -> list[tuple[str, str]]:
        """Return the (name, value) of each of the parsed `columns` whose category did not occur in training."""
        texts = ((name, format_cell(columns.get(name))) for name in self._categories)
        return [(name, text) for name, text in texts if text is not None and text not in self._categories[name]]

    def _check_names(self, field_name: str, columns: dict[str, Any], is_link: bool) -> None:
        unknown_names = columns.keys() - self._known_names
        if unknown_names:
            raise InputError(
                f"{field_name}: the study does not use the column {_quote_value(min(unknown_names))}. "
                f"It uses {', '.join(map(repr, self._encoders)) or 'no columns'}."
            )
        absent_names = [name for name in self._encoders if name not in columns]
        if absent_names and not is_link:
            raise InputError(
                f"{field_name} lacks {', '.join(map(repr, absent_names))}, which the study uses "
                "(features.transactions). Give each value, or null if it is missing."
            )

    def _parse_value(self, field_name: str, encoder: ColumnEncoder, value: Any) -> Any:
        if value is None:
            return None
        if encoder.kind in NUMBER_KINDS:
            if type(value) is float or (type(value) is int and abs(value) < MAX_AMOUNT):
                return value
            return _parse_cell(field_name, value, _convert_numbers, "Send a JSON number, or null")
        if encoder.kind not in TEXT_KINDS:
            return _parse_cell(field_name, value, _convert_dates, "Send a date such as 2024-04-09, or null")
        text = _format_scalar(field_name, value)
        categories = self._categories.get(encoder.name)
        is_verbatim = encoder.name in self._padded_names if categories is None else text in categories
        if is_verbatim:
            return text or None
        if categories and categories <= {"true", "false"}:
            return _parse_cell(field_name, value, _convert_booleans, "Send true, false or null")
        return text.strip() or None


def format_cell(value: Any) -> str | None:
    """Return a number or a boolean as the text that the column encoder compares with its categories."""
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value).removesuffix(".0") if math.isfinite(value) else None


def _format_scalar(field_name: str, value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise InputError(f"{field_name}: {_quote_value(value)} is neither text nor a number. Send one value.")
    text = str(value) if type(value) is int else format_cell(value) or ""
    if len(text) > MAX_TEXT_LENGTH:
        raise InputError(f"{field_name}: {_quote_value(value)} is longer than {MAX_TEXT_LENGTH} characters.")
    return text


def _parse_cell(field_name: str, value: Any, convert: Callable[[pa.Array], pa.Array], advice: str) -> Any:
    """Return the result of `convert` for `value` as a trimmed cell of text, or None if it is null or empty."""
    text = "" if value is None else _format_scalar(field_name, value).strip()
    try:
        return _convert_text(convert, text) if text else None
    except (CellParseError, pa.ArrowInvalid) as error:
        problem = f"{_quote_value(text)} is invalid"
        if isinstance(error, CellParseError):
            problem = error.problem if error.cells is None else error.describe_cell(0)
        cause = re.sub(r"\. [A-Z][^']*$", "", problem)  # without the loader's advice, which is about files
        raise InputError(f"{field_name}: {cause}. {advice}.") from None


@lru_cache(MAX_CACHED_VALUES)
def _convert_text(convert: Callable[[pa.Array], pa.Array], text: str) -> Any:
    return convert(pa.array([text], pa.string()))[0].as_py()


def _run_parser(parser: AmountParser | TimestampParser | PropertyParser, cells: pa.Array) -> pa.Array:
    parser.observe_batch(cells)
    return parser.parse_batch(cells)


def _convert_float_id(cells: pa.Array) -> pa.Array:
    return parse_ids(cells.cast(pa.float64()))


def _convert_amounts(cells: pa.Array) -> pa.Array:
    return _run_parser(AmountParser("auto", "data"), cells)


def _convert_timestamps(cells: pa.Array) -> pa.Array:
    return _run_parser(TimestampParser(None, "data"), cells)


def _convert_property(cells: pa.Array) -> pa.Array:
    """Convert a cell of a column that is not text, in which a marker such as NA is a missing value."""
    return _run_parser(PropertyParser(None), replace_missing_with_null(cells))


def _convert_booleans(cells: pa.Array) -> pa.Array:
    return _convert_property(cells).cast(pa.string())


def _convert_numbers(cells: pa.Array) -> pa.Array:
    values = _convert_property(cells)
    if values.null_count or values.type in (pa.int64(), pa.float64()):
        return values
    raise CellParseError("is not a number, or its mark may be for decimals or thousands", cells=cells)


def _convert_dates(cells: pa.Array) -> pa.Array:
    """Return ISO 8601 text. A cell that is in that format already keeps its local time."""
    values = _convert_property(cells).cast(pa.string())
    try:
        ColumnEncoder("", "date", []).encode(pa.chunked_array([values]))
    except InputError:
        return _convert_timestamps(cells).cast(pa.timestamp("s"), safe=False).cast(pa.string())
    return values


def _has_padding(column: pa.ChunkedArray) -> bool:
    return column.type == pa.string() and not column.equals(pc.utf8_trim_whitespace(column))


def _quote_value(value: Any) -> str:
    return repr(str(value)[:MAX_QUOTED_VALUE_LENGTH])
