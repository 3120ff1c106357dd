"""The layering rules that import-linter cannot express, because they concern names and not modules."""

import ast
import re

from conftest import REPOSITORY_ROOT

PACKAGE = REPOSITORY_ROOT / "graphsage_dist"
COMMAND_LAYER = ("cli", "commands", "sweeps", "pipeline.py")
# These define `Config`, or a `from_config` constructor that the commands call.
CONFIG_DEFINITIONS = ("config/", "workspace/layout.py", "workspace/run.py")


def read_sources(excluded_prefixes):
    """Return the text of each module of the package whose relative path starts with none of `excluded_prefixes`."""
    paths = {str(path.relative_to(PACKAGE)): path for path in PACKAGE.rglob("*.py")}
    sources = {name: path.read_text() for name, path in paths.items() if not name.startswith(excluded_prefixes)}
    assert len(sources) > 100
    return sources


def list_imported_names(source):
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    return [alias.name for node in imports for alias in node.names]


def test_only_command_layer_imports_whole_config():
    sources = read_sources(COMMAND_LAYER + CONFIG_DEFINITIONS)
    assert [name for name, source in sources.items() if "Config" in list_imported_names(source)] == []


def test_only_command_layer_opens_workspace():
    sources = read_sources(COMMAND_LAYER)
    assert [name for name, source in sources.items() if re.search(r"\bWorkspace(\.from_config)?\(", source)] == []


def test_only_database_package_contains_cypher():
    sources = read_sources(("database/",))
    assert [name for name, source in sources.items() if re.search(r"\b(MATCH|MERGE|UNWIND|CALL) [($\w]", source)] == []
