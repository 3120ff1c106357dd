"""The `similar` command."""

from graphsage_dist.config import Config
from graphsage_dist.embeddings.table import Embeddings, SimilarNode
from graphsage_dist.errors import InputError
from graphsage_dist.utils.logging import log
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import RunFile, RunStage


def similar(
    config: Config, node_id: str, node_type: str | None = None, top: int = 10, among: str | None = None
) -> list[SimilarNode]:
    """Return the `top` nodes with the highest cosine similarity to a node, by exact search. Neo4j is not needed.

    Search the published run, unless `config.run` names another. `among` is the node type to search, and defaults to
    the type of `node_id`.
    """
    workspace = Workspace.from_config(config)
    if workspace.publishing_link.exists():
        log.warning("The publish of run %s is under way or was interrupted.", workspace.publishing_link.resolve().name)
    run = workspace.get_queried_run(config.run)
    if not run.has_completed(RunStage.EMBEDDED):
        raise InputError(f"Run {run.name} has no vectors. Run `embed run={run.name}`.")
    embeddings = Embeddings.read(run.get_path(RunFile.EMBEDDINGS))
    return embeddings.find_nearest(embeddings.find_row(node_id, node_type), top, among)
