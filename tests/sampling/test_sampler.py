"""The random number generator and the neighbor sampler."""

import numpy as np
import pytest
import torch
from conftest import build_payment_table, write_test_snapshot
from training_setup import TrainingSetup

from graphsage_dist.config import ModelConfig, TrainConfig
from graphsage_dist.graph.schema import list_relation_indices
from graphsage_dist.sampling.local import DeviceShard, LocalGraph
from graphsage_dist.sampling.requests import AdjacencyMaskRequest, NeighborsRequest
from graphsage_dist.sampling.rng import hash_random, hash_random_below
from graphsage_dist.sampling.shard import Shard
from graphsage_dist.utils.device import CPU


def list_neighbors(topology, relation_index, node):
    return topology.get_adjacency(relation_index).slice_nodes(slice(node, node + 1)).neighbors.tolist()


def test_random_numbers_are_uniform_and_equal_for_integers_and_tensors():
    samples = hash_random_below(5, torch.arange(70_000), 7)
    assert (samples.bincount() - 10_000).abs().max() < 400
    assert samples[:50].tolist() == [hash_random_below(5, counter, 7) for counter in range(50)]
    assert len({hash_random(hash_random(0, rank), step) for rank in range(8) for step in range(1000)}) > 7990


def test_neighbors_are_sampled_uniformly_without_replacement(tmp_path):
    parts = TrainingSetup(
        write_test_snapshot(tmp_path, build_payment_table(*(("a1", f"m{index}", 1, 0) for index in range(13))))
    )
    shard = Shard(parts.files)
    node = np.array([0])
    samples = torch.tensor(
        np.concatenate([shard.sample_neighbors(0, node, hash_random(1, step), 5) for step in range(2600)])
    )
    assert all(len(set(row)) == 5 for row in samples.tolist())
    assert (samples.flatten().bincount() - 1000).abs().max() < 100
    assert shard.sample_neighbors(0, node, 0, 15).tolist() == [[*range(13), -1, -1]]


def test_positives_are_edges_and_masks_are_exactly_the_false_negatives(bank_snapshot):
    parts = TrainingSetup(bank_snapshot)
    batch = parts.build_sampler().sample_batch(3)
    seeds = torch.cat([tree.nodes for tree in batch.trees]).split(batch.segment_lengths)
    for relation_index, labels in zip(parts.topology.pair_counts["anchored"], batch.link_labels, strict=True):
        candidates = torch.cat([seeds[labels.target_segment], seeds[labels.uniform_segment]]).tolist()
        masks = torch.cat([labels.false_in_batch_mask, labels.false_uniform_mask], 1).tolist()
        for row, source in enumerate(seeds[labels.source_segment].tolist()):
            false_negatives = set(list_neighbors(parts.topology, relation_index, source))
            if relation_index == 0:  # its sources and targets have the same node type
                false_negatives.add(source)
            assert candidates[row] in false_negatives
            assert masks[row] == [candidate in false_negatives for candidate in candidates]


@pytest.mark.parametrize("candidate_count", [1, 300])
def test_device_shard_gives_the_same_responses_as_the_cpu_kernels(bank_snapshot, candidate_count):
    parts = TrainingSetup(bank_snapshot)
    cpu_graph = LocalGraph(parts.files)
    device_shard = DeviceShard(parts.files, CPU)
    relation_index = 5  # from merchants, hubs included, to their payers
    merchants = torch.arange(parts.topology.node_counts[2])
    requests = [
        AdjacencyMaskRequest(relation_index, merchants, torch.arange(candidate_count) * 3),
        NeighborsRequest(relation_index, merchants, torch.tensor(2**32 - candidate_count), 7),
    ]
    for request, expected in zip(requests, cpu_graph.execute_requests(requests), strict=True):
        assert expected.any()
        assert device_shard.handle_request(request).tolist() == expected.tolist()


def test_training_edge_is_hidden_from_both_endpoints(bank_snapshot):
    parts = TrainingSetup(bank_snapshot, ModelConfig(num_neighbors=(500, 1)))
    topology = parts.topology
    batch = parts.build_sampler().sample_batch(1)
    seeds = [(tree, row) for tree in batch.trees for row in range(len(tree.nodes))]

    def assert_partner_is_hidden(relation_index, seed_index, partner_index):
        tree, row = seeds[seed_index]
        partner_tree, partner_row = seeds[partner_index]
        neighbors = list_neighbors(topology, relation_index, int(tree.nodes[row]))
        expected_neighbors = [neighbor for neighbor in neighbors if neighbor != partner_tree.nodes[partner_row]]
        hop_index = list_relation_indices(topology.relations, tree.node_type_index).index(relation_index)
        hop = tree.hops[hop_index]
        assert hop.tree.nodes[hop.offsets[row] : hop.offsets[row + 1]].tolist() == expected_neighbors
        expected_mean = parts.inputs.structural[partner_tree.node_type_index][expected_neighbors].mean(0).nan_to_num()
        actual_mean = tree.inputs.gather()[row].split(64)[1 + hop_index]
        torch.testing.assert_close(actual_mean, expected_mean, atol=1e-4, rtol=0)

    seed_indices = torch.arange(len(seeds)).split(batch.segment_lengths)
    for forward_index, labels in zip(topology.pair_counts["anchored"], batch.link_labels, strict=True):
        for source_index, target_index in zip(
            seed_indices[labels.source_segment], seed_indices[labels.target_segment], strict=True
        ):
            assert_partner_is_hidden(forward_index, source_index, target_index)
            assert_partner_is_hidden(topology.relations[forward_index].reverse_index, target_index, source_index)


@pytest.mark.parametrize("exact_outer_hop", [True, False])
def test_padding_changes_neither_loss_nor_gradients(bank_snapshot, exact_outer_hop):
    parts = TrainingSetup(bank_snapshot, ModelConfig(num_neighbors=(4, 3), exact_outer_hop=exact_outer_hop))
    losses = [
        parts.module.compute_loss(parts.build_sampler(padded=is_padded).sample_batch(2)) for is_padded in (False, True)
    ]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(parts.module.parameters())) for loss in losses))


def test_padded_step_has_no_data_dependent_shapes(bank_snapshot):
    """Tensors on `meta` have shapes and no data, so a shape that depends on data fails, as it would in a CUDA graph."""
    parts = TrainingSetup(bank_snapshot, dtype=torch.bfloat16)
    sampler = parts.build_sampler(LocalGraph(parts.files, "meta"), padded=True)
    parts.module.to("meta").compute_loss(sampler.sample_batch(torch.tensor(7, device="meta"))).backward()
    assert all(weight.grad.is_meta for weight in parts.module.parameters())


def test_batch_to_device_moves_every_tensor(bank_snapshot):
    parts = TrainingSetup(bank_snapshot)
    assert parts.module.to("meta").compute_loss(parts.build_sampler().sample_batch(7).to(torch.device("meta"))).is_meta


def test_seed_count_is_bounded_with_many_node_and_edge_types(tmp_path):
    rng = np.random.default_rng(0)
    node_types = "abcdefghijkl"

    def sample_node_ids():
        return [f"{node_types[type_index]}{index}" for type_index, index in rng.integers([12, 30], size=(5000, 2))]

    rows = zip(sample_node_ids(), sample_node_ids(), [1] * 5000, range(5000), strict=True)
    batch = (
        TrainingSetup(write_test_snapshot(tmp_path, build_payment_table(*rows)), train=TrainConfig(batch_size=512))
        .build_sampler()
        .sample_batch(0)
    )
    assert len(batch.link_labels) == 144
    assert sum(batch.segment_lengths) < 1.15 * (2 * 512 + 4 * 256)
