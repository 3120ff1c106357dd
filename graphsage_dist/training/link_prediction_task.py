"""Unsupervised link prediction as a `Task`."""

from dataclasses import dataclass

from torch import Tensor

from graphsage_dist.config import ModelConfig, TrainConfig
from graphsage_dist.graph.schema import VALIDATION_PAIRS
from graphsage_dist.models.embedder import InputDimensions
from graphsage_dist.sampling.files import GraphFiles
from graphsage_dist.sampling.sampler import GraphBackend, LinkSampler
from graphsage_dist.training.cuda_graph import CudaGraphLinkPredictionModule
from graphsage_dist.training.link_prediction import LinkPredictionModule


@dataclass(frozen=True)
class LinkPredictionTask:
    """Trains the embedder to score linked pairs above sampled negatives, and validates on the held-out pairs."""

    input_dimensions: InputDimensions
    model: ModelConfig
    initial_weights: dict[str, Tensor] | None = None  # an embedder's state dict, for a warm start
    capture_device_type: str = "cuda"  # on this device type, sampling and the step are captured in one CUDA graph

    supports_gpu_sampling = True

    def has_validation_data(self, files: GraphFiles) -> bool:
        """Return whether any node pairs are held out for validation."""
        return bool(files.pair_counts.get(VALIDATION_PAIRS))

    def build_module(self, graph: GraphBackend, train: TrainConfig) -> LinkPredictionModule:
        """Return the module to train, with a CUDA graph step where that is possible."""
        module_class = CudaGraphLinkPredictionModule if self._can_capture_step(graph) else LinkPredictionModule
        module = module_class(graph.files.relations, self.input_dimensions, self.model, train, graph.files.node_counts)
        if self.initial_weights:
            module.load_initial_weights(self.initial_weights)
        return module

    def build_sampler(self, graph: GraphBackend, train: TrainConfig) -> LinkSampler:
        """Return the sampler, which pads its batches to static shapes for a CUDA graph step."""
        return LinkSampler(graph, self.model, train, is_padded=self._can_capture_step(graph))

    def _can_capture_step(self, graph: GraphBackend) -> bool:
        """A CUDA graph requires static shapes, and only the mean aggregator accepts padded neighbor lists."""
        return graph.device.type == self.capture_device_type and self.model.uses_plain_mean
