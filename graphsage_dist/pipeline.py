"""The Python API: the main job, `run`, and a function for each other command.

Each stage of the main job reads one stored artifact and writes the next:

    source ─ingest→ Neo4j ─snapshot→ arrays ─train→ model ─embed→ Parquet ─publish→ Neo4j

A command's module is imported when the command is first used, because torch alone takes seconds to import, and a query
should not wait for that.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphsage_dist.commands.capacity import STAGES
from graphsage_dist.commands.embed import write_embeddings
from graphsage_dist.commands.publish import publish_run
from graphsage_dist.commands.report import write_run_report
from graphsage_dist.commands.snapshot import load_snapshot, take_snapshot
from graphsage_dist.commands.train import train_on_snapshot
from graphsage_dist.config import Config
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import PART_OF_RUN_COMMAND

if TYPE_CHECKING:
    from graphsage_dist.commands.backfill import backfill
    from graphsage_dist.commands.brands import brands
    from graphsage_dist.commands.cypher import cypher
    from graphsage_dist.commands.db import start_database, stop_database
    from graphsage_dist.commands.drift import drift, node_drift
    from graphsage_dist.commands.embed import embed
    from graphsage_dist.commands.erase import erase
    from graphsage_dist.commands.explain import explain
    from graphsage_dist.commands.export import export
    from graphsage_dist.commands.features import features
    from graphsage_dist.commands.fraud import fraud
    from graphsage_dist.commands.ingest import ingest
    from graphsage_dist.commands.inspect import inspect, inspect_graph
    from graphsage_dist.commands.loads import loads
    from graphsage_dist.commands.promote import promote
    from graphsage_dist.commands.prune import prune
    from graphsage_dist.commands.publish import publish
    from graphsage_dist.commands.refresh import refresh
    from graphsage_dist.commands.repeat import repeat
    from graphsage_dist.commands.report import report
    from graphsage_dist.commands.runs import runs
    from graphsage_dist.commands.score import score
    from graphsage_dist.commands.serve import serve
    from graphsage_dist.commands.similar import similar
    from graphsage_dist.commands.snapshot import open_snapshot, snapshot
    from graphsage_dist.commands.train import train
    from graphsage_dist.commands.unload import unload
    from graphsage_dist.source import Source

__all__ = [
    "backfill", "brands", "cypher", "drift", "embed", "erase", "explain", "export", "features", "fraud", "ingest",
    "inspect", "inspect_graph", "loads", "node_drift", "open_snapshot", "promote", "prune", "publish", "refresh",
    "repeat", "report", "run", "runs", "score", "serve", "similar", "snapshot", "start_database", "stop_database",
    "train", "unload",
]  # fmt: skip
# Every other function is in the module of `commands` that has its name.
MODULE_BY_FUNCTION = {
    "inspect_graph": "inspect",
    "node_drift": "drift",
    "open_snapshot": "snapshot",
    "start_database": "db",
    "stop_database": "db",
}


def run(config: Config, source: Source | None = None) -> dict[str, Any]:
    """Run all stages, starting Neo4j only once, and return their summaries. A second call resumes after a failure."""
    from graphsage_dist.commands.graph_access import ingest_source

    import_training = partial(import_module, "graphsage_dist.training.train_model")
    if config.model.conv or config.cluster.device == "cuda" or config.cluster.is_distributed:
        # Only these settings can fail the check. Without them, the slow import overlaps with the start of Neo4j.
        import_training().check_training_settings(config.model, config.cluster)
    workspace = Workspace.from_config(config)
    workspace.check_storage()
    with ingest_source(config, workspace, source, STAGES, on_server_starting=import_training) as ingest_summary:
        graph_snapshot = load_snapshot(workspace, take_snapshot(config, workspace)["snapshot"])
        training_summary = train_on_snapshot(config, workspace, graph_snapshot, PART_OF_RUN_COMMAND)
        trained_run = workspace.get_run(training_summary["run"])
        embedded_run = write_embeddings(config, workspace, trained_run, graph_snapshot)
        publish_summary = publish_run(config, workspace, embedded_run)
    return ingest_summary | training_summary | publish_summary | write_run_report(workspace, embedded_run)


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module_name = MODULE_BY_FUNCTION.get(name, name)
    return getattr(import_module(f"graphsage_dist.commands.{module_name}"), name)


def __dir__() -> list[str]:
    return __all__
