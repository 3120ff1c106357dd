"""The `erase` command, which removes one node's data from Neo4j, the workspace and the shared storage."""

from contextlib import ExitStack
from typing import Any

from graphsage_dist.commands.graph_access import lock_graph
from graphsage_dist.config import Config
from graphsage_dist.database.migration import ensure_ledger
from graphsage_dist.database.write.erasures import erase_from_graph, find_node_types
from graphsage_dist.erasure.files import erase_from_files, find_stored_node_types
from graphsage_dist.errors import InputError
from graphsage_dist.utils.locks import hold_file_lock
from graphsage_dist.utils.logging import log, log_stage
from graphsage_dist.workspace.layout import Workspace


def erase(config: Config, node_id: str, node_type: str | None = None) -> dict[str, Any]:
    """Remove a node from Neo4j and from every stored file. The command is idempotent.

    `node_type` is required only if `node_id` exists with several node types, or does not exist.
    Return the node's type, the deletion counts in Neo4j, and the numbers of changed snapshots, runs and studies.
    """
    workspace = Workspace.from_config(config)
    _check_used_storages(workspace, is_storage_given="storage" in config.given_keys)
    is_external_graph = bool(config.graph.nodes)  # the user's own graph, which `ingest` did not write
    with log_stage("erase"), ExitStack() as stack:
        if workspace.root.exists():
            stack.enter_context(hold_file_lock(workspace.root / ".refresh", "a refresh"))
        database, read_cache = stack.enter_context(lock_graph(config.neo4j, workspace))
        existing_types = set(find_stored_node_types(workspace, node_id))
        if is_external_graph:
            log.warning(
                "  graph.nodes describes a graph of your own, which `erase` does not change. "
                "Delete the node there too, or the next snapshot includes it again."
            )
        else:
            ensure_ledger(database)
            existing_types.update(find_node_types(database, node_id))
        selected_type = _select_node_type(node_id, node_type, sorted(existing_types))

        def erase_from_neo4j() -> dict[str, int]:
            read_cache.clear()
            if is_external_graph:
                return {}
            return erase_from_graph(database, selected_type, node_id)

        counts = erase_from_files(workspace, node_id, selected_type, erase_from_neo4j)
        return {"type": selected_type, **counts}


def _check_used_storages(workspace: Workspace, is_storage_given: bool) -> None:
    """Raise InputError if the workspace has uploaded to a storage and `storage` is unset. Warn about other storages.

    A storage that `erase` skips would keep the node, and a later download would restore it in the workspace.
    """
    for address in workspace.erasure_guard.list_used_storages():
        if not workspace.storage and not is_storage_given:
            raise InputError(
                f"This workspace has copied its files to {address}. Add storage={address} to erase the node there too, "
                "or storage=null if that storage no longer exists."
            )
        if address != str(workspace):
            log.warning("This workspace has also used %s. Run `erase` with that storage too.", address)


def _select_node_type(node_id: str, requested_type: str | None, existing_types: list[str]) -> str:
    if requested_type is not None:
        if existing_types and requested_type not in existing_types:
            type_names = " and ".join(existing_types)
            log.warning("  The id belongs to %s, which type=%s does not erase.", type_names, requested_type)
        return requested_type
    if not existing_types:
        raise InputError(
            f"Neither the graph nor any stored file has the id {node_id!r}. Ids are matched exactly. "
            "To exclude it from later input files anyway, add type=TYPE."
        )
    if len(existing_types) > 1:
        type_names = " and ".join(map(repr, existing_types))
        raise InputError(f"The id {node_id!r} belongs to the node types {type_names}. Choose one with type=NAME.")
    return existing_types[0]
