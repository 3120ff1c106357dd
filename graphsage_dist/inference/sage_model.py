"""A trained GraphSAGE model as a run stores it: model.json with the schema and the feature scaling, and weights.pt."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from graphsage_dist.config import FeaturesConfig, ModelConfig, from_json
from graphsage_dist.features.aggregates import build_aggregates
from graphsage_dist.features.flows.model_inputs import get_flow_input_names
from graphsage_dist.features.flows.table import build_flow_features
from graphsage_dist.features.node_features import (
    build_behavior_inputs,
    build_raw_features,
    build_structural_inputs,
    compute_input_widths,
)
from graphsage_dist.features.scaling import FeatureScaler
from graphsage_dist.graph.schema import Schema
from graphsage_dist.graph.topology import Topology
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.inference.fixed_terms import (
    append_coordinates,
    build_local_sketch,
    compute_activity,
    compute_flow_coordinates,
    mix_local_sketch,
)
from graphsage_dist.inference.layerwise import compute_trained_parts, encode_all_nodes, normalize_vectors
from graphsage_dist.models.embedder import Embedder, InputDimensions
from graphsage_dist.models.layout import EmbeddingLayout
from graphsage_dist.models.link_metrics import compute_link_metrics
from graphsage_dist.models.weights import load_tensors
from graphsage_dist.utils.arrays import allocate_scratch_array
from graphsage_dist.utils.tensors import to_array
from graphsage_dist.utils.versioned_json import read_json, write_json
from graphsage_dist.workspace.run import RunFile

FLOAT32_BYTES = 4


@dataclass(frozen=True)
class GraphSageModel:
    """The GraphSAGE implementation of `EmbeddingModel`. Its weights stay on disk until they are needed."""

    run_directory: Path
    schema: Schema
    features: FeaturesConfig
    config: ModelConfig
    scaler: FeatureScaler
    rotation: list[list[float]] | None = None  # an orthogonal matrix that aligns the vectors with an earlier run's
    local_share: float = 0.0  # the value that training selected for `model.local_share`

    @classmethod
    def read(cls, run_directory: Path) -> Self:
        """Return the model that is stored in `run_directory`."""
        record = read_json(run_directory / RunFile.MODEL)
        features = from_json(FeaturesConfig, record["features"])
        config = from_json(ModelConfig, record["config"])
        schema = Schema.from_json(record["schema"])
        scaler = FeatureScaler.from_json(record["scaling"])
        return cls(
            run_directory, schema, features, config, scaler, record.get("rotation"), record.get("local_share", 0.0)
        )

    def write(self) -> None:
        """Write model.json. The training loop writes the weights."""
        record = {
            "schema": self.schema.to_json(),
            "features": asdict(self.features),
            "config": asdict(self.config),
            "scaling": self.scaler.to_json(),
            "rotation": self.rotation,
            "local_share": self.local_share,
        }
        write_json(self.run_directory / RunFile.MODEL, record)

    @property
    def input_dimensions(self) -> InputDimensions:
        """The widths of a node's inputs to the structural part and to the behavior part."""
        widths = compute_input_widths(self.features, self.config, self.scaler)
        return InputDimensions(*widths, flow=len(get_flow_input_names(self.features)))

    def load_weights(self) -> dict[str, torch.Tensor]:
        """Return the embedder's state dict from weights.pt."""
        return load_tensors(self.run_directory / RunFile.WEIGHTS)

    def compute_vectors(self, view: SnapshotView, device: torch.device) -> np.ndarray:
        """Return float32 unit vectors of shape (node count, dimensions), ordered by node type and then node index."""
        return self.compose_vectors(view, self.compute_trained_parts(view, device))

    def compute_trained_parts(self, view: SnapshotView, device: torch.device) -> list[torch.Tensor]:
        """Return the embedder's output for each node type, on `device` if it fits there."""
        embedder = Embedder(self.schema.relations, self.input_dimensions, self.config)
        embedder.load_state_dict(self.load_weights())
        build_raw_features(view, self.features, device)  # fills the cache that the `build_*_inputs` calls read
        floats_per_node = (
            sum(self.input_dimensions) + 2 * self.config.hidden + len(self.schema.relations) * self.config.dimensions
        )
        # The topology stays on the CPU if the per-node tables would not fit on `device`.
        topology = view.get_topology_on_device(device, FLOAT32_BYTES * floats_per_node)
        embedder.to(topology.device)

        # Each table is created just before its use, so that it can reuse the memory that the earlier ones have freed.
        input_arguments = (view, self.features, self.config, self.scaler)
        structural_embeddings = encode_all_nodes(
            embedder.encoder,
            topology,
            [table.to(topology.device) for table in build_structural_inputs(*input_arguments)],
        )
        behavior_tables = [table.to(topology.device) for table in build_behavior_inputs(*input_arguments)]
        return compute_trained_parts(embedder, topology, structural_embeddings, behavior_tables)

    def compose_vectors(self, view: SnapshotView, trained_parts: list[torch.Tensor]) -> np.ndarray:
        """Return the result of `compute_vectors`: `trained_parts` with the untrained terms, rotated and normalized."""
        layout = EmbeddingLayout.from_config(self.config, self.schema.relations, self.features.flows)
        topology = Topology(view.directory, trained_parts[0].device)
        local_sketch = build_local_sketch(view, topology.device) if self.local_share else None
        aggregates = build_aggregates(view)
        flow_features = build_flow_features(view) if layout.flow_dimensions else None
        vectors = allocate_scratch_array(view.directory, np.float32, sum(topology.node_counts), self.config.dimensions)
        start_row = 0
        for type_index, table in enumerate(trained_parts):
            for rows in topology.iter_node_chunks(type_index):
                chunk = table[rows]
                if local_sketch:
                    structural, behavior = chunk.tensor_split([layout.structural_dimensions], dim=1)
                    structural = mix_local_sketch(structural, local_sketch[type_index][rows], self.local_share)
                    chunk = torch.cat([structural, behavior], dim=1)
                if layout.activity_types:
                    share = self.config.activity_share if type_index in layout.activity_types else 0
                    chunk = append_coordinates(
                        chunk, share**0.5 * compute_activity(aggregates[type_index][rows])[:, None]
                    )
                if flow_features:
                    chunk = append_coordinates(chunk, compute_flow_coordinates(flow_features[type_index][rows]))
                chunk = layout.type_encoding.append_to(chunk, type_index)
                if self.rotation:
                    chunk = chunk @ chunk.new_tensor(self.rotation)
                vectors[start_row : start_row + len(chunk)] = to_array(normalize_vectors(chunk))
                start_row += len(chunk)
        return vectors

    def compute_link_metrics(self, view: SnapshotView, vectors: np.ndarray) -> dict[str, Any]:
        """Return how well `vectors` separate the view's linked pairs from other pairs, as keys of metrics.json."""
        return compute_link_metrics(view, vectors)
