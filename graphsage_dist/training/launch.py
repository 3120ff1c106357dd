"""Run a training job in this process or on Ray."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from graphsage_dist.config import ClusterConfig
from graphsage_dist.errors import InsufficientResourcesError
from graphsage_dist.training.distributed.ray_session import open_ray_session
from graphsage_dist.training.fit import TrainingJob, WorkerContext, run_training_loop
from graphsage_dist.utils.device import select_local_device
from graphsage_dist.utils.logging import create_progress_bar
from graphsage_dist.utils.object_store import StorageDirectory

# A local Ray may have more logical CPUs than this machine has cores, so that a cluster setup can be tried on a laptop.
MAX_OVERSUBSCRIPTION = 4  # logical CPUs for each core
MIN_CPU_LIMIT = 8  # allowed however few cores there are


def create_ray_session_if_needed(config: ClusterConfig) -> AbstractContextManager[Path | None] | None:
    """Return the Ray session that `config` needs, not yet entered, or None if training runs in this process.

    Ray takes about 15 s to start, so `cluster.engine=auto` does not use it for a single device.
    """
    trainer_count = config.trainers
    if not trainer_count:
        trainer_count = torch.cuda.device_count() if select_local_device(config).type == "cuda" else 1
    needs_ray = config.engine == "ray" or config.is_distributed or trainer_count > 1
    if config.engine == "local" or not needs_ray:
        return None
    cpu_count = trainer_count * (config.threads or 1) + config.shard_count
    core_count = len(os.sched_getaffinity(0))
    max_cpu_count = max(MAX_OVERSUBSCRIPTION * core_count, MIN_CPU_LIMIT)
    if not config.existing_cluster_address and cpu_count > max_cpu_count:
        raise InsufficientResourcesError(
            f"{trainer_count} trainers and {config.shard_count} shards need {cpu_count} CPUs, and this machine has "
            f"{core_count}, which can be oversubscribed to at most {max_cpu_count}. "
            "Lower cluster.trainers, cluster.threads or cluster.partitions, or set cluster.address."
        )
    return open_ray_session(config.existing_cluster_address, cpu_count, config.wait_seconds)


def launch_training(
    job: TrainingJob,
    config: ClusterConfig,
    upload_directory: Callable[[Path], StorageDirectory] = StorageDirectory.from_address,
) -> None:
    """Run `job` with a progress bar. `upload_directory` copies a local directory to storage that all machines read."""
    with create_progress_bar("train", job.max_steps, "steps") as progress:

        def report_progress(step: int, metrics: dict[str, float]) -> None:
            progress.set_postfix(metrics, refresh=False)
            progress.update(step - progress.n)

        session = create_ray_session_if_needed(config)
        if not session:
            run_training_loop(job, WorkerContext(select_local_device(config), config.threads), report_progress)
            return
        torch.cuda.empty_cache()  # the trainers are other processes, and need the GPU memory
        with session as local_ray_directory:
            from graphsage_dist.training.distributed.ray_train import train_on_ray

            train_on_ray(job, config, local_ray_directory, report_progress, upload_directory)
