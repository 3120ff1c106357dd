"""Run Lightning DDP under Ray Train, and resume it if a process dies. Import this module only inside a Ray session.

A trainer is a data-parallel worker. A shard is an actor that serves one partition of the graph to the trainers.
"""

import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import ray
import ray.train
from lightning.pytorch.callbacks import LambdaCallback
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment
from ray.train.torch import TorchTrainer, get_device
from ray.train.v2.api.config import FailureConfig
from ray.util.queue import Queue

from graphsage_dist.config import ClusterConfig
from graphsage_dist.errors import Failure, StorageError, is_disk_full_error
from graphsage_dist.sampling.partitioned import PartitionedGraph, read_hub_inputs
from graphsage_dist.sampling.shard import ShardActor
from graphsage_dist.training.checkpoints import ProgressCallback
from graphsage_dist.training.distributed.placement import JobPlacement, build_node_affinity_options, check_machines
from graphsage_dist.training.distributed.rendezvous import RendezvousConfig
from graphsage_dist.training.fit import TrainingJob, WorkerContext, run_training_loop
from graphsage_dist.utils.cache_keys import compute_cache_key
from graphsage_dist.utils.files import build_directory_once
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.object_store import StorageDirectory

MAX_SUMMARY_CHARACTERS = 300


def train_on_ray(
    job: TrainingJob,
    config: ClusterConfig,
    local_ray_directory: Path | None,
    report_progress: ProgressCallback,
    upload_directory: Callable[[Path], StorageDirectory],
) -> None:
    """Run `job` on Ray, and resume it from its checkpoint up to `cluster.retries` times.

    `local_ray_directory` is None on an existing cluster. `upload_directory` then copies the graph to shared storage.
    Ray Train's own retries are not used: they would wait forever for a lost machine, and would not restart the shards.
    """
    placement = JobPlacement.from_config(config, bool(local_ray_directory))
    job_name = f"graphsage-{secrets.token_hex(8)}"
    hub_rows = read_hub_inputs(job.graph) if config.shard_count else {}

    def run_attempt(stack: ExitStack) -> None:
        shard_group, node_ids = stack.enter_context(placement.reserve_resources(config.wait_seconds))
        graph_files = job.graph
        if not local_ray_directory:
            graph_files = graph_files.relocate_directories(lambda directory: upload_directory(directory.path))
            check_machines(node_ids, graph_files.topology_directory, "topology.json")
        partitioned_graph = None
        if shard_group:
            partitioned_graph = PartitionedGraph(graph_files, config.shard_count, hub_rows, shard_group)
            stack.callback(partitioned_graph.close)
        progress_queue = Queue(actor_options=build_node_affinity_options(ray.get_runtime_context().get_node_id()))
        stack.callback(progress_queue.shutdown, force=True)
        threading.Thread(target=_forward_progress, args=(progress_queue, report_progress), daemon=True).start()
        attempt_directory = stack.enter_context(tempfile.TemporaryDirectory(dir=local_ray_directory))
        worker_job = replace(job, graph=graph_files)
        TorchTrainer(
            partial(_run_worker, worker_job, partitioned_graph, placement.thread_count, progress_queue, job_name),
            torch_config=RendezvousConfig(store_path=f"{attempt_directory}/ranks" if local_ray_directory else None),
            scaling_config=ray.train.ScalingConfig(
                num_workers=len(placement.trainer_bundles),
                use_gpu=placement.uses_gpus,
                resources_per_worker=placement.trainer_bundles[0],
                placement_strategy=placement.strategy,
            ),
            # Only Ray Train's local controller writes to `attempt_directory`. Checkpoints go to `job.output_directory`.
            run_config=ray.train.RunConfig(
                job_name, attempt_directory, failure_config=FailureConfig(controller_failure_limit=0)
            ),
        ).fit()

    for attempt_number in range(1, config.retries + 2):
        try:
            with ExitStack() as stack:
                run_attempt(stack)
            return
        except SystemExit as error:
            if error.code:
                raise error from None
            raise KeyboardInterrupt from None  # Ray Train converts Ctrl-C to an exit with code 0
        except (ray.train.TrainingFailedError, ray.exceptions.RayError) as error:
            causes = list(getattr(error, "worker_failures", {}).values()) or [error]
            fatal_causes = [cause for cause in causes if _is_fatal(cause)]
            if fatal_causes:
                raise fatal_causes[0] from error
            if not ray.is_initialized():  # the command is exiting, and this thread runs one of a sweep's trials
                raise
            if attempt_number > config.retries:
                raise Failure(
                    f"Training failed, and cluster.retries={config.retries} allows no more retries:\n{error}"
                ) from error
            log.warning(
                "  %s\n  resuming from the last checkpoint (%d of %d)",
                _summarize_failure(causes),
                attempt_number,
                config.retries,
            )


def _is_fatal(error: Exception) -> bool:
    """Return whether a retry would fail in the same way. A storage error may be transient."""
    return is_disk_full_error(error) or (isinstance(error, Failure) and not isinstance(error, StorageError))


def _summarize_failure(causes: list[Exception]) -> str:
    """Return the root cause in a few words. When one process dies, the others report only closed connections."""
    messages = [str(cause) for cause in causes]
    if any(ShardActor.__name__ in message for message in messages):
        return "a shard died"
    if any("actor died" in message or "health check" in message for message in messages):
        return "a trainer died"
    last_line = messages[0].strip().splitlines()[-1]
    return f"training failed: {last_line[:MAX_SUMMARY_CHARACTERS]}"


def _run_worker(
    job: TrainingJob,
    partitioned_graph: PartitionedGraph | None,
    thread_count: int,
    progress_queue: Queue,
    job_name: str,
) -> None:
    """Run the training loop in one trainer process. A full graph in object storage is downloaded first."""
    download_root = Path(tempfile.gettempdir(), job_name)

    def download_directory(remote_directory: StorageDirectory) -> StorageDirectory:
        """Download once for all the trainers of a machine, which then share the memory-mapped pages."""

        def copy_files(temporary_path: Path) -> None:
            remote_directory.copy_to(StorageDirectory.from_address(temporary_path), recursive=False)

        download_root.mkdir(mode=0o700, exist_ok=True)
        return StorageDirectory.from_address(
            build_directory_once(download_root / compute_cache_key(remote_directory.address), copy_files)
        )

    def delete_downloads(*_: object) -> None:
        """Unlink the files once every trainer has mapped them, so their space is freed even if a trainer is killed."""
        shutil.rmtree(download_root, ignore_errors=True)

    def report_progress(step: int, metrics: dict[str, float]) -> None:
        progress_queue.put((step, metrics))

    # A node type that is absent from the training period leaves its weights without a gradient.
    strategy = RayDDPStrategy(find_unused_parameters=True, broadcast_buffers=False)
    try:
        if not partitioned_graph and not job.graph.topology_directory.is_local:
            job = replace(job, graph=job.graph.relocate_directories(download_directory))
        host = ray.util.get_node_ip_address()
        worker = WorkerContext(get_device(), thread_count, partitioned_graph, strategy, RayLightningEnvironment(), host)
        run_training_loop(job, worker, report_progress, [LambdaCallback(on_train_start=delete_downloads)])
    finally:
        delete_downloads()


def _forward_progress(progress_queue: Queue, report_progress: ProgressCallback) -> None:
    try:
        while True:
            report_progress(*progress_queue.get())
    except (ray.exceptions.RayError, AttributeError):  # the queue was shut down
        pass
