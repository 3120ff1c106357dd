"""The resources that a training job requests from a Ray cluster. Import this module only inside a Ray session.

A trainer is a data-parallel worker. A shard is an actor that serves one partition of the graph to the trainers.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal, NamedTuple, Self

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from graphsage_dist.config import ClusterConfig
from graphsage_dist.errors import InputError, InsufficientResourcesError
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.object_store import StorageDirectory

PLACEMENT_TIMEOUT_SECONDS = 3  # Ray schedules a placement group within this time if the resources are free
ROLE_RESOURCE_AMOUNT = 0.001  # enough to select the machines of a role, without limiting how many processes they run
CONFIG_KEYS_BY_RESOURCE = {"CPU": "cluster.trainers, cluster.threads or cluster.partitions", "GPU": "cluster.trainers"}
Bundle = dict[str, float]  # the Ray resources of one process


class Reservation(NamedTuple):
    """The resources that Ray has assigned to a job."""

    shard_group: PlacementGroup | None  # None if the graph is not partitioned
    node_ids: set[str]  # the machines of the trainers and the shards


@dataclass(frozen=True)
class JobPlacement:
    """The Ray resources of each trainer and each shard of a job.

    If some machines have the Ray resource `trainer`, trainers run only there. The same holds for `sampler` and shards.
    """

    trainer_bundles: list[Bundle]
    shard_bundles: list[Bundle]
    thread_count: int  # for each trainer

    @classmethod
    def from_config(cls, config: ClusterConfig, is_local_cluster: bool, concurrent_job_count: int = 1) -> Self:
        """Return the placement of one of `concurrent_job_count` equal jobs.

        By default, the threads of all jobs fit on the smallest machine, so the jobs can continue if only it survives.
        """
        cluster_resources = ray.cluster_resources()
        trainer_resources = _get_role_resources("trainer", cluster_resources)
        shard_resources = _get_role_resources("sampler", cluster_resources)
        gpu_count = 0 if config.device == "cpu" else int(cluster_resources.get("GPU", 0))
        trainer_count = config.trainers or gpu_count or 1
        if trainer_count <= gpu_count or config.device == "cuda":
            trainer_resources["GPU"] = 1
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        eligible_cpu_counts = [machine["CPU"] for machine in machines if machine.keys() >= {"CPU", *trainer_resources}]
        core_count = len(os.sched_getaffinity(0)) if is_local_cluster else int(min(eligible_cpu_counts, default=1))
        trainer_core_count = core_count // concurrent_job_count - config.shard_count
        thread_count = config.threads or max(trainer_core_count // trainer_count, 1)
        trainer_bundles = [{"CPU": thread_count, **trainer_resources}] * trainer_count
        shard_bundles = [{"CPU": 1, **shard_resources}] * config.shard_count
        return cls(trainer_bundles, shard_bundles, thread_count)

    @property
    def uses_gpus(self) -> bool:
        return "GPU" in self.trainer_bundles[0]

    @property
    def strategy(self) -> Literal["PACK", "SPREAD"]:
        """PACK for GPUs, which communicate fastest within a machine. SPREAD for CPUs, for more memory and cache."""
        return "PACK" if self.uses_gpus else "SPREAD"

    @contextmanager
    def reserve_resources(self, timeout_seconds: float) -> Iterator[Reservation]:
        """Wait until the whole job can be scheduled, and hold the shards' resources for the block.

        The trainers' resources are released before the block, because Ray Train reserves them itself.
        """
        deadline = time.monotonic() + timeout_seconds
        with ExitStack() as stack:
            with _request_placement_group(self.trainer_bundles, self.strategy) as trainer_group:
                self._wait_for_group(trainer_group, deadline, timeout_seconds)
                shard_group = None
                if self.shard_bundles:
                    shard_group = stack.enter_context(_request_placement_group(self.shard_bundles, "SPREAD"))
                    self._wait_for_group(shard_group, deadline, timeout_seconds)
                tables = [placement_group_table(group) for group in (trainer_group, shard_group) if group]
            node_ids = {node_id for table in tables for node_id in table["bundles_to_node_id"].values()}
            yield Reservation(shard_group, node_ids)

    def count_schedulable_jobs(self, max_job_count: int) -> int:
        """Return how many such jobs Ray can schedule concurrently now, up to `max_job_count`."""
        bundles = self.trainer_bundles + self.shard_bundles
        with ExitStack() as stack:
            for job_count in range(max_job_count):
                group = stack.enter_context(_request_placement_group(bundles, "SPREAD"))
                if not group.wait(PLACEMENT_TIMEOUT_SECONDS):
                    return job_count
        return max_job_count

    def _wait_for_group(self, group: PlacementGroup, deadline: float, timeout_seconds: float) -> None:
        if group.wait(PLACEMENT_TIMEOUT_SECONDS):
            return
        log.info("  waiting for Ray, at most %d s: %s", timeout_seconds, self._describe_missing_resources())
        if not group.wait(max(round(deadline - time.monotonic()), 1)):
            raise InsufficientResourcesError(
                f"Ray could not schedule the job in {timeout_seconds} s (cluster.wait_seconds): "
                f"{self._describe_missing_resources()}"
            )

    def _describe_missing_resources(self) -> str:
        job_description = f"{len(self.trainer_bundles)} trainers and {len(self.shard_bundles)} shards"
        cluster_resources = ray.cluster_resources()
        bundles = self.trainer_bundles + self.shard_bundles
        required = {resource: sum(bundle.get(resource, 0) for bundle in bundles) for resource in ("GPU", "CPU")}
        for resource, required_count in required.items():
            total_count = cluster_resources.get(resource, 0)
            if required_count > total_count:
                return (
                    f"{job_description} need {required_count:.0f} {resource}s, and the cluster has {total_count:.0f}, "
                    f"which is {required_count - total_count:.0f} too few. "
                    f"Add machines, or lower {CONFIG_KEYS_BY_RESOURCE[resource]}."
                )
        return (
            f"{job_description} need {required['CPU']:.0f} CPUs, "
            f"with {self.thread_count} on one machine for each trainer, "
            f"and {required['GPU']:.0f} GPUs. The cluster's resources are in use, or not on the right machines. "
            f"Try later, or lower {CONFIG_KEYS_BY_RESOURCE['CPU']}."
        )


def _get_role_resources(role: str, cluster_resources: dict[str, float]) -> Bundle:
    """Return the resources that restrict a process to the machines of `role`, if any machine has that role."""
    return {role: ROLE_RESOURCE_AMOUNT} if role in cluster_resources else {}


@contextmanager
def _request_placement_group(bundles: list[Bundle], strategy: str) -> Iterator[PlacementGroup]:
    group = placement_group(bundles, strategy)
    try:
        yield group
    finally:
        remove_placement_group(group)


def build_node_affinity_options(node_id: str) -> dict[str, Any]:
    """Return the Ray options that run a task or an actor on one machine, without reserving a CPU."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def check_machines(node_ids: Iterable[str], shared_directory: StorageDirectory, json_file_name: str) -> None:
    """Raise InputError unless each machine has this package version and can read the file in `shared_directory`."""
    required_version = metadata.version("graphsage-dist")
    address = shared_directory.address

    def find_problem() -> str | None:  # Ray pickles a nested function by value, so it runs without this package
        versions = [distribution.version for distribution in metadata.distributions(name="graphsage-dist")]
        if not versions:
            return f"has no graphsage-dist. Install {required_version} there."
        if versions[0] != required_version:
            return f"has graphsage-dist {versions[0]}. Install {required_version} there."
        from graphsage_dist.errors import StorageError
        from graphsage_dist.utils.object_store import StorageDirectory

        try:
            StorageDirectory(address).read_json(json_file_name)
        except StorageError as error:
            return f"needs credentials of its own. {error}"
        except OSError:
            return (
                f"cannot read {address}. Set storage= to a directory that every machine mounts, "
                "or to s3://BUCKET/PREFIX."
            )
        return None

    host_by_node_id = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    future_by_host = {
        host_by_node_id[node_id]: ray.remote(find_problem).options(**build_node_affinity_options(node_id)).remote()
        for node_id in node_ids
    }
    problems = ray.get(list(future_by_host.values()))
    for host, problem in sorted(zip(future_by_host, problems, strict=True)):
        if problem:
            raise InputError(f"The Ray machine {host} {problem}")
