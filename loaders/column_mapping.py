"""Map a role, such as `source` or `amount`, to one column of a file or to a template that joins several."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from .formats.header import POSITION_PATTERN
from .formats.rows import TableFile
from .parsing.cells import cast_to_text
from .parsing.ids import parse_ids

# A field of a template such as {bank:d}-{account}. The flag :d strips leading zeros.
FIELD_PATTERN = r"\{(?P<name>[^{}]+?)(?P<integer_flag>:d)?\}"


class ColumnSpec(NamedTuple):
    """The user's setting for one role, before it is matched to a file."""

    expression: str  # a column name, a position such as #1, or a template
    advice: str  # ends the error message if the file lacks a column


class TemplateField(NamedTuple):
    """One column of a template."""

    column_name: str
    strips_leading_zeros: bool = False
    prefix: str = ""  # the literal text before the field


@dataclass(frozen=True)
class ColumnTemplate:
    """A `ColumnSpec` that is resolved to the columns of one file. A plain column is a template with one field."""

    fields: list[TemplateField]
    suffix: str = ""  # the literal text after the last field

    @classmethod
    def from_spec(cls, spec: ColumnSpec, table_file: TableFile) -> Self:
        """Resolve `spec`, or raise `InputError`. A column whose name looks like a template takes precedence."""
        matches = list(re.finditer(FIELD_PATTERN, spec.expression))
        if table_file.has_column(spec.expression) or not matches:
            return cls([TemplateField(table_file.resolve_column(spec.expression, spec.advice))])

        fields = []
        offset = 0
        for match in matches:
            column_name = table_file.resolve_column(match["name"], spec.advice)
            prefix = spec.expression[offset : match.start()]
            fields.append(TemplateField(column_name, bool(match["integer_flag"]), prefix))
            offset = match.end()
        return cls(fields, suffix=spec.expression[offset:])

    @property
    def column_names(self) -> list[str]:
        """The names of the file's columns that the template reads."""
        return [field.column_name for field in self.fields]

    @property
    def label(self) -> str:
        """The column names as `inspect` and error messages show them, such as "bank + account"."""
        return " + ".join(self.column_names)

    def extract_cells(self, batch: pa.RecordBatch, validate_ids: bool = True) -> pa.Array:
        """Return a plain column unchanged, or else the template's text for each row of `batch`.

        With `validate_ids`, a field that looks like a rounded id raises `CellParseError`.
        """
        first_field = self.fields[0]
        has_literal_text = bool(first_field.prefix or self.suffix)
        if len(self.fields) == 1 and not has_literal_text and not first_field.strips_leading_zeros:
            return batch[first_field.column_name]

        convert_cells = parse_ids if validate_ids else cast_to_text
        segments = []
        for field in self.fields:
            cells = convert_cells(batch[field.column_name])
            if field.strips_leading_zeros:
                cells = pc.replace_substring_regex(cells, r"^0+(\d)", r"\1")
            segments += [field.prefix, cells]
        return pc.binary_join_element_wise(*segments, self.suffix, "")


def list_field_names(expression: str) -> list[str]:
    """Return the column names in a template, or an empty list if `expression` is not a template."""
    return [match["name"] for match in re.finditer(FIELD_PATTERN, expression)]


def list_candidate_names(expression: str) -> list[str]:
    """Return every header name that `expression` may refer to: the expression itself, and then its fields."""
    return [expression, *list_field_names(expression)]


def has_columns(table_file: TableFile, expression: str) -> bool:
    """Return whether the file has a column named `expression`, or all the columns of that template."""
    if table_file.has_column(expression):
        return True
    field_names = list_field_names(expression)
    return bool(field_names) and all(map(table_file.has_column, field_names))


def is_positional(expression: str) -> bool:
    """Return whether `expression` refers to columns only by position, such as `#1` or `{#1}-{#2}`."""
    names = list_field_names(expression) or [expression]
    return all(re.fullmatch(POSITION_PATTERN, name) for name in names)
