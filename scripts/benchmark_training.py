"""Measure training and inference speed on an untyped graph, with graphsage-dist's sampler, model and Lightning loop.

The model has two mean-aggregation layers, 32 → 128 → 32, with fan-out 20 then 10, the logistic loss and Adam.
The like-for-like mode does the same computation as the peers, DGL and PyG. The fast mode precomputes the outer hop,
shares negatives within a batch and chooses the precision. The benchmark needs none of Ray, Hydra and Neo4j.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.flop_counter import FlopCounterMode

from graphsage_dist.config import ClusterConfig, ModelConfig, TrainConfig
from graphsage_dist.features.node_features import NodeInputs, write_training_tables
from graphsage_dist.graph.schema import ALL_PAIRS, HIDEABLE_PAIRS, Relation
from graphsage_dist.graph.topology import Topology, write_adjacency, write_pairs, write_topology_index
from graphsage_dist.inference.layerwise import encode_all_nodes
from graphsage_dist.models.embedder import InputDimensions
from graphsage_dist.models.ranking import compute_auc
from graphsage_dist.sampling.files import GraphFiles
from graphsage_dist.sampling.local import LocalGraph
from graphsage_dist.sampling.sampler import LinkSampler
from graphsage_dist.training.fit import TrainingJob, WorkerContext, run_training_loop
from graphsage_dist.training.link_prediction import LinkPredictionModule
from graphsage_dist.training.link_prediction_task import LinkPredictionTask
from graphsage_dist.utils.device import select_local_device, select_training_dtype
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.utils.tensors import apply_linear
from graphsage_dist.workspace.run import RunFile

WARM_UP_STEPS = 20
UNDIRECTED_RELATIONS = [Relation(0, 0, 0)]  # one node type, and one relation that is its own reverse
MATMUL_SIZE = 2048  # of the square matrices that measure the device's peak rate


def get_synchronized_time() -> float:
    """Return the clock's seconds once the GPU, if there is one, has finished its queued work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_best_of_three(function: Callable[[], Any]) -> float:
    """Return the seconds of the fastest of three calls, which is also how the peers time inference."""
    durations = []
    for _ in range(3):
        start_time = get_synchronized_time()
        result = function()
        durations.append(get_synchronized_time() - start_time)
        del result  # freed outside the timed interval
    return min(durations)


class StepTimer(Callback):
    """Records the time at the end of the warm-up and at the end of the last training step."""

    def __init__(self, step_count: int) -> None:
        self.step_count = step_count
        self.time_by_step: dict[int, float] = {}

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        next_timed_step = self.step_count if self.time_by_step else WARM_UP_STEPS
        if trainer.global_step >= next_timed_step:
            self.time_by_step[trainer.global_step] = get_synchronized_time()

    @property
    def end_time(self) -> float:
        return self.time_by_step[self.step_count]

    @property
    def seconds_per_step(self) -> float:
        """The mean duration of the steps after the warm-up."""
        first_step = min(self.time_by_step)
        return (self.end_time - self.time_by_step[first_step]) / (self.step_count - first_step)


class GlorotInitializer(Callback):
    """Applies Glorot initialization, as DGL does. With PyG's smaller initial weights, this loss converges slowly."""

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        generator = torch.Generator().manual_seed(0)
        for parameter in module.parameters():
            if parameter.dim() == 2:
                torch.nn.init.xavier_uniform_(parameter, generator=generator)


def build_configs(is_fast: bool, step_count: int, batch_size: int) -> tuple[ModelConfig, TrainConfig]:
    """Return the settings of the fast mode or the like-for-like mode."""
    model = ModelConfig(
        behaviour_dimensions=0,
        activity_share=0,
        num_neighbors=(20, 10),
        exact_outer_hop=is_fast,
        dropout=0,
        normalize=False,
    )
    train = TrainConfig(
        max_steps=step_count,
        batch_size=batch_size,
        loss="logistic",
        negatives=128 if is_fast else 0,
        uniform_weight=1,
        averaging=0 if is_fast else 0.9,  # with one negative for each edge, the last step's weights are noisy
        validate_every=step_count,
        precision="auto" if is_fast else "float32",
        compile=True,
    )
    return model, train


def build_topology(directory: Path, pairs: np.ndarray, node_count: int, is_fast: bool) -> Topology:
    """Write and open the topology of `pairs`, an [edge_count, 2] array of node indices.

    The fast mode merges parallel edges, as graphsage-dist always does. Like-for-like keeps them, as the peers do.
    """
    neighbor_pairs = pairs
    if is_fast:
        pair_keys = np.unique(pairs.min(1) * node_count + pairs.max(1))
        neighbor_pairs = np.stack(divmod(pair_keys, node_count), axis=1)
    write_pairs(directory, ALL_PAIRS, 0, [neighbor_pairs])
    write_pairs(directory, HIDEABLE_PAIRS, 0, [pairs])  # the training edges
    write_adjacency(directory, [node_count], UNDIRECTED_RELATIONS)
    return write_topology_index(directory, [node_count], UNDIRECTED_RELATIONS, ALL_PAIRS, HIDEABLE_PAIRS)


def measure_matmul_utilization(
    sampler: LinkSampler, module: LinkPredictionModule, dtype: torch.dtype, device: torch.device, step_seconds: float
) -> float:
    """Return a training step's matrix-multiplication FLOP/s, as a fraction of the device's on large square matrices."""
    with FlopCounterMode(display=False) as counter:
        module.compute_loss(sampler.sample_batch(0)).backward()
    matrix = torch.randn(MATMUL_SIZE, MATMUL_SIZE).to(device, dtype)
    peak_flops_per_second = 2 * MATMUL_SIZE**3 / time_best_of_three(lambda: apply_linear(matrix, matrix))
    return counter.get_total_flops() / step_seconds / peak_flops_per_second


def compute_held_out_auc(embeddings: np.ndarray, edges_path: Path) -> float:
    """Return the dot product's AUC on the edges in an .npz file, against the same edges with shuffled targets."""
    edges = np.load(edges_path)
    sources = embeddings[edges["src"]]
    targets = embeddings[edges["dst"]]
    positive_scores = (sources * targets).sum(1)
    negative_scores = (sources * np.random.default_rng(0).permutation(targets)).sum(1)
    return round(compute_auc(positive_scores, negative_scores) or 0, 4)


def run_benchmark(options: argparse.Namespace, directory: Path) -> dict[str, Any]:
    """Train and embed with all intermediate files in `directory`, and return the measurements."""
    is_fast = options.mode == "fast"
    device = select_local_device(ClusterConfig())
    default_step_count = 1000 if options.save or options.fresh or is_fast else 300
    step_count = options.steps or default_step_count
    model, train = build_configs(is_fast, step_count, options.batch_size)
    dtype = select_training_dtype(train, device)
    arrays = np.load(options.graph)
    x = torch.from_numpy(arrays["x"])
    topology = build_topology(
        directory, np.stack([arrays["src"], arrays["dst"]], axis=1).astype(np.int64), len(x), is_fast
    )
    feature_directory = directory / "rows"
    feature_directory.mkdir()
    timer = StepTimer(step_count)
    callbacks: list[Callback] = [timer] if is_fast else [timer, GlorotInitializer()]

    start_time = get_synchronized_time()
    write_training_tables(feature_directory, topology, NodeInputs([x]), model.precomputes_outer_hop, dtype)
    task = LinkPredictionTask(InputDimensions(x.shape[1], 0), model)
    job = TrainingJob(
        GraphFiles.from_topology(topology, feature_directory), task, train, 0, StorageDirectory.from_address(directory)
    )
    run_training_loop(job, WorkerContext(device), lambda *_: None, callbacks)

    module = LinkPredictionModule(UNDIRECTED_RELATIONS, task.input_dimensions, model, train)
    module.embedder.load_state_dict(torch.load(directory / RunFile.WEIGHTS, weights_only=True))
    sampler = LinkSampler(LocalGraph(job.graph), model, train)
    utilization = measure_matmul_utilization(sampler, module, dtype, device, timer.seconds_per_step)

    inference_arguments = module.embedder.encoder.to(device), Topology(directory, device), [x.to(device)]
    result: dict[str, Any] = {
        "mode": options.mode,
        "device": device.type,
        "dtype": str(dtype).removeprefix("torch."),
        "edges_per_second": round(train.batch_size / timer.seconds_per_step),
        "training_seconds": round(timer.end_time - start_time, 2),  # includes the precomputed hop and the warm-up
        "share_of_product_rate": round(utilization, 3),
        "inference_seconds": round(time_best_of_three(lambda: encode_all_nodes(*inference_arguments)), 3),
    }
    embeddings = encode_all_nodes(*inference_arguments)[0].numpy(force=True)
    if options.save:
        np.save(options.save, embeddings)
    if options.fresh:
        result["auc"] = compute_held_out_auc(embeddings, options.fresh)
    return result


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark training", description=__doc__)
    parser.add_argument("--graph", type=Path, required=True, help="Read the arrays src, dst and x from this .npz file.")
    parser.add_argument("--mode", choices=["like-for-like", "fast"], required=True, help="Train in this mode.")
    parser.add_argument("--batch-size", type=int, default=1024, help="Train on this many edges in each step.")
    parser.add_argument(
        "--steps",
        type=int,
        help=f"Train for this many steps, which must be more than {WARM_UP_STEPS}. The default is 1,000, or 300 for "
        "like-for-like without --save and --fresh.",
    )
    parser.add_argument("--fresh", type=Path, help="Report the AUC on the held-out edges in this .npz file.")
    parser.add_argument("--save", type=Path, help="Write every node's embedding to this .npy file.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        print(json.dumps(run_benchmark(options, Path(temporary_directory))))


if __name__ == "__main__":
    main()
