"""The `promote` command, which makes the model of a finished fraud study live."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from graphsage_dist.commands.live_scores import make_study_live, resolve_score_property, update_live_scores
from graphsage_dist.config import Config
from graphsage_dist.config.given_keys import get_given_keys
from graphsage_dist.database.connection import open_database
from graphsage_dist.errors import InputError
from graphsage_dist.utils.locks import DirectoryLease
from graphsage_dist.utils.logging import log_stage
from graphsage_dist.utils.versioned_json import read_json
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.record_files import FRAUD_RECORD_FILE


def promote(config: Config, study: str) -> dict[str, Any]:
    """Make the fraud study named `study` live, replace the scores in Neo4j, and score the data that came after it.

    The scores go to the study's own fraud.property, unless `config` sets one. Return the names of the `study` and of
    the `previous` live one, and the numbers of scores `restored` from its alerts and newly `scored`.
    """
    workspace = Workspace.from_config(config)
    study_directory = _download_study(workspace, study)
    workspace.check_storage()
    score_property = read_json(study_directory / FRAUD_RECORD_FILE)["settings"]["fraud"]["property"]
    if "fraud.property" in get_given_keys(config):
        score_property = config.fraud.property
    previous_directory = workspace.find_latest_study(workspace.fraud)
    with DirectoryLease(study_directory), ExitStack() as server_scope:
        with log_stage("promote"):
            if score_property and not config.graph.nodes:  # so that Neo4j starts only once
                server_scope.enter_context(open_database(config.neo4j, workspace))
            score_property = resolve_score_property(config, workspace, score_property)
            restored_count = make_study_live(config, workspace, study_directory, score_property)
        previous_name = previous_directory.name if previous_directory else None
        summary = {"study": study, "previous": previous_name, "restored": restored_count}
        return summary | update_live_scores(config, workspace)


def _download_study(workspace: Workspace, name: str) -> Path:
    """Return the local directory of the finished study `name`, or raise InputError."""
    file_names = workspace.get_storage_directory(workspace.fraud).list_files()
    names = [path.parent.name for path in map(Path, file_names) if path.parts[1:] == (FRAUD_RECORD_FILE,)]
    if name not in names:
        advice = f"Its studies are {', '.join(names)}, which `runs` describes." if names else "Run `fraud` first."
        raise InputError(f"{workspace} has no finished fraud study {name!r}. {advice}")
    return workspace.download_directory(workspace.fraud / name)
