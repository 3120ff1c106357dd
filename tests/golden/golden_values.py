"""Compare values with those recorded in expected/*.json.

A difference means that existing workspaces would lose caches, fail to resume, or become unreadable, or that training
gives other results. If the change is intended, run the tests with GOLDEN_UPDATE=1 and review the changed files.
"""

import json
import os
from pathlib import Path

EXPECTED_DIRECTORY = Path(__file__).with_name("expected")


def load_expected(name, actual):
    """Return the content of expected/NAME.json. With GOLDEN_UPDATE=1, write `actual` to that file first."""
    path = EXPECTED_DIRECTORY / f"{name}.json"
    if os.environ.get("GOLDEN_UPDATE") == "1":
        lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in actual.items()]
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return json.loads(path.read_text())


def assert_matches_expected(name, actual):
    """Assert that the dict `actual`, converted to JSON, equals expected/NAME.json."""
    assert json.loads(json.dumps(actual)) == load_expected(name, actual)


def list_file_names(directory, pattern="*"):
    """Return the sorted relative paths of the files that match `pattern`, without hidden files and TensorBoard logs."""
    paths = (path for path in directory.glob(pattern) if path.is_file() and not path.name.startswith((".", "events.")))
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def list_key_paths(value, prefix=""):
    """Return the sorted dotted paths of all leaves in nested dicts. The items of a list share the list's path."""
    if isinstance(value, dict) and value:
        paths = [path for key, child in value.items() for path in list_key_paths(child, f"{prefix}.{key}")]
    elif isinstance(value, list | tuple) and value:
        paths = [path for child in value for path in list_key_paths(child, prefix)]
    else:
        paths = [prefix.removeprefix(".")]
    return sorted(set(paths))


def replace_floats(value):
    """Return JSON content with 0.5 for every float, since fitted values differ in the last bits between CPU models."""
    if isinstance(value, dict):
        return {key: replace_floats(child) for key, child in value.items()}
    if isinstance(value, list):
        return [replace_floats(child) for child in value]
    return 0.5 if isinstance(value, float) else value


def read_json_file(path):
    return json.loads(path.read_text())
