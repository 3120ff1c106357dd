"""Shards, and the graph that is partitioned over Ray actors."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from training_setup import TrainingSetup, to_nested_lists

from graphsage_dist.config import ModelConfig
from graphsage_dist.sampling.local import LocalGraph
from graphsage_dist.sampling.requests import RecentEventsRequest
from graphsage_dist.sampling.sampler import run_coroutines
from graphsage_dist.sampling.shard import Shard
from graphsage_dist.training.distributed.ray_session import open_ray_session
from graphsage_dist.utils.arrays import pack_pair_keys


def test_each_shard_holds_only_its_own_rows(bank_snapshot):
    parts = TrainingSetup(bank_snapshot)

    total_bytes = Shard(parts.files).fetched_bytes
    for partition in range(3):
        shard = Shard(parts.files, partition, 3)
        arrays = list(shard.input_tables.values())
        arrays += [array for offsets_and_neighbors in shard.adjacency for array in offsets_and_neighbors]
        arrays += [table.pairs for table in shard.pair_tables.values()]
        assert all(array.flags.owndata for array in arrays)
        assert sum(array.nbytes for array in arrays) == shard.fetched_bytes == pytest.approx(total_bytes / 3, rel=0.05)


def test_shard_module_does_not_import_torch():
    program = "import sys, graphsage_dist.sampling.shard; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_batches_are_identical_for_one_two_and_three_partitions(bank_snapshot):
    with open_ray_session(None, cpu_count=6):
        from graphsage_dist.sampling.partitioned import PartitionedGraph, read_hub_inputs

        for exact_outer_hop, dtype in ((True, torch.bfloat16), (False, torch.float32)):
            model_config = ModelConfig(num_neighbors=(5, 3), exact_outer_hop=exact_outer_hop)
            parts = TrainingSetup(bank_snapshot, model_config, dtype=dtype)
            graphs = [PartitionedGraph(parts.files, count, read_hub_inputs(parts.files)) for count in (1, 2, 3)]
            for graph in graphs:
                for keys, is_validation in (([1], False), ([2, 3, 4], False), ([5, 6], True)):
                    batches = run_coroutines(
                        [parts.build_sampler(graph).build_batch_coroutine(key, is_validation) for key in keys], graph
                    )
                    expected = [parts.build_sampler().sample_batch(key, is_validation) for key in keys]
                    torch.testing.assert_close(to_nested_lists(batches), to_nested_lists(expected), rtol=0, atol=0)
                nodes = np.arange(parts.files.node_counts[parts.files.relations[0].center_type]).repeat(2)
                packed_rows = pack_pair_keys(nodes, np.resize([0, 100], len(nodes)))
                requests = [RecentEventsRequest(0, torch.from_numpy(packed_rows), fanout=3)]
                torch.testing.assert_close(
                    graph.execute_requests(requests), LocalGraph(parts.files).execute_requests(requests)
                )
                assert 0 < graph.get_resource_usage()["cached_bytes"] < graph.get_resource_usage()["moved_bytes"]
                graph.close()
