"""The `brands`, `analogy` and `direction` commands."""

import pyarrow as pa
import pyarrow.parquet as pq

from graphsage_dist.commands.snapshot import load_snapshot
from graphsage_dist.config import Config
from graphsage_dist.embeddings.brands import Brands
from graphsage_dist.embeddings.table import Embeddings
from graphsage_dist.errors import InputError
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import Run, RunFile


def brands(config: Config, example: str, node_type: str | None = None, brand: str | None = None) -> Brands:
    """Return a node type's published embeddings, averaged by brand, to query with `nearest`, `analogy` or `direction`.

    The node type is `node_type`, or else that of `example`, which is a brand or a node id. `brand` is the attribute
    that holds each node's brand. It defaults to the run's `model.brand`, and then to the attribute named brand.
    """
    workspace = Workspace.from_config(config)
    run = workspace.get_queried_run(config.run)
    embeddings = Embeddings.read(run.get_path(RunFile.EMBEDDINGS))
    nodes = _read_node_attributes(workspace, run)
    column_names = nodes.schema.names
    if brand and brand not in column_names:
        raise InputError(f"brand={brand} is no attribute. They are: {', '.join(column_names[2:])}.")
    default_column = "brand" if "brand" in column_names else "id"
    brand_column = brand or run.read_model_config().brand or default_column
    return Brands(embeddings.vectors, nodes, brand_column, example, node_type)


def _read_node_attributes(workspace: Workspace, run: Run) -> pa.Table:
    """Return the id, type and attributes of each row of the run's embeddings."""
    if run.get_path(RunFile.ATTRIBUTES).exists():  # a `refresh` run also embeds nodes that its snapshot lacks
        return pq.read_table(run.get_path(RunFile.ATTRIBUTES))
    snapshot = load_snapshot(workspace, run.read_snapshot_fingerprint())
    return pa.concat_tables(snapshot.read_nodes(node_type) for node_type in snapshot.schema.node_types)
