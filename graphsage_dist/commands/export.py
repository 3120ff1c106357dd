"""The `export` command."""

from pathlib import Path
from typing import Any

from graphsage_dist.commands.snapshot import select_snapshot
from graphsage_dist.config import Config
from graphsage_dist.errors import InputError
from graphsage_dist.source import Source
from graphsage_dist.utils.logging import log_stage
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.snapshot_selection import read_selection


def export(config: Config, source: Source | None = None) -> dict[str, Any]:
    """Ingest `source` if given, write a snapshot to `export.to` in NVIDIA's file format, and return the counts."""
    if not config.export.to or "://" in config.export.to:
        raise InputError(
            f"`export` needs a new local directory, but export.to is {config.export.to!r}. Set export.to=DIR."
        )
    workspace = Workspace.from_config(config)
    snapshot, ingest_summary = select_snapshot(config, workspace, config.export.snapshot, source)
    if any(config.snapshot.window):
        recorded_selection = read_selection(workspace, snapshot.fingerprint)
        if not recorded_selection or recorded_selection.window != config.snapshot.window:
            raise InputError(
                f"`export` cannot apply snapshot.start or snapshot.end to export.snapshot={config.export.snapshot}, "
                "which was taken with other settings. Remove export.snapshot or the window."
            )
    from graphsage_dist.exchange.nvidia import write_nvidia_dataset

    output_directory = Path(config.export.to).expanduser().resolve()
    with log_stage("export"):
        return ingest_summary | write_nvidia_dataset(snapshot, config.features, config.export, output_directory)
