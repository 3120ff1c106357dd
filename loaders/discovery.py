"""List the input files that a path refers to: a file, a directory or a glob pattern, on a disk or in S3."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import pyarrow as pa

from graphsage_dist.config import S3_ADDRESS, S3_ADVICE
from graphsage_dist.errors import InputError
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.object_store import StorageDirectory

TABLE_FILE_PATTERN = r"(?i).*\.((csv|tsv|psv|txt)(\.(gz|bz2|xz|zst|lz4))?|zip|parquet|pq|xls[xmb]?|ods)"
METADATA_FILE_PATTERN = r"(.*/)?(_|~\$).*"  # Spark's marker files and Excel's lock files
WILDCARD_PATTERN = r"[*?[]"
BUCKET_SEGMENT_COUNT = 3  # "s3://bucket" splits into "s3:", "" and "bucket"
SORT_KEY_DIGITS = 30  # numbers in file names are zero-padded to this width for sorting


@dataclass(frozen=True)
class InputFile:
    """The location of one input file. `str()` returns its absolute path or its S3 address."""

    directory: StorageDirectory
    name: str  # relative to `directory`

    def __str__(self) -> str:
        return (self.directory / self.name).address

    @contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """Open the file for binary reading."""
        if self.directory.is_local:
            with pa.OSFile(str(self)) as stream:
                yield stream
        else:
            with self.directory.open(self.name) as stream:
                yield stream


def list_input_files(config_key: str, path: str, excluded_path: str | None = None) -> list[InputFile]:
    """Return the files that `path` refers to, in natural sort order, or raise `InputError` if there are none.

    `config_key` is the setting that gave `path`, for error messages. `excluded_path` is omitted from the listing of a
    directory or pattern, so that the `data.rejects` output file is not read as input.
    """
    if "://" in path:
        _check_s3_address(config_key, path)
        is_local_directory = False
        segments = path.rstrip("/").split("/")
    else:
        local_path = Path(path).expanduser().absolute()
        is_local_directory = local_path.is_dir()
        if local_path.exists() and not is_local_directory:
            return [InputFile(StorageDirectory.from_address(local_path.parent), local_path.name)]
        segments = str(local_path).rstrip("/").split("/")

    # An existing directory is taken literally, even if its name contains a wildcard character.
    literal_count = len(segments) if is_local_directory else _count_literal_segments(segments)
    directory = StorageDirectory.from_address("/".join(segments[:literal_count]) or "/")
    pattern = "/".join(segments[literal_count:])

    if "://" in path and not pattern and len(segments) > BUCKET_SEGMENT_COUNT:
        parent = StorageDirectory.from_address("/".join(segments[:-1]))
        if segments[-1] in parent.list_files(recursive=False):
            return [InputFile(parent, segments[-1])]

    names = _list_table_names(directory, pattern, path)
    input_files = [InputFile(directory, name) for name in sorted(names, key=_get_sort_key)]
    if excluded_path and input_files:
        excluded_address = StorageDirectory.from_address(excluded_path).address
        input_files = [input_file for input_file in input_files if str(input_file) != excluded_address]
    if not input_files:
        problem = "it has no table" if is_local_directory else "No such file or directory"
        raise InputError(f"Cannot read {config_key}={path}: {problem}.")
    return input_files


def _check_s3_address(config_key: str, path: str) -> None:
    """Raise `InputError` for an invalid address. The message omits `path`, which may contain a password."""
    # A question mark is a wildcard unless it starts a query string.
    address = re.sub(r"\?(?!.*=)", "*", path)
    if not re.fullmatch(S3_ADDRESS, address):
        raise InputError(f"{config_key} must be a file, a directory, a pattern or s3://BUCKET/PATH. {S3_ADVICE}")


def _count_literal_segments(segments: list[str]) -> int:
    for index, segment in enumerate(segments):
        if re.search(WILDCARD_PATTERN, segment):
            return index
    return len(segments)


def _list_table_names(directory: StorageDirectory, pattern: str, path: str) -> set[str]:
    """Return the names in `directory` that match `pattern`, or all table files if `pattern` is empty.

    Log a warning about omitted files that may be data. `path` is the user's setting, which the warning quotes.
    """
    if pattern:
        is_recursive = "/" in pattern or "**" in pattern
        names = {name for name in directory.list_files(recursive=is_recursive) if _is_glob_match(name, pattern)}
    else:
        names = set(directory.list_files())

    table_names = {name for name in names if re.fullmatch(TABLE_FILE_PATTERN, name)}
    metadata_names: set[str] = set()
    if not pattern.startswith("_"):
        metadata_names = {name for name in names if re.fullmatch(METADATA_FILE_PATTERN, name)}

    selected_names = names - metadata_names
    if not pattern:
        selected_names &= table_names

    # A marker such as _SUCCESS is clearly not data, so it needs no warning.
    reported_names = names - selected_names - (metadata_names - table_names)
    if reported_names:
        log.warning(
            "  leaving out %d file(s) of %s for their names, such as %r", len(reported_names), path, min(reported_names)
        )
    return selected_names


def _get_sort_key(name: str) -> tuple[str, str]:
    """Return a key that sorts week-9 before week-10, which matters because later files override earlier ones."""
    padded_name = re.sub(r"\d+", lambda match: match.group().zfill(SORT_KEY_DIGITS), name)
    return padded_name, name


def _is_glob_match(name: str, pattern: str) -> bool:
    """Return whether `name` matches `pattern`, in which `**/` stands for zero or more directories."""
    pattern_head, _, pattern_tail = pattern.partition("/")
    name_head, _, name_tail = name.partition("/")
    if pattern_head == "**" and pattern_tail:
        return _is_glob_match(name, pattern_tail) or (bool(name_tail) and _is_glob_match(name_tail, pattern))
    if "**" in pattern_head:  # as in **.csv, where it also matches across directories
        return fnmatchcase(name, pattern)
    if pattern_tail and name_tail:
        return fnmatchcase(name_head, pattern_head) and _is_glob_match(name_tail, pattern_tail)
    return not pattern_tail and not name_tail and fnmatchcase(name, pattern)
