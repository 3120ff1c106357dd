"""The `loads` command."""

from graphsage_dist.config import Config
from graphsage_dist.database.connection import open_database
from graphsage_dist.database.user_query import QueryResult
from graphsage_dist.database.write.unload import list_loads
from graphsage_dist.workspace.layout import Workspace


def loads(config: Config) -> QueryResult:
    """Return a row for each load (ingested file): its id, payment count, time range, file name and state."""
    with open_database(config.neo4j, Workspace.from_config(config)) as database:
        return list_loads(database)
