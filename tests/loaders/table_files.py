"""Helpers that write small input files, and read them back through the table loader."""

import openpyxl
import pyarrow as pa
from graphsage_dist.loaders.table import Table

COLUMN_NAMES = ["source", "target", "amount", "timestamp"]


def build_header(*extra_names):
    """Return a CSV header line that has the required columns, followed by `extra_names`."""
    return ",".join([*COLUMN_NAMES, *extra_names]) + "\n"


HEADER = build_header()


def read_columns(source):
    """Return all transactions of `source` as lists, by column name."""
    batches = [batch for batch, _skipped_count in source.transactions()]
    return pa.concat_tables(batches).to_pydict()


def read_path(path, **settings):
    """Return the transactions at `path` as lists, by column name. The `settings` are fields of `Table`."""
    return read_columns(Table(str(path), **settings))


def write_file(path, content):
    """Write bytes, or text as UTF-8, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_workbook(path, **rows_by_sheet):
    """Write an Excel workbook with one sheet for each keyword argument, and return `path`."""
    workbook = openpyxl.Workbook()
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path
