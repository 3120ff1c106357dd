"""Build the inputs, model, sampler and job that training uses, for tests that start from a snapshot."""

from dataclasses import fields, is_dataclass

import torch

from graphsage_dist.config import FeaturesConfig, ModelConfig, TrainConfig
from graphsage_dist.features.flows.names import FLOW_INPUT_NAMES
from graphsage_dist.features.node_features import (
    build_node_inputs,
    build_training_tables,
    compute_input_widths,
    fit_feature_scaler,
)
from graphsage_dist.graph.view import build_training_view
from graphsage_dist.inference.layerwise import compute_trained_parts, encode_all_nodes
from graphsage_dist.models.embedder import InputDimensions
from graphsage_dist.sampling.batch import LazyGather
from graphsage_dist.sampling.files import GraphFiles
from graphsage_dist.sampling.local import LocalGraph
from graphsage_dist.sampling.sampler import LinkSampler
from graphsage_dist.training.fit import TrainingJob
from graphsage_dist.training.link_prediction import LinkPredictionModule
from graphsage_dist.training.link_prediction_task import LinkPredictionTask
from graphsage_dist.utils.object_store import StorageDirectory


class TrainingSetup:
    """The features and a freshly seeded model for one snapshot."""

    def __init__(self, snapshot, model=None, train=None, dtype=torch.float32):
        self.model = model or ModelConfig()
        self.train = train or TrainConfig(batch_size=128)
        features = FeaturesConfig()
        view = build_training_view(snapshot, 0.1)
        scaling = fit_feature_scaler(view, features)
        self.topology = view.topology
        self.inputs = build_node_inputs(view, features, self.model, scaling)
        self.rows = build_training_tables(view, features, self.model, scaling, dtype)
        self.files = GraphFiles.from_topology(self.topology, self.rows)
        torch.manual_seed(0)
        self.widths = InputDimensions(*compute_input_widths(features, self.model, scaling), len(FLOW_INPUT_NAMES))
        self.module = LinkPredictionModule(self.topology.relations, self.widths, self.model, self.train)

    def build_job(self, directory, **task_options):
        directory.mkdir(exist_ok=True)
        task = LinkPredictionTask(self.widths, self.model, **task_options)
        return TrainingJob(self.files, task, self.train, 0, StorageDirectory.from_address(directory))

    def build_sampler(self, graph=None, padded=False):
        return LinkSampler(graph or LocalGraph(self.files), self.model, self.train, padded)


def compute_all_embeddings(embedder, topology, inputs):
    structural_embeddings = encode_all_nodes(embedder.encoder, topology, inputs.structural)
    return torch.cat(compute_trained_parts(embedder, topology, structural_embeddings, inputs.behavior))


def to_nested_lists(item):
    """Return every value in a batch as nested lists, so that two batches can be compared."""
    if isinstance(item, LazyGather):
        return item.gather()
    if is_dataclass(item):
        return [to_nested_lists(getattr(item, field.name)) for field in fields(item)]
    if isinstance(item, dict):
        return to_nested_lists(list(item.items()))
    if isinstance(item, list | tuple):
        return [to_nested_lists(element) for element in item]
    return item
