"""Check a job's memory and disk requirements before it starts, and suggest settings with which it would fit.

All sizes are lower bounds, so that a job that does fit is never refused.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from graphsage_dist.config import Config
from graphsage_dist.errors import InputError
from graphsage_dist.features.flows.names import FLOW_FEATURE_NAMES, FLOW_INPUT_NAMES
from graphsage_dist.graph.schema import AGGREGATE_FEATURE_COUNT, Size
from graphsage_dist.utils.system import get_free_disk_bytes, get_total_memory_bytes
from graphsage_dist.workspace.layout import Workspace

GIB = 2**30
STAGES = ("ingest", "read", "snapshot", "train", "embed", "publish")  # "read" reads the graph from Neo4j
PROCESS_BYTES = 0.5 * GIB  # the interpreter and its libraries
MEMORY_BYTES_PER_NODE = {"ingest": 200, "read": 50, "snapshot": 150, "train": 100, "embed": 100, "publish": 200}
NVIDIA_DEVICE = Path("/dev/nvidiactl")  # exists if there is a GPU; checking it avoids the slow import of torch
HALF_PRECISION_BYTES = 2


def check_capacity(config: Config, size: Size, stages: Sequence[str] = STAGES) -> None:
    """Raise InputError if `stages` on a graph of this `size` need more memory or disk space than the machine has."""
    if "read" in stages and any(config.snapshot.window):  # the window's size is not known until it has been read
        stages = stages[: stages.index("read") + 1]
    job = f"{size.nodes:,} nodes and {size.transactions:,} transactions"

    required_memory = estimate_memory_bytes(config, size, stages)
    available_memory = get_total_memory_bytes()
    if required_memory > available_memory:
        raise InputError(
            f"{job} need {required_memory / GIB:,.1f} GiB of memory with these settings, and there are "
            f"{available_memory / GIB:.1f}. {_suggest_settings(config, size, stages, available_memory)}"
        )

    root = Workspace(config.workspace).root
    required_disk = estimate_disk_bytes(config, size, stages)
    free_disk = get_free_disk_bytes(root)
    if required_disk <= free_disk:
        return
    # The workspace's files count as free, since an interrupted attempt at this job may have written them.
    if required_disk > free_disk + sum(path.lstat().st_size for path in root.rglob("*")):
        raise InputError(
            f"{job} need {required_disk / GIB:,.1f} GiB of disk, and {root} has {free_disk / GIB:.1f} free. "
            "Set workspace=DIR on a larger disk, or use a shorter period."
        )


def estimate_memory_bytes(config: Config, size: Size, stages: Sequence[str]) -> float:
    """Return the peak memory of the largest of `stages`, plus that of the workspace's Neo4j if they use it.

    Memory-mapped files do not count. Edge arrays are always mapped, and node tables are mapped if memory is low.
    """
    bytes_by_stage = {stage: PROCESS_BYTES + MEMORY_BYTES_PER_NODE[stage] * size.nodes for stage in stages}
    if "train" in stages and not config.cluster.existing_cluster_address:
        bytes_by_stage["train"] += _estimate_worker_bytes(config, size)
    peak_bytes = max(bytes_by_stage.values())
    uses_local_server = not config.neo4j.uri and ("ingest" in stages or "read" in stages)
    if not uses_local_server:
        return peak_bytes
    database_bytes = _estimate_database_bytes(size)
    heap_bytes = min(config.neo4j.heap_gb * GIB, GIB + database_bytes)
    page_cache_bytes = min(config.neo4j.page_cache_gb * GIB, database_bytes)
    return peak_bytes + heap_bytes + page_cache_bytes


def estimate_disk_bytes(config: Config, size: Size, stages: Sequence[str]) -> float:
    """Return the size of the files that `stages` write. A view is a snapshot's cached adjacency lists and features."""
    flow_width = len(FLOW_FEATURE_NAMES) if config.features.flows else 0
    feature_bytes_per_node = 4 * (AGGREGATE_FEATURE_COUNT + flow_width + config.features.sketch_width)
    view_bytes = 8 * size.transactions + size.nodes * (8 * size.relations + feature_bytes_per_node)
    bytes_by_stage = {
        "ingest": 0 if config.neo4j.uri else _estimate_database_bytes(size),
        "read": 32 * size.transactions,
        "snapshot": 24 * size.transactions + view_bytes,
        "train": view_bytes + _estimate_input_bytes(config, size),
        "embed": 4 * config.model.dimensions * size.nodes,
        "publish": 0 if config.neo4j.uri else 12 * config.model.dimensions * size.nodes,
    }
    return sum(bytes_by_stage[stage] for stage in stages)


def _estimate_database_bytes(size: Size) -> float:
    return 116 * size.transactions + 100 * size.nodes


def _estimate_worker_bytes(config: Config, size: Size) -> float:
    """Return the memory of all trainers and shards, when they run on this machine."""
    cluster = config.cluster
    trainer_bytes = PROCESS_BYTES if cluster.is_distributed else 0.0
    if cluster.device == "cpu" or (cluster.device == "auto" and not NVIDIA_DEVICE.exists()):
        trainer_bytes += _estimate_batch_bytes(config, size)
    shard_bytes = _estimate_input_bytes(config, size) if cluster.partitions > 1 else 0
    return shard_bytes + (cluster.trainers or 1) * trainer_bytes


def _estimate_input_bytes(config: Config, size: Size) -> float:
    """Return the size of the model's per-node input tables, for an embedding's structural and behavior parts."""
    block_count = 1 + size.relations  # a node's own features, and its neighbors' mean for each relation
    structural_width = float(config.features.sketch_width)
    feature_count = AGGREGATE_FEATURE_COUNT + (len(FLOW_INPUT_NAMES) if config.features.flows else 0)
    behavior_width = 0.0
    if config.model.behaviour_dimensions:
        behavior_width = feature_count * block_count
    else:
        structural_width += feature_count
    if config.model.precomputes_outer_hop:
        structural_width *= block_count
    return HALF_PRECISION_BYTES * size.nodes * (structural_width + behavior_width)


def _estimate_batch_bytes(config: Config, size: Size) -> float:
    """Return the size of a batch's activations and scores, if every node has the graph's mean degree."""
    model, train = config.model, config.train
    mean_degree = size.transactions / max(size.nodes, 1)
    row_count = 2.0 * train.batch_size + (train.negatives or train.batch_size)
    for fanout in model.num_neighbors[:-1]:
        row_count *= 1 + min(fanout, mean_degree)
    row_width = model.hidden + (1 + size.relations) * config.features.sketch_width
    in_batch_negative_count = train.batch_size / size.relations if train.loss == "softmax" else 0
    score_count = train.batch_size * (train.negatives + in_batch_negative_count)
    return HALF_PRECISION_BYTES * row_count * row_width + 8 * score_count


def _suggest_settings(config: Config, size: Size, stages: Sequence[str], available_bytes: int) -> str:
    """Return a sentence that names the least harmful overrides with which the job fits in `available_bytes`."""
    for overrides, smaller_config in _iter_smaller_configs(config):
        if estimate_memory_bytes(smaller_config, size, stages) <= available_bytes:
            return f"It would fit with {overrides}."
    return "Use a larger machine, or a shorter period."


def _iter_smaller_configs(config: Config) -> Iterator[tuple[str, Config]]:
    """Yield overrides that need less memory, each with the resulting config, the least harmful first."""
    for page_cache_gb in range(config.neo4j.page_cache_gb, 0, -1):
        for heap_gb in sorted({config.neo4j.heap_gb, min(config.neo4j.heap_gb, 2)}, reverse=True):
            neo4j = replace(config.neo4j, page_cache_gb=page_cache_gb, heap_gb=heap_gb)
            yield f"neo4j.page_cache_gb={page_cache_gb} neo4j.heap_gb={heap_gb}", replace(config, neo4j=neo4j)
    yield "cluster.partitions=1", replace(config, cluster=replace(config.cluster, partitions=1))
    yield "cluster.trainers=1", replace(config, cluster=replace(config.cluster, trainers=1))
    batch_size = config.train.batch_size // 2
    while batch_size:
        yield f"train.batch_size={batch_size}", replace(config, train=replace(config.train, batch_size=batch_size))
        batch_size //= 2
    remote_neo4j = replace(config.neo4j, uri="neo4j://remote")  # only used for the estimate
    yield "neo4j.uri naming a server on another machine", replace(config, neo4j=remote_neo4j)
