"""The `prune` command, which frees disk space in the workspace and in its storage."""

from typing import Any

from graphsage_dist.config import Config
from graphsage_dist.errors import InputError
from graphsage_dist.retention.pruning import prune_workspace
from graphsage_dist.workspace.layout import Workspace


def prune(config: Config, keep: int) -> dict[str, Any]:
    """Delete all but the latest `keep` runs, sweeps and studies, except for what those or a running command need.

    Return `freed_bytes`, the bytes of each `removed` path, and the reason for each `kept` directory.
    """
    if isinstance(keep, bool) or not isinstance(keep, int) or keep < 1:
        raise InputError(f"keep={keep!r} must be an integer of at least 1. Set it to the number of runs to keep.")
    workspace = Workspace.from_config(config)
    if not workspace.storage and not workspace.root.exists():
        raise InputError(f"workspace={config.workspace} does not exist. Set it to the directory to prune.")
    return prune_workspace(workspace, keep)
