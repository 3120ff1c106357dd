"""The `features` command."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from graphsage_dist.commands.output_path import resolve_output_path
from graphsage_dist.commands.snapshot import select_snapshot
from graphsage_dist.config import Config, ModelConfig
from graphsage_dist.source import Source
from graphsage_dist.utils.logging import log_stage
from graphsage_dist.workspace.layout import Workspace


def features(config: Config, output: str | Path | None, source: Source | None = None) -> dict[str, Any]:
    """Ingest `source` if given, and write the features of every node of a snapshot to the Parquet file `output`.

    Return the snapshot's fingerprint, the numbers of nodes and of feature columns, and the file's absolute path.
    """
    output_path = resolve_output_path("features", output, source)
    # The table does not contain the sketch, so a new snapshot must not compute it.
    snapshot_config = replace(
        config, features=replace(config.features, sketch_width=0), model=ModelConfig(behaviour_dimensions=0)
    )
    snapshot, ingest_summary = select_snapshot(snapshot_config, Workspace.from_config(config), source=source)
    from graphsage_dist.exchange.parquet_features import write_parquet_features

    with log_stage("features"):
        feature_names = write_parquet_features(snapshot, config.features, output_path)
    return ingest_summary | {
        "snapshot": snapshot.fingerprint,
        "nodes": sum(snapshot.manifest["node_counts"]),
        "features": len(feature_names),
        "output": str(output_path),
    }
