"""Print results on standard output: as an aligned table for a terminal, or as CSV or JSON for a program.

An `output_format` is "table", "csv", "json", or "auto", which means "table" if standard output is a terminal.
"""

import csv
import json
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TextIO

MAX_CELL_WIDTH = 80
DECIMAL_PLACES = 4  # of a float in a table


def print_rows(
    columns: Sequence[str],
    rows: Sequence[Sequence[Any]],
    output_format: str,
    max_cell_width: int | None = MAX_CELL_WIDTH,
) -> None:
    """Print `rows` as a JSON array of objects, as a table, or else as CSV. Only a table's cells are truncated."""
    if output_format == "json":
        print(json.dumps([dict(zip(columns, row, strict=True)) for row in rows]))
    elif not columns:
        return
    elif is_table_format(output_format):
        print(format_table(columns, rows, max_cell_width))
    else:
        write_csv(sys.stdout, columns, rows)


def write_csv(file: TextIO, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Write a header and `rows` as CSV with LF line endings, and escape text that looks like a formula."""
    # The csv module quotes a value with a carriage return only if the line terminator contains one.
    writer = csv.writer(_UnixNewlineWriter(file), lineterminator="\r\n")
    for row in [columns, *rows]:
        writer.writerow([format_spreadsheet_cell(value) for value in row])


def print_summary(summary: dict[str, Any], output_format: str) -> None:
    """Print a command's result as one JSON object, or as aligned lines and a table for each nested dictionary."""
    if not is_table_format(output_format):
        print(json.dumps(summary))
        return
    sections = {key: value for key, value in summary.items() if isinstance(value, dict) and value}
    key_width = max(map(len, summary))
    for key, value in summary.items():
        if key not in sections:
            print(f"{key:{key_width}}  {_format_table_cell(value, None)}")
    for title, section in sections.items():
        rows = [{title: name, **_to_named_cells(value)} for name, value in section.items()]
        print("\n" + format_table(list(rows[0]), [list(row.values()) for row in rows]))


def format_table(
    columns: Sequence[str], rows: Sequence[Sequence[Any]], max_cell_width: int | None = MAX_CELL_WIDTH
) -> str:
    """Return the header and `rows` as left-aligned text. `max_cell_width` is in characters, and None for no limit."""
    lines = [[_format_table_cell(value, max_cell_width) for value in row] for row in [columns, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["─" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in lines)


def escape_control_characters(text: str) -> str:
    """Return `text` with a backslash escape for each control character, which a terminal would interpret."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_spreadsheet_cell(value: Any) -> str:
    """Return `value` as text, with a leading apostrophe if a spreadsheet would evaluate it as a formula."""
    if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value):
        is_signed_number = re.fullmatch(r"[+-][\d.]+", value)
        if not is_signed_number:
            return f"'{value}"
    return _to_text(value)


def is_table_format(output_format: str) -> bool:
    return output_format == "table" or (output_format == "auto" and sys.stdout.isatty())


def _to_named_cells(value: Any) -> dict[str, Any]:
    """Return the cells, by column name, for one entry of a summary's nested dictionary."""
    if isinstance(value, dict):
        return value
    column_name = "count" if isinstance(value, int) else ""
    return {column_name: value}


def _to_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def _format_table_cell(value: Any, max_width: int | None) -> str:
    if isinstance(value, float) and abs(value) >= 10**-DECIMAL_PLACES:  # a smaller one would be rounded to zero
        value = round(value, DECIMAL_PLACES)
    text = escape_control_characters(_to_text(value))
    if max_width and len(text) > max_width:
        return text[: max_width - 1] + "…"
    return text


class _UnixNewlineWriter(NamedTuple):
    """A wrapper of a text file that replaces the CRLF at the end of each written line with LF."""

    file: TextIO

    def write(self, line: str) -> None:
        self.file.write(line.removesuffix("\r\n") + "\n")
