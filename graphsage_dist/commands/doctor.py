"""The `doctor` command: check Java, Neo4j, storage, memory, GPUs and Ray against the settings.

Each check returns a sentence about what it found, or raises `Failure` with the problem and its fix.
"""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from graphsage_dist.commands.capacity import GIB, NVIDIA_DEVICE, STAGES, estimate_memory_bytes
from graphsage_dist.config import Config
from graphsage_dist.database.connection import open_database
from graphsage_dist.database.mapping import build_graph_mapping
from graphsage_dist.database.server.jars import fetch_jars, find_java
from graphsage_dist.database.server.process import LocalServer
from graphsage_dist.errors import Failure
from graphsage_dist.graph.schema import Size
from graphsage_dist.utils.system import get_free_disk_bytes, get_total_memory_bytes
from graphsage_dist.workspace.layout import Workspace

SMALL_JOB_SIZE = Size(100_000, 1_000_000)  # nodes and transactions
MIN_NEO4J_VERSION = (5, 26)


class Diagnostic(NamedTuple):
    """The result of one check."""

    check: str
    status: Literal["ok", "problem"]
    detail: str


def run_diagnostics(config: Config) -> list[Diagnostic]:
    """Run every check, also after one has failed, and return the results."""
    # Each check that needs the workspace opens it, so that an invalid path is reported as that check's problem.
    checks: dict[str, Callable[[Config], str]] = {
        "Java": _check_java,
        "Neo4j": _check_neo4j,
        "storage": _check_storage,
        "memory": _check_memory,
        "GPUs": _check_gpus,
        "Ray": _check_ray,
    }
    diagnostics = []
    for name, check in checks.items():
        try:
            diagnostics.append(Diagnostic(name, "ok", check(config)))
        except (Failure, OSError, ImportError) as error:
            diagnostics.append(Diagnostic(name, "problem", " ".join(str(error).split())))
    return diagnostics


def _check_java(config: Config) -> str:
    return "Not needed with neo4j.uri." if config.neo4j.uri else find_java()


def _check_neo4j(config: Config) -> str:
    workspace = Workspace.from_config(config)
    if not config.neo4j.uri and not LocalServer(workspace.neo4j, config.neo4j).exists:
        return f"The first ingest creates the workspace's database, with the server in {fetch_jars()}."
    with open_database(config.neo4j, workspace) as database:
        version, edition = database.read_version()
        node_count = build_graph_mapping(config.graph).read_size(database).nodes
    major, minor = version.partition("-")[0].split(".")[:2]
    if (int(major), int(minor)) < MIN_NEO4J_VERSION:
        raise Failure(f"Neo4j {version} is too old. Upgrade it to 5.26.")
    return f"{version} {edition} answers, and has {node_count:,} of the graph's nodes."


def _check_storage(config: Config) -> str:
    workspace = Workspace.from_config(config)
    for directory, setting in ((workspace.root, "workspace=DIR"), (Path(tempfile.gettempdir()), "TMPDIR")):
        existing_ancestor = next(path for path in (directory, *directory.parents) if path.exists())
        if not os.access(existing_ancestor, os.W_OK):
            raise Failure(f"This user cannot write to {existing_ancestor}. Set {setting}.")
        free_gib = get_free_disk_bytes(directory) / GIB
        if free_gib < 1:
            raise Failure(f"{directory} has only {free_gib:.2f} GiB free. Free some space, or set {setting}.")
    workspace.check_storage()
    detail = f"{workspace.root} has {get_free_disk_bytes(workspace.root) / GIB:,.0f} GiB free."
    return f"{detail} {workspace} can be written." if workspace.storage else detail


def _check_memory(config: Config) -> str:
    available_gib = get_total_memory_bytes() / GIB
    required_gib = estimate_memory_bytes(config, SMALL_JOB_SIZE, STAGES) / GIB
    if available_gib < required_gib:
        raise Failure(
            f"There are {available_gib:.1f} GiB, and with these settings even a million transactions need "
            f"{required_gib:.1f}. Raise the limit, or lower cluster.trainers or train.batch_size."
        )
    shared_memory_gib = shutil.disk_usage("/dev/shm").total / GIB
    if shared_memory_gib < 1 and (config.cluster.is_distributed or config.cluster.engine == "ray"):
        raise Failure(
            f"/dev/shm has {shared_memory_gib:.2f} GiB, and Ray and NCCL need at least 1. "
            "Use `docker run --shm-size=4g`, or mount an emptyDir with `medium: Memory` there."
        )
    return f"There are {available_gib:.1f} GiB, and {shared_memory_gib:.1f} in /dev/shm."


def _check_gpus(config: Config) -> str:
    import torch

    from graphsage_dist.utils.device import select_local_device

    if select_local_device(config.cluster).type == "cuda":
        return ", ".join(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
    would_use_local_gpu = config.cluster.device != "cpu" and not config.cluster.existing_cluster_address
    if would_use_local_gpu and NVIDIA_DEVICE.exists() and not torch.cuda.is_available():
        raise Failure(
            f"There is an NVIDIA driver, but torch {torch.__version__} can use no GPU. Check CUDA_VISIBLE_DEVICES, "
            "install the torch build for the CUDA version that `nvidia-smi` shows, or set cluster.device=cpu."
        )
    return "This machine's work runs on its CPUs."


def _check_ray(config: Config) -> str:
    from graphsage_dist.training.launch import create_ray_session_if_needed

    session = create_ray_session_if_needed(config.cluster)
    if not session:
        return "Not needed: these settings train in one process."
    with session as local_ray_directory:
        import ray

        from graphsage_dist.training.distributed.placement import JobPlacement, check_machines

        is_local_cluster = local_ray_directory is not None
        with JobPlacement.from_config(config.cluster, is_local_cluster).reserve_resources(config.cluster.wait_seconds):
            resources = ray.cluster_resources()
            node_ids = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
        if not is_local_cluster:
            # Every machine must be able to read what this one writes to the storage.
            workspace = Workspace.from_config(config)
            workspace.create()
            storage_root = workspace.get_storage_directory(workspace.root)
            storage_root.write_json("storage.json", {})
            check_machines(node_ids, storage_root, "storage.json")
        return (
            f"{ray.__version__} can schedule the job, on {len(node_ids)} machine(s) with "
            f"{resources.get('CPU', 0):.0f} CPUs and {resources.get('GPU', 0):.0f} GPUs."
        )
