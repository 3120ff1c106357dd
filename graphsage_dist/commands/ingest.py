"""The `ingest` command."""

from typing import Any

from graphsage_dist.commands.graph_access import ingest_source
from graphsage_dist.config import Config
from graphsage_dist.source import Source
from graphsage_dist.workspace.layout import Workspace


def ingest(config: Config, source: Source) -> dict[str, Any]:
    """Add the transactions of `source` that Neo4j does not have yet, and return the row counts."""
    with ingest_source(config, Workspace.from_config(config), source, ["ingest"]) as ingest_summary:
        return ingest_summary
