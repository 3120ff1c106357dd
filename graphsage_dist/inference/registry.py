"""The interface that GraphSAGE and DeepTrax share, and the operations on a stored model of either method."""

from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa
import torch

from graphsage_dist.config import ClusterConfig, ModelConfig, from_json
from graphsage_dist.deeptrax.model import DeepTrax
from graphsage_dist.embeddings.table import Embeddings
from graphsage_dist.errors import InputError
from graphsage_dist.graph.schema import Schema
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.inference.sage_model import GraphSageModel
from graphsage_dist.utils.device import select_local_device
from graphsage_dist.utils.versioned_json import read_json
from graphsage_dist.workspace.run import RunFile


class EmbeddingModel(Protocol):
    """A trained model that maps each node of a graph to a unit vector."""

    @property
    def schema(self) -> Schema:
        """The node types and edge types that the model was trained on."""

    @property
    def config(self) -> ModelConfig:
        """The settings that the model was trained with."""

    @classmethod
    def read(cls, run_directory: Path, /) -> Self:
        """Return the model that is stored in `run_directory`."""

    def compute_vectors(self, view: SnapshotView, device: torch.device) -> np.ndarray:
        """Return float32 unit vectors of shape (node count, dimensions), ordered by node type and then node index."""

    def compute_link_metrics(self, view: SnapshotView, vectors: np.ndarray) -> dict[str, Any]:
        """Return how well `vectors` separate the view's linked pairs from other pairs, as keys of metrics.json."""


MODEL_CLASSES: dict[str, type[EmbeddingModel]] = {"sage": GraphSageModel, "deeptrax": DeepTrax}


def read_model(run_directory: Path) -> EmbeddingModel:
    """Return the model in `run_directory`, as the class of its `model.method`."""
    model_config = from_json(ModelConfig, read_json(run_directory / RunFile.MODEL)["config"])
    return MODEL_CLASSES[model_config.method].read(run_directory)


def check_edge_types(model: EmbeddingModel, snapshot: Snapshot) -> None:
    """Raise InputError if `snapshot` has an edge type that `model` was not trained on."""
    for edge_type in snapshot.schema.edge_types:
        if edge_type not in model.schema.edge_types:
            raise InputError(f"The snapshot has the edge type {edge_type}, which this model never saw. Run `train`.")


def embed_snapshot(
    model: EmbeddingModel, snapshot: Snapshot, given_model_config: ModelConfig, cluster: ClusterConfig
) -> Embeddings:
    """Return the embeddings of all nodes of `snapshot`, which may be later than the one that `model` was trained on.

    Importing a custom `model.conv` runs its code, so the user's own settings, `given_model_config`, must name it too.
    """
    model.config.check_convolution_is_trusted(given_model_config)
    check_edge_types(model, snapshot)
    nodes = pa.concat_tables(snapshot.read_nodes(node_type, ["id", "type"]) for node_type in model.schema.node_types)
    return Embeddings(
        nodes, model.compute_vectors(SnapshotView(snapshot, None, model.schema), select_local_device(cluster))
    )
