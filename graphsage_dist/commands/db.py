"""The `db start` and `db stop` commands, which control the workspace's own Neo4j server."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from graphsage_dist.config import Config
from graphsage_dist.workspace.layout import Workspace

if TYPE_CHECKING:
    from graphsage_dist.database.server.process import LocalServer


def start_database(config: Config) -> dict[str, Any]:
    """Start the server, keep it running until `stop_database`, and return its URI, user and password file."""
    workspace = Workspace.from_config(config)
    workspace.create()
    server = _get_server(config, workspace)
    return {"uri": server.keep_running(), "user": "neo4j", "password_file": str(server.password_file)}


def stop_database(config: Config) -> None:
    """Stop the server that `start_database` started, as soon as no command is using it."""
    _get_server(config, Workspace.from_config(config)).release()


def stop_orphaned_server(config: Config) -> None:
    """Stop the server if a killed command left it running."""
    workspace = Workspace.from_config(config)
    if os.access(workspace.neo4j / "server.json", os.W_OK):
        _get_server(config, workspace).stop_if_unused()


def _get_server(config: Config, workspace: Workspace) -> LocalServer:
    # Every command calls `stop_orphaned_server`, and most calls do not need this slow import.
    from graphsage_dist.database.server.process import LocalServer

    return LocalServer(workspace.neo4j, config.neo4j)
