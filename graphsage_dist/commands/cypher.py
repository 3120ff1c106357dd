"""The `cypher` command."""

from collections.abc import Mapping
from typing import Any

from graphsage_dist.config import Config
from graphsage_dist.database.connection import open_database
from graphsage_dist.database.user_query import QueryResult, run_cypher
from graphsage_dist.workspace.layout import Workspace


def cypher(config: Config, query: str, parameters: Mapping[str, Any] | None = None) -> QueryResult:
    """Run one Cypher `query` with its `parameters`, and return the columns and rows."""
    with open_database(config.neo4j, Workspace.from_config(config)) as database:
        return run_cypher(database, query, parameters or {})
