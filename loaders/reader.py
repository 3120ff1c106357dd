"""Read one table in two passes: the first infers each column's format, and the second converts the cells."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.errors import InputError
from graphsage_dist.graph.columns import TRANSACTION_ID_COLUMN, is_label
from graphsage_dist.source import INTEGER_PATTERN, Reject

from .column_mapping import ColumnSpec, ColumnTemplate, is_positional
from .formats.header import normalize_header_name
from .formats.rows import MAX_REJECTS, TOTAL_ROW_PATTERN, RowBatch, TableFile
from .options import TableOptions
from .parsing.amounts import AmountParser
from .parsing.cells import CellParseError, cast_to_text, find_first_true, is_text, raise_for_invalid_cells
from .parsing.ids import normalize_transaction_ids, parse_ids
from .parsing.properties import PropertyParser
from .parsing.timestamps import TimestampParser

KEY_ROLES = ("source", "target", "timestamp", "id")  # the roles that distinguish data from subtotals and headers
MAX_QUOTED_ROW_LENGTH = 100  # characters of a row in an error message


class ParsedBatch(NamedTuple):
    """The converted columns of consecutive valid rows."""

    mapped_columns: dict[str, pa.Array]  # by role
    property_columns: dict[str, pa.Array]  # the unmapped columns, by name
    skipped_count: int  # blank rows, subtotals and repeated headers


class TableReader:
    """Converts the cells of one `TableFile`. Call `infer_formats` before `parse_batches`.

    A role is the meaning of a mapped column, such as `source`, `amount` or `id`. All other columns are properties.
    """

    def __init__(
        self,
        table_file: TableFile,
        options: TableOptions,
        config_key: str,
        specs_by_role: dict[str, ColumnSpec],
        labels: Sequence[str],
        rejected_rows: list[Reject] | None,
    ) -> None:
        """Resolve `specs_by_role` to columns. Raise `InputError` if one is missing or is among the `labels`.

        `config_key` is the prefix of the `options` in messages. Invalid rows are appended to `rejected_rows`; if that
        is None, the first one raises `InputError`.
        """
        self.table_file = table_file
        self.templates = {role: ColumnTemplate.from_spec(spec, table_file) for role, spec in specs_by_role.items()}
        mapped_names = self.get_column_names(*self.templates)

        is_mapped_by_position = all(is_positional(spec.expression) for spec in specs_by_role.values())
        if is_mapped_by_position and options.header is None and not table_file.has_schema:
            raise InputError(
                f"The first row of {table_file.location} may be a header or data. "
                f"Set {config_key}.header=true or false."
            )
        for name in mapped_names:
            if is_label(name, labels):
                raise InputError(f"{name!r} is a label, so it cannot shape the graph. Check {config_key}.columns.")

        present_names = filter(table_file.has_column, options.drop)
        dropped_names = {table_file.resolve_column(name, f"Check {config_key}.drop.") for name in present_names}
        self.dropped_names = sorted(dropped_names.difference(mapped_names))

        excluded_names = dropped_names.union(mapped_names)
        property_names = [name for name in table_file.column_names if name not in excluded_names]
        self.property_parsers = {name: PropertyParser(options.day_first) for name in property_names}
        self.amount_parser = AmountParser(options.decimal, config_key)
        self.timestamp_parser = TimestampParser(options.day_first, config_key)
        self._parsers_by_role: dict[str, AmountParser | TimestampParser] = {
            "amount": self.amount_parser,
            "timestamp": self.timestamp_parser,
        }
        self._has_integer_transaction_ids = True
        self._rejected_rows = rejected_rows
        self._rejected_count = 0  # in this file; `rejected_rows` is shared between files

    @property
    def is_update_table(self) -> bool:
        """Whether the rows hold new values for known transactions, rather than transactions or node attributes."""
        return "source" not in self.templates and "id" not in self.templates

    def get_column_names(self, *roles: str) -> list[str]:
        """Return the names of the columns that are mapped to the `roles`, ignoring any role that is not mapped."""
        names = []
        for role in roles:
            if role in self.templates:
                names += self.templates[role].column_names
        return names

    def infer_formats(self) -> None:
        """Run the first pass, in which each parser observes every batch to infer its column's format."""
        for batch in self._read_data_rows():
            if self._rejected_rows is None:
                # Fail early. If rows may be rejected, the second pass records them.
                self._reject_rows(batch.malformed_rows)
            try:
                self._observe_batch(batch.cells)
            except CellParseError as error:
                raise self._build_input_error(error, batch) from None

    def parse_batches(self) -> Iterator[ParsedBatch]:
        """Run the second pass, and yield the valid rows. A property column that is entirely empty is omitted."""
        for parser in self.property_parsers.values():
            parser.decimal_marks = self.amount_parser.candidates
            _propagate_format([self.timestamp_parser], [parser.timestamp_parser])

        for batch in self._read_data_rows():
            self._reject_rows(batch.malformed_rows)
            mapped_columns, valid_cells = self._parse_mapped_columns(batch)
            property_columns = {}
            for name, parser in self.property_parsers.items():
                if parser.has_cells:
                    property_columns[name] = parser.parse_batch(valid_cells[name])
            yield ParsedBatch(mapped_columns, property_columns, batch.skipped_count)

    def describe_mapping(self) -> dict[str, dict[str, str]]:
        """Return the column and the inferred format of each role and property, as `inspect` prints them."""
        mapping = {}
        for role, template in self.templates.items():
            mapping[role] = {"column": template.label, "read_as": str(self._parsers_by_role.get(role, "text"))}
        for name, parser in self.property_parsers.items():
            if parser.has_cells:
                mapping[f"property {name}"] = {"column": name, "read_as": parser.format.value}
        return mapping

    def _observe_batch(self, cells: pa.RecordBatch) -> None:
        for role, parser in self._parsers_by_role.items():
            if role in self.templates:
                template = self.templates[role]
                with _annotate_parse_errors(template.label):
                    parser.observe_batch(template.extract_cells(cells, validate_ids=False))

        for name, property_parser in self.property_parsers.items():
            with _annotate_parse_errors(name):
                property_parser.observe_batch(cells[name])

        if TRANSACTION_ID_COLUMN in self.templates and self._has_integer_transaction_ids:
            template = self.templates[TRANSACTION_ID_COLUMN]
            with _annotate_parse_errors(template.label):
                ids = cast_to_text(template.extract_cells(cells, validate_ids=False))
            is_integer = pc.match_substring_regex(normalize_transaction_ids(ids), INTEGER_PATTERN)
            self._has_integer_transaction_ids = pc.all(is_integer, min_count=0).as_py()

    def _parse_mapped_columns(self, batch: RowBatch) -> tuple[dict[str, pa.Array], pa.RecordBatch]:
        """Return the parsed columns by role, and the raw cells of the same rows.

        A parser reports one kind of problem at a time, so this rejects those rows and retries until none is invalid.
        """
        while True:
            try:
                mapped_columns = {role: self._parse_role(role, batch.cells) for role in self.templates}
            except CellParseError as error:
                if error.is_fatal or self._rejected_rows is None:
                    raise self._build_input_error(error, batch) from None
                invalid_mask = np.asarray(error.invalid_mask)
                invalid_indices = np.flatnonzero(invalid_mask)[: MAX_REJECTS + 1]  # enough to exceed the limit
                self._reject_rows(self._build_rejects(error, batch, invalid_indices))
                batch = batch.drop_rows(invalid_mask)
            else:
                return mapped_columns, batch.cells

    def _parse_role(self, role: str, cells: pa.RecordBatch) -> pa.Array:
        template = self.templates[role]
        with _annotate_parse_errors(template.label):
            column = template.extract_cells(cells)
            if role == TRANSACTION_ID_COLUMN:
                return self._parse_transaction_ids(column)
            if column.null_count:
                raise_for_invalid_cells(column.is_null(), column, "it is empty")
            if role in self._parsers_by_role:
                return self._parsers_by_role[role].parse_batch(column)
            return parse_ids(column)

    def _parse_transaction_ids(self, column: pa.Array) -> pa.Array:
        """Return int64 ids if the whole file has integers, and else strings. Only an update table requires an id."""
        ids = normalize_transaction_ids(parse_ids(column))
        if self.is_update_table:
            problem = "it is empty" if column.null_count else "is no transaction id"
            raise_for_invalid_cells(ids.is_null(), column, problem)
        return ids.cast(pa.int64() if self._has_integer_transaction_ids else pa.string())

    def _read_data_rows(self) -> Iterator[RowBatch]:
        """Yield the file's batches without blank rows, subtotals and repeated headers."""
        key_names = self.get_column_names(*KEY_ROLES) or self.get_column_names(TRANSACTION_ID_COLUMN)
        # A subtotal of transactions has an amount, but no endpoints and no time. In other tables, every column counts.
        blank_check_names = key_names if "source" in self.templates else self.table_file.column_names
        header_by_name = dict(zip(self.table_file.column_names, self.table_file.header, strict=True))

        for batch in self.table_file.read_batches():
            skip_mask = _find_blank_or_subtotal_rows(batch.cells, blank_check_names)
            skip_mask |= _find_repeated_headers(batch.cells, key_names, header_by_name)
            yield batch.drop_rows(skip_mask)._replace(
                skipped_count=batch.skipped_count + int(skip_mask.sum()),
                malformed_rows=[self._quote_or_redact_row(reject) for reject in batch.malformed_rows],
            )

    def _quote_or_redact_row(self, reject: Reject) -> Reject:
        """Add a malformed row's text to its message, unless that could reveal the value of a dropped column."""
        if self.dropped_names:
            return reject._replace(content="")
        return reject._replace(problem=f"{reject.problem}: {reject.content[:MAX_QUOTED_ROW_LENGTH]!r}")

    def _build_rejects(self, error: CellParseError, batch: RowBatch, row_indices: np.ndarray) -> list[Reject]:
        """Return a `Reject` for each of the `row_indices` in `batch`, with its cells as JSON."""
        rows = batch.cells.drop_columns(self.dropped_names).take(row_indices).to_pylist()
        return [
            Reject(
                file=self.table_file.location,
                row=int(batch.row_numbers[row_index]),
                column=error.column_name,
                problem=error.describe_cell(row_index),
                content=json.dumps(row, ensure_ascii=False, default=str),
            )
            for row_index, row in zip(row_indices, rows, strict=True)
        ]

    def _build_input_error(self, error: CellParseError, batch: RowBatch) -> InputError:
        """Convert `error` to an `InputError`, which names the first invalid row if there is one."""
        if error.invalid_mask is None:
            return InputError(f"{self.table_file.location}, column {error.column_name!r}: {error.problem}.")
        [reject] = self._build_rejects(error, batch, np.array([find_first_true(error.invalid_mask)]))
        return InputError(str(reject) if error.is_fatal else reject.error_message)

    def _reject_rows(self, rejects: Sequence[Reject]) -> None:
        """Record the `rejects`. Raise `InputError` if none is allowed, or if the file exceeds `MAX_REJECTS`."""
        if not rejects:
            return
        if self._rejected_rows is None:
            raise InputError(rejects[0].error_message)
        self._rejected_rows.extend(rejects)
        self._rejected_count += len(rejects)
        if self._rejected_count > MAX_REJECTS:
            raise InputError(f"{rejects[0]} That is one of over {MAX_REJECTS:,} unreadable rows, which is the limit.")


def reconcile_formats(readers: Sequence[TableReader]) -> None:
    """Give each file whose format is ambiguous the format of the table's other files, and require one currency."""
    currencies: set[str] = set()
    property_date_parsers: dict[str, list[TimestampParser]] = {}
    for reader in readers:
        currencies |= reader.amount_parser.currencies
        for name, parser in reader.property_parsers.items():
            property_date_parsers.setdefault(name, []).append(parser.timestamp_parser)
    if len(currencies) > 1:
        raise InputError(
            f"{readers[0].table_file.location} and the files beside it mix {' and '.join(sorted(currencies))}. "
            "Convert them to one currency."
        )

    amount_parsers = [reader.amount_parser for reader in readers]
    _propagate_format(amount_parsers, amount_parsers)
    timestamp_parsers = [reader.timestamp_parser for reader in readers]
    for parsers in (timestamp_parsers, *property_date_parsers.values()):
        _propagate_format(parsers, parsers)


def _propagate_format[Parser: (AmountParser, TimestampParser)](
    reference_parsers: Sequence[Parser], target_parsers: Sequence[Parser]
) -> None:
    """If all unambiguous `reference_parsers` have the same format, assign it to the ambiguous `target_parsers`."""
    formats = {parser.candidates[0] for parser in reference_parsers if len(parser.candidates) == 1}
    if len(formats) != 1:
        return
    for parser in target_parsers:
        if len(parser.candidates) > 1:
            parser.candidates = list(formats)


@contextmanager
def _annotate_parse_errors(column_name: str) -> Iterator[None]:
    try:
        yield
    except CellParseError as error:
        error.column_name = column_name
        raise


def _find_blank_or_subtotal_rows(cells: pa.RecordBatch, column_names: Sequence[str]) -> np.ndarray:
    """Return a mask of the rows whose named columns are all null or a word such as Total, with at least one null."""
    columns = [cells[name] for name in column_names]
    if not any(column.null_count for column in columns):
        return np.zeros(len(cells), bool)
    is_all_null_or_total = np.ones(len(cells), bool)
    has_null = np.zeros(len(cells), bool)
    for column in columns:
        is_null = np.asarray(column.is_null())
        has_null |= is_null
        if is_text(column):
            is_all_null_or_total &= np.asarray(pc.match_substring_regex(column, TOTAL_ROW_PATTERN).fill_null(True))
        else:
            is_all_null_or_total &= is_null
    return is_all_null_or_total & has_null


def _find_repeated_headers(cells: pa.RecordBatch, key_names: list[str], header_by_name: dict[str, str]) -> np.ndarray:
    """Return a mask of the rows that repeat the header in all the key columns, as concatenated files do."""
    mask = np.zeros(len(cells), bool)
    last_name = key_names[-1]
    if not header_by_name[last_name] or not all(is_text(cells[name]) for name in key_names):
        return mask
    expected_values = [normalize_header_name(header_by_name[name]) for name in key_names]
    # A vectorized test of one column leaves few rows to compare. `ends_with` allows for a byte order mark.
    is_candidate = pc.ends_with(cells[last_name], header_by_name[last_name]).fill_null(False)
    for row_index in np.flatnonzero(is_candidate):
        values = [normalize_header_name(cells[name][row_index].as_py() or "") for name in key_names]
        mask[row_index] = values == expected_values
    return mask
