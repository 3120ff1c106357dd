"""Locate a table's header row, and normalize its column names."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

MAX_HEADER_SEARCH_ROWS = 100
POSITION_PATTERN = r"#[1-9]\d*"  # a column given by its position, such as #1 for the first


class HeaderScore(NamedTuple):
    """How much a row resembles the expected header. Scores compare in field order, and higher is better."""

    match_count: int  # expected column names that the row contains
    cell_count: int  # non-empty cells


class Header(NamedTuple):
    """The row that was selected as a table's header."""

    score: HeaderScore
    row_index: int  # counted from 0, or -1 if the table has no header
    names: list[str]

    @property
    def first_data_index(self) -> int:
        """The index of the first row after the header, counted from 0."""
        return self.row_index + 1


def find_header(rows: Iterable[Sequence[str]], expected_names: Sequence[str], has_header: bool | None) -> Header:
    """Return the first of the leading `rows` that contains the most `expected_names`, which skips any title rows.

    If `has_header` is False, return a header of empty names. If no row contains an expected name, return the widest
    row, or the first row if `expected_names` is empty or includes a position.
    """
    leading_rows = list(islice(rows, MAX_HEADER_SEARCH_ROWS)) or [[]]
    if has_header is False:
        column_count = len(leading_rows[0])
        return Header(HeaderScore(0, column_count), row_index=-1, names=[""] * column_count)

    normalized_names = set(map(normalize_header_name, expected_names))
    match_counts = [len(normalized_names.intersection(map(normalize_header_name, row))) for row in leading_rows]
    cell_counts = [sum(map(bool, row)) for row in leading_rows]
    has_positions = any(re.fullmatch(POSITION_PATTERN, name) for name in expected_names)
    if any(match_counts):
        row_index = match_counts.index(max(match_counts))
    elif expected_names and not has_positions:
        # The widest row is the likeliest header, so the error about the missing column lists its names.
        row_index = cell_counts.index(max(cell_counts))
    else:
        row_index = 0
    score = HeaderScore(match_counts[row_index], cell_counts[row_index])
    return Header(score, row_index, names=[cell.strip() for cell in leading_rows[row_index]])


def normalize_header_name(name: str) -> str:
    """Return `name` case-folded, and without outer spaces or a byte order mark."""
    return name.strip(" \t\xa0\ufeff").casefold()


def make_unique_names(header: Sequence[str]) -> list[str]:
    """Return `header` with `column_N` for an empty name and the suffix `_N` on a duplicate, where N is the position."""
    unique_names: dict[str, None] = {}  # an ordered set
    for position, header_name in enumerate(header, start=1):
        name = header_name or f"column_{position}"
        while name in unique_names:
            name = f"{name}_{position}"
        unique_names[name] = None
    return list(unique_names)
