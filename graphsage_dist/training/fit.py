"""The training loop of one worker. The same function runs alone and under DDP, on a CPU and on a GPU."""

import logging
import math
import os
import signal
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, Strategy

from graphsage_dist.config import TrainConfig
from graphsage_dist.errors import Failure
from graphsage_dist.graph.schema import ALL_PAIRS
from graphsage_dist.models.weights import save_tensors
from graphsage_dist.sampling.files import GraphFiles
from graphsage_dist.sampling.local import LocalGraph
from graphsage_dist.sampling.sampler import GraphBackend
from graphsage_dist.training.batches import AVERAGING_INTERVAL_STEPS, BatchLoader, StepSeedLoader, ValidationBatchLoader
from graphsage_dist.training.checkpoints import (
    AtomicCheckpointIO,
    MetricsHistoryCallback,
    ProgressCallback,
    ResumableCheckpoint,
)
from graphsage_dist.training.environment import override_environment
from graphsage_dist.training.task import Task, TaskModule
from graphsage_dist.utils.device import fits_on_device
from graphsage_dist.utils.hashing import compute_array_digest
from graphsage_dist.utils.object_store import StorageDirectory
from graphsage_dist.utils.system import enable_memory_reuse
from graphsage_dist.utils.versioned_json import write_json
from graphsage_dist.workspace.run import RunFile

VALIDATION_PAIR_COUNT = 8192  # over all workers, in at most MAX_VALIDATION_BATCHES or `train.max_steps` batches
MAX_VALIDATION_BATCHES = 32
VALIDATION_SEED = 0  # independent of the job's seed, so that runs are validated on the same batches
MIN_SCORE_IMPROVEMENT = 0.001  # of the validation score, for early stopping
BASE_STEP_COUNT = 1000  # the default of `train.max_steps` for a graph of up to BASE_PAIR_COUNT node pairs
BASE_PAIR_COUNT = 1_000_000


@dataclass(frozen=True)
class TrainingJob:
    """What every worker needs for training. The first worker writes the results to `output_directory`."""

    graph: GraphFiles
    task: Task
    train: TrainConfig
    seed: int
    output_directory: StorageDirectory

    @property
    def max_steps(self) -> int:
        """`train.max_steps`, whose default grows with the square root of the graph's number of node pairs."""
        if self.train.max_steps:
            return self.train.max_steps
        pair_count = sum(self.graph.pair_counts[ALL_PAIRS].values())
        return int(round(BASE_STEP_COUNT * math.sqrt(max(pair_count / BASE_PAIR_COUNT, 1)), -2))


@dataclass(frozen=True)
class WorkerContext:
    """The device and the distributed setup of one worker. The defaults describe a single process."""

    device: torch.device
    thread_count: int | None = None
    partitioned_graph: GraphBackend | None = None  # if None, the worker loads the job's full graph
    strategy: Strategy | str = "auto"
    environment: LightningEnvironment | None = None
    host: str = "127.0.0.1"

    def all_gather(self, value: Any) -> list[Any]:
        """Return every worker's `value`, in rank order. All workers must call this together."""
        world_size = self.environment.world_size() if self.environment else 1
        values = [value] * world_size
        if world_size > 1:
            torch.distributed.all_gather_object(values, value)
        return values


def run_training_loop(
    job: TrainingJob, worker: WorkerContext, report_progress: ProgressCallback, callbacks: Sequence[Callback] = ()
) -> None:
    """Train `job`, resuming from its checkpoint if there is one, and write weights.pt and training.json."""
    start_time = time.perf_counter()
    graph = worker.partitioned_graph or _load_local_graph(job, worker)
    enable_memory_reuse()
    module = _build_module(job, graph)
    sampler = job.task.build_sampler(graph, job.train)
    if module.runs_captured_step and isinstance(worker.strategy, DDPStrategy):
        # A step that is captured as a CUDA graph runs its own all-reduce, so the module must not be wrapped in DDP.
        worker.strategy.configure_ddp = lambda: None  # type: ignore[method-assign]

    with job.output_directory.open_local_copy() as local_directory, _configure_lightning(worker):
        history = MetricsHistoryCallback(report_progress, local_directory / "tensorboard")
        trainer = _build_trainer(job, worker, local_directory, [*callbacks, history])
        loader_class = StepSeedLoader if module.runs_captured_step else BatchLoader
        training_loader = loader_class(sampler, trainer, job.seed, job.max_steps, job.train.validate_every)
        total_batch_count = min(VALIDATION_PAIR_COUNT / job.train.batch_size, MAX_VALIDATION_BATCHES, job.max_steps)
        batch_count = math.ceil(total_batch_count / trainer.world_size)
        validation_loader = ValidationBatchLoader(sampler, trainer, VALIDATION_SEED, batch_count, batch_count)
        checkpoint_path = local_directory / RunFile.CHECKPOINT
        with closing(training_loader), closing(history):
            trainer.fit(
                module,
                training_loader,
                validation_loader if job.task.has_validation_data(job.graph) else None,
                ckpt_path=checkpoint_path if checkpoint_path.exists() else None,
                weights_only=True,
            )

        weight_digests = _gather_weight_digests(module, worker)
        hosts = worker.all_gather(worker.host)
        if len(set(weight_digests)) > 1:
            raise Failure(f"The trainers ended with different weights ({weight_digests}), so the model was not saved.")
        if not trainer.is_global_zero:
            return
        # Save the last weights, not the best-scoring: the validation score ignores the auxiliary reconstruction loss.
        save_tensors(module.saved_module.cpu().state_dict(), local_directory / RunFile.WEIGHTS)
        summary = {
            "trainers": trainer.world_size,
            "partitions": graph.partition_count,
            "device": worker.device.type,
            "threads": torch.get_num_threads(),
            "hosts": hosts,
            "steps": trainer.global_step,
            "seconds": round(time.perf_counter() - start_time, 2),
            "sampling": {
                "batches": training_loader.sampled_batch_count + validation_loader.sampled_batch_count,
                "waited_seconds": round(training_loader.waited_seconds + validation_loader.waited_seconds, 2),
                **graph.get_resource_usage(),
            },
            "weight_digests": weight_digests,
            "history": history.epoch_metrics,
        }
        write_json(local_directory / RunFile.TRAINING, summary)
        StorageDirectory.from_address(local_directory).copy_to(job.output_directory)


def _load_local_graph(job: TrainingJob, worker: WorkerContext) -> LocalGraph:
    """Return the full graph: on the worker's device if the task can sample there and it fits, else memory-mapped."""
    # All workers must make the same choice, because it determines how they exchange gradients.
    if job.task.supports_gpu_sampling and all(worker.all_gather(fits_on_device(job.graph.size_bytes, worker.device))):
        return LocalGraph(job.graph, worker.device)
    return LocalGraph(job.graph, "cpu")


def _build_module(job: TrainingJob, graph: GraphBackend) -> TaskModule:
    """Initialize the task's module from `job.seed`, without changing the global random state."""
    with torch.random.fork_rng([]):
        torch.manual_seed(job.seed)
        return job.task.build_module(graph, job.train)


def _build_trainer(
    job: TrainingJob, worker: WorkerContext, local_directory: Path, callbacks: list[Callback]
) -> Trainer:
    """Return a Lightning trainer with weight averaging, early stopping, and checkpoints that it uploads."""
    config = job.train
    if config.averaging:
        callbacks.append(
            EMAWeightAveraging(decay=config.averaging, use_buffers=False, update_every_n_steps=AVERAGING_INTERVAL_STEPS)
        )
    if job.task.has_validation_data(job.graph):
        callbacks.append(EarlyStopping("score", MIN_SCORE_IMPROVEMENT, config.patience, mode="max"))
    checkpoint_io = AtomicCheckpointIO(
        on_saved=lambda: StorageDirectory.from_address(local_directory).copy_to(job.output_directory)
    )
    return Trainer(
        accelerator=worker.device.type,
        devices=1 if worker.environment is None else "auto",
        strategy=worker.strategy,
        plugins=[worker.environment or LightningEnvironment(), checkpoint_io],
        max_epochs=math.ceil(job.max_steps / config.validate_every),  # an epoch is the steps between validations
        logger=False,
        callbacks=[*callbacks, ResumableCheckpoint(local_directory / RunFile.CHECKPOINT)],
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def _gather_weight_digests(module: TaskModule, worker: WorkerContext) -> list[str]:
    weights = torch.nn.utils.parameters_to_vector(module.parameters()).numpy(force=True)
    return worker.all_gather(compute_array_digest(weights))


@contextmanager
def _configure_lightning(worker: WorkerContext) -> Iterator[None]:
    """Silence Lightning and set the thread count. Afterwards, undo Lightning's changes to the process's state."""
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.accelerators.cuda").setLevel(logging.WARNING)
    original_interrupt_handler = signal.getsignal(signal.SIGINT)
    original_thread_count = torch.get_num_threads()
    with warnings.catch_warnings(), override_environment():
        # Lightning's warnings about DataLoaders and directories do not apply.
        warnings.filterwarnings("ignore", module="lightning")
        if worker.device.type == "cpu":  # Lightning sets this, which makes Adam search for a GPU driver in each step
            os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
        torch.set_num_threads(worker.thread_count or original_thread_count)
        try:
            yield
        except SystemExit as error:  # Lightning converts Ctrl-C to SystemExit, and ignores SIGINT from then on
            if not isinstance(error.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, original_interrupt_handler)
            raise KeyboardInterrupt from None
        finally:
            torch.set_num_threads(original_thread_count)
