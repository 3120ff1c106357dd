"""The steps that commands share to lock the graph, to read it and to load a source into it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import pyarrow as pa

from graphsage_dist.commands.capacity import check_capacity
from graphsage_dist.config import Config, FeaturesConfig, GraphConfig, Neo4jConfig
from graphsage_dist.database.connection import Database, open_database
from graphsage_dist.database.ledger import read_history
from graphsage_dist.database.metadata import GraphMetadata
from graphsage_dist.database.read.cache import ReadCache
from graphsage_dist.database.read.graph_reader import read_graph
from graphsage_dist.database.server.process import LocalServer
from graphsage_dist.database.write.bulk_import import is_bulk_importable, run_bulk_import
from graphsage_dist.database.write.ingestion import Ingestion
from graphsage_dist.errors import InputError
from graphsage_dist.graph.columns import resolve_feature_columns
from graphsage_dist.graph.schema import Size
from graphsage_dist.graph.writer import GraphData
from graphsage_dist.ingest.loads import StagedSource
from graphsage_dist.ingest.rejects import write_rejects
from graphsage_dist.ingest.staging import stage_source
from graphsage_dist.source import LoadHistory, Source, has_input
from graphsage_dist.utils.locks import hold_file_lock
from graphsage_dist.utils.logging import log_stage
from graphsage_dist.workspace.graph_changes import record_graph_change
from graphsage_dist.workspace.layout import Workspace


@contextmanager
def lock_graph(neo4j: Neo4jConfig, workspace: Workspace) -> Iterator[tuple[Database, ReadCache]]:
    """Yield a connection and the read cache, under the workspace's lock for changing or reading the whole graph."""
    with open_database(neo4j, workspace) as database:
        workspace.create()
        read_cache = ReadCache(workspace.read_cache_directory)
        graph_lock = hold_file_lock(workspace.root / ".graph", "another command that is working on the graph")
        with graph_lock, read_cache.track_commits(database):
            yield database, read_cache


def read_configured_graph(
    config: Config,
    database: Database,
    read_cache: ReadCache,
    pending_load_ids: Collection[int] = (),
    pending_attributes: pa.Table | None = None,
) -> GraphData:
    """Return the window `config.snapshot` of the graph, with the columns that the features and `fraud` need.

    The uncommitted loads `pending_load_ids` and the unwritten `pending_attributes` are included. `fraud.known` is
    recorded in the workspace.
    """
    Workspace.from_config(config).update_known_columns(config.fraud.known)
    return read_graph(
        database,
        read_cache,
        config.graph,
        config.snapshot,
        config.features.transactions,
        config.fraud,
        pending_load_ids,
        pending_attributes,
    )


def check_loadable(graph: GraphConfig) -> None:
    """Raise InputError if `graph` describes an existing graph (one that `ingest` did not create)."""
    if graph.nodes:
        raise InputError("The graph settings describe a graph of your own, and no file is loaded into that.")


@contextmanager
def prepare_source(
    config: Config,
    workspace: Workspace,
    source: Source,
    stages: Sequence[str],
    server_scope: ExitStack,
    *,
    on_server_starting: Callable[[], Any] = lambda: None,
    reuse_settings: bool = False,
    allow_import: bool = True,
) -> Iterator[StagedSource]:
    """Read and validate `source`, start Neo4j, and yield the staged rows.

    Args:
        stages: The stages that the command will run. The source is refused if they would not fit this machine.
        server_scope: Neo4j runs until this closes.
        on_server_starting: Work to do while the workspace's server starts.
        reuse_settings: Whether the earlier loads' `data` settings fill in those that the user did not give.
        allow_import: Whether a large first load goes through Neo4j's bulk importer before the block runs.
    """
    check_loadable(config.graph)
    local_server = None if config.neo4j.uri else LocalServer(workspace.neo4j, config.neo4j)
    if declared_size := getattr(source, "size", None):
        check_capacity(config, declared_size, stages)
    metadata = GraphMetadata([], [], [], [])
    history = LoadHistory()
    if not local_server or local_server.exists:
        if local_server:
            server_scope.enter_context(local_server.ensure_running(on_server_starting))
        database = server_scope.enter_context(open_database(config.neo4j, workspace))
        metadata = GraphMetadata.read(database)
        history = read_history(database)
    with stage_source(apply_load_history(source, history, config.given_keys, reuse_settings)) as staging:
        check_capacity(config, Size(len(staging.statistics.get_nodes()), staging.statistics.row_count), stages)
        _check_staging(config.features, staging, metadata)
        write_rejects(staging.reading)
        workspace.create()
        if local_server:
            if allow_import and is_bulk_importable(local_server, staging):
                run_bulk_import(local_server, staging)
            server_scope.enter_context(local_server.ensure_running(on_server_starting))
        yield staging


@contextmanager
def ingest_source(
    config: Config,
    workspace: Workspace,
    source: Source | None,
    stages: Sequence[str],
    on_server_starting: Callable[[], Any] = lambda: None,
    reuse_settings: bool = False,
) -> Iterator[dict[str, Any]]:
    """Load and commit `source`, yield the row counts, and keep Neo4j running for the block.

    See `prepare_source` for the parameters. An existing graph needs no `source`, unless ingest is the only stage.
    """
    if config.graph.nodes and len(stages) > 1 and not has_input(source):
        yield {}
        return
    if source is None:
        check_loadable(config.graph)
        raise InputError("Give a source of transactions, or describe an existing graph with the graph settings.")
    with ExitStack() as server_scope:
        with log_stage("ingest"):
            staging_context = prepare_source(
                config,
                workspace,
                source,
                stages,
                server_scope,
                on_server_starting=on_server_starting,
                reuse_settings=reuse_settings,
            )
            ingest_summary = _commit_source(config.neo4j, workspace, staging_context)
        yield ingest_summary


def apply_load_history(
    source: Source, history: LoadHistory, given_keys: frozenset[str], reuse_settings: bool
) -> Source:
    """Return `source` with the dropped columns of the earlier loads, and their `data` settings if `reuse_settings`."""
    if not hasattr(source, "apply_history"):  # a custom loader need not implement it
        return source
    return source.apply_history(history, given_keys, reuse_settings)


def _check_staging(features: FeaturesConfig, staging: StagedSource, metadata: GraphMetadata) -> None:
    """Raise InputError if the staged source is empty, lacks a selected feature, or would overwrite scores."""
    source_data = staging.reading
    has_updates = source_data.attributes is not None or bool(staging.update_tables)
    if not staging.statistics.row_count and not (has_updates and metadata.property_names):
        first_reject = f" {source_data.rejected[0]}" if source_data.rejected else ""
        raise InputError(f"The data has no transactions.{first_reject}")
    labels = [*source_data.labels, *metadata.node_labels, *metadata.transaction_labels]
    attribute_names = metadata.property_names + staging.attribute_names
    column_names = metadata.property_names + staging.column_names
    resolve_feature_columns(features, attribute_names, column_names, labels)
    if score_names := set(metadata.score_names) & {*staging.attribute_names, *staging.column_names}:
        raise InputError(
            f"{min(score_names)!r} holds scores of `fraud` or `drift`. Rename that column, or use data.drop."
        )


def _commit_source(
    neo4j: Neo4jConfig, workspace: Workspace, staging_context: AbstractContextManager[StagedSource]
) -> dict[str, Any]:
    """Write the staged source to the graph, and return the row counts.

    This is a separate function so that the staged nodes are freed before the later stages.
    """
    with staging_context as staging, lock_graph(neo4j, workspace) as (database, read_cache):
        ingestion = Ingestion(database, read_cache, staging)
        ingestion.plan(ingestion.loads)
        if ingestion.loads or ingestion.update_tables or ingestion.attributes:
            file_names = [load.name for load in ingestion.loads] + [table.name for table in ingestion.update_tables]
            record_graph_change(workspace, f"ingest of {file_names[-1] if file_names else 'attributes'}")
        ingestion.write(ingestion.loads)
        if ingestion.attributes:
            ingestion.attributes.write(database, read_cache)
        return ingestion.summarize()
