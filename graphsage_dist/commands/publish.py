"""The `publish` command."""

from pathlib import Path
from typing import Any

from graphsage_dist.commands.embed import ensure_embeddings
from graphsage_dist.config import Config
from graphsage_dist.utils.files import update_symlink
from graphsage_dist.utils.locks import DirectoryLease
from graphsage_dist.utils.logging import log, log_stage
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import Run, RunFile, RunStage


def publish(config: Config) -> dict[str, Any]:
    """Publish the embeddings of `config.run` to Neo4j and `similar`. Return the run's name and the node count."""
    workspace = Workspace.from_config(config)
    return publish_run(config, workspace, ensure_embeddings(config, workspace))


def publish_run(config: Config, workspace: Workspace, run: Run) -> dict[str, Any]:
    """Write the embeddings of `run` to Neo4j. The `publishing` symlink names it meanwhile, and `live` afterwards."""
    from graphsage_dist.commands.graph_access import lock_graph
    from graphsage_dist.database.mapping import build_graph_mapping
    from graphsage_dist.database.publish_lock import hold_publish_lock
    from graphsage_dist.database.write.embeddings import EmbeddingPublisher
    from graphsage_dist.embeddings.table import Embeddings

    with log_stage("publish"), DirectoryLease(run.directory):
        embeddings = Embeddings.read(run.get_path(RunFile.EMBEDDINGS))
        embeddings.validate()
        with lock_graph(config.neo4j, workspace) as (database, _), hold_publish_lock(database) as check_lock:
            mapping = build_graph_mapping(config.graph)
            publisher = EmbeddingPublisher(database, mapping, embeddings, run.name, check_lock)
            update_symlink(workspace.publishing_link, run.directory)
            publisher.write()
            live_directory = workspace.resolve_link(workspace.live_link, workspace.runs)
            if _is_version(workspace, live_directory) and not _is_version(workspace, run.directory):
                log.warning(
                    "  this ends the series that `drift` compares. `publish run=%s` resumes it.", live_directory.name
                )
            workspace.update_link(workspace.live_link, run.directory)
            workspace.publishing_link.unlink()
    return {"run": run.name, "published": publisher.node_count}


def _is_version(workspace: Workspace, run_directory: Path) -> bool:
    """Return whether the run is a version: one that `refresh` or `backfill` created."""
    return RunStage.VERSIONED.is_recorded_in(workspace.get_storage_directory(run_directory).list_files(recursive=False))
