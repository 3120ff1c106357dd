"""The `serve` command."""

from graphsage_dist.config import Config
from graphsage_dist.utils.packages import require_extra
from graphsage_dist.workspace.layout import Workspace


def serve(config: Config) -> None:
    """Answer HTTP requests from the published run and the latest fraud study, until the process receives a signal."""
    require_extra("serve", "fastapi_offline", "lightgbm", "uvicorn", "prometheus_client")
    from graphsage_dist.database.connection import open_database
    from graphsage_dist.database.read.neighbors import NeighborReader
    from graphsage_dist.serving.access import read_token
    from graphsage_dist.serving.server import load_service, run_server

    token = read_token(config.serve.host)
    workspace = Workspace.from_config(config)
    service = load_service(workspace, config.graph)  # first, so that Neo4j starts only if there is something to serve
    with open_database(config.neo4j, workspace) as database:
        service.transaction_reader = NeighborReader(database)
        run_server(service, config.serve, token)
