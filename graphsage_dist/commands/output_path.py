"""Validate the `output` argument of the commands that write one Parquet file."""

from os import PathLike
from pathlib import Path

from graphsage_dist.errors import InputError
from graphsage_dist.source import Source


def resolve_output_path(command: str, output: str | Path | None, source: Source | None) -> Path:
    """Return `output` as an absolute path. Raise InputError unless it names a local Parquet file that is no input."""
    if not output or not isinstance(output, str | PathLike):
        raise InputError(f"`{command}` needs output=FILE.parquet.")
    if "://" in str(output):  # the message omits the value, since a URL may contain credentials
        raise InputError("output must be a file on this machine, not a URL. Set output=FILE.parquet.")
    path = Path(output).expanduser().resolve()
    if path.is_dir():
        raise InputError(f"output={output} is a directory. Name a file, such as {Path(output, command + '.parquet')}.")
    if Path(output).suffix.lower() != ".parquet":
        raise InputError(f"`{command}` writes only Parquet, but output={output} does not end in .parquet. Rename it.")
    for key in ("path", "nodes"):
        input_path = getattr(source, key, None)
        if isinstance(input_path, str | Path) and Path(input_path).expanduser().resolve() == path:
            raise InputError(f"output={output} would overwrite the input file data.{key}. Name another file.")
    return path
