"""Write the rows that could not be parsed to the CSV file that data.rejects names."""

import os
from pathlib import Path
from typing import Any

from graphsage_dist.errors import InputError
from graphsage_dist.source import Reading
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.output import write_csv

COLUMN_NAMES = ("file", "row", "column", "problem", "content")  # in the order of the fields of `Reject`
HEADER = ",".join(COLUMN_NAMES)
MAX_HEADER_LENGTH = 1000


def write_rejects(reading: Reading) -> None:
    """Append the rejected rows to the data.rejects file. Raise InputError if that file has any other content."""
    if not (reading.rejects and reading.rejected):
        return
    path = Path(reading.rejects).expanduser()
    rows: list[Any] = sorted(reading.rejected, key=lambda rejected_row: (rejected_row.file, rejected_row.row))
    try:
        path.touch(0o600)
        with path.open("r+", encoding="utf-8", errors="replace", newline="") as file:
            first_line = file.readline(MAX_HEADER_LENGTH)
            if first_line and first_line.strip("\ufeff\r\n") != HEADER:
                raise InputError(
                    f"data.rejects={reading.rejects} exists, and is not a file of rejected rows. Name a new file."
                )
            file.seek(0, os.SEEK_END)
            if first_line:  # the file already has its header, so a data row is passed as `columns`
                write_csv(file, rows[0], rows[1:])
            else:
                write_csv(file, COLUMN_NAMES, rows)
    except OSError as error:
        raise InputError(f"Cannot write data.rejects={reading.rejects}: {error.strerror}.") from None
    log.warning("  left out %s unreadable row(s), listed in %s", f"{len(reading.rejected):,}", path)
