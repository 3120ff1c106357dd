"""Open an input file with the reader for its format, and convert the reader's exceptions to `InputError`."""

import csv
import lzma
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath

import pyarrow as pa

from graphsage_dist.config import declare_setting
from graphsage_dist.errors import InputError

from ..discovery import InputFile
from .delimited import open_delimited
from .parquet import open_parquet
from .rows import RowBatch, TableFile

ARROW_CODECS_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
# Decompression bomb limit: MAX_COMPRESSION_RATIO applies once a file has expanded beyond MAX_UNCHECKED_BYTES.
MAX_UNCHECKED_BYTES = 1 << 28
MAX_COMPRESSION_RATIO = 500

SIGNATURE_BYTES = 4
ZIP_SIGNATURE = b"PK\x03\x04"
XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"
PARQUET_SIGNATURE = b"PAR1"
WORKBOOK_MEMBERS = {"[Content_Types].xml", "content.xml"}  # either one marks a ZIP archive as a workbook


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """The settings that are needed to open a file and find its header."""

    encoding: str = declare_setting("utf-8", "The encoding of a text file, such as windows-1252.")
    sheet: str | None = declare_setting(
        None, "A workbook's sheet, or a pattern such as *, if several have the columns."
    )
    header: bool | None = declare_setting(
        None, "Whether the first row is a header, if all columns are mapped by position."
    )


def open_table_files(
    input_file: InputFile, options: FileOptions, config_key: str, expected_names: Sequence[str]
) -> list[TableFile]:
    """Return the tables in `input_file`: one for each selected sheet of a workbook, and otherwise exactly one.

    The first bytes determine the format. `expected_names` are the column names that identify the header row.
    `config_key` is the prefix of the `options` in error messages, such as `data`.
    """
    location = str(input_file)
    with _translate_errors(location, options, config_key), input_file.open() as stream:
        signature = stream.read(SIGNATURE_BYTES)
        file_size = stream.size()
        members = _list_archive_members(stream) if signature == ZIP_SIGNATURE else []

        if signature == XLS_SIGNATURE or WORKBOOK_MEMBERS.intersection(members):
            from .workbook import open_sheets  # imported here because only workbooks need fastexcel

            workbook_bytes = stream.read_at(file_size, 0)
            return open_sheets(location, workbook_bytes, options.sheet, expected_names, options.header, config_key)
        if signature == ZIP_SIGNATURE and len(members) != 1:
            raise InputError(f"{location} is an archive of {len(members)} files. Unpack it, and name the directory.")

        if signature == PARQUET_SIGNATURE:
            table_file = open_parquet(input_file, stream)
        else:
            member = members[0] if members else None
            open_stream = partial(_open_decompressed, input_file, member)
            table_file = open_delimited(location, open_stream, options.encoding, expected_names, options.header)

    def read_checked_batches() -> Iterator[RowBatch]:
        remaining_bytes = max(MAX_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * file_size)
        with _translate_errors(location, options, config_key):
            for batch in table_file.read_batches():
                remaining_bytes -= batch.cells.nbytes
                if remaining_bytes < 0 and signature != PARQUET_SIGNATURE:
                    raise InputError(
                        f"{location} unpacks to over {MAX_COMPRESSION_RATIO} times its size. Unpack it first."
                    )
                yield batch

    return [replace(table_file, read_batches=read_checked_batches)]


def _list_archive_members(stream: pa.NativeFile) -> list[str]:
    """Return the names of the files in a ZIP archive, without directories and macOS metadata."""
    names = zipfile.ZipFile(stream).namelist()
    return [name for name in names if not name.endswith("/") and not name.startswith("__MACOSX/")]


@contextmanager
def _open_decompressed(input_file: InputFile, zip_member: str | None) -> Iterator[pa.NativeFile]:
    """Open `zip_member` of `input_file`, or else the file itself, decompressed according to its suffix."""
    suffix = PurePath(input_file.name).suffix.lower()
    with ExitStack() as stack:
        stream = stack.enter_context(input_file.open())
        if zip_member:
            stream = stack.enter_context(zipfile.ZipFile(stream).open(zip_member))
        elif suffix == ".xz":  # Arrow has no codec for it
            stream = stack.enter_context(lzma.LZMAFile(stream))
        yield pa.input_stream(stream, ARROW_CODECS_BY_SUFFIX.get(suffix))


@contextmanager
def _translate_errors(location: str, options: FileOptions, config_key: str) -> Iterator[None]:
    """Convert the exceptions of decoders, decompressors and readers to an `InputError` that names the file."""
    try:
        yield
    except (UnicodeError, pa.ArrowException, OSError, EOFError, csv.Error) as error:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            advice = f"Name its encoding, such as {config_key}.encoding=windows-1252 or {config_key}.encoding=utf-16"
            raise InputError(f"{location} is not {options.encoding} text. {advice}.") from None
        raise InputError(f"Cannot read {location}: {error}") from None
    except (zipfile.BadZipFile, lzma.LZMAError, zlib.error, RuntimeError) as error:
        # zipfile raises RuntimeError for an archive that has a password.
        raise InputError(f"Cannot unpack {location}: {error}") from None
    except (KeyError, IndexError):
        raise  # they are LookupErrors too, but not about the encoding
    except LookupError:
        raise InputError(
            f"{config_key}.encoding={options.encoding} is not a text encoding. Try windows-1252 or utf-16."
        ) from None
