"""JSON files that record the version of their format."""

import json
from pathlib import Path
from typing import Any

from graphsage_dist.errors import InputError
from graphsage_dist.utils.files import atomic_write

FORMAT_VERSION = 2


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write `content` and the format version atomically. A value that is not serializable is written as its `str`."""
    with atomic_write(path) as temporary_path:
        record = {"format_version": FORMAT_VERSION, **content}
        temporary_path.write_text(json.dumps(record, indent=2, default=str) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Return the content that `write_json` wrote to `path`."""
    return parse_versioned_json(path, path.read_text())


def parse_versioned_json(location: Path | str, text: str | bytes) -> dict[str, Any]:
    """Parse `text`, and check and remove its format version. `location` names the file in an error message."""
    content = json.loads(text)
    check_format_version(location, content.pop("format_version"))
    return content


def check_format_version(location: Path | str, version: int) -> None:
    """Raise InputError if the format `version` of the file at `location` is newer than this release can read."""
    if version > FORMAT_VERSION:
        raise InputError(
            f"{location} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade graphsage-dist."
        )
