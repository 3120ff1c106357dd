"""The GraphSAGE encoder, compared with PyG's own layers and with layer-wise inference."""

from unittest.mock import Mock

import pytest
import torch
from training_setup import TrainingSetup, compute_all_embeddings

from graphsage_dist.config import ModelConfig, TrainConfig
from graphsage_dist.errors import InputError
from graphsage_dist.graph.topology import NODE_CHUNK_SIZE
from graphsage_dist.inference.layerwise import encode_all_nodes
from graphsage_dist.models.encoder import build_convolution
from graphsage_dist.sampling.sampler import run_coroutines

FULL_FANOUT = 400  # above every degree, so that sampling takes whole neighborhoods
GAT_CONV = {"_target_": "torch_geometric.nn.GATv2Conv", "add_self_loops": False}


def encode_with_pyg(encoder, topology, inputs):
    """Return each node type's output of the encoder's own HeteroConv layers, called as PyG's users call them."""
    edge_indices = {}
    for relation_index in range(len(topology.relations)):
        adjacency = topology.get_adjacency(relation_index)
        edge_index = torch.stack([adjacency.neighbors.long(), torch.repeat_interleave(adjacency.degrees)])
        edge_indices[encoder.get_pyg_edge_type(relation_index)] = edge_index
    features = {f"n{node_type_index}": x for node_type_index, x in enumerate(inputs)}
    for layer_index, layer in enumerate(encoder.layers):
        if layer_index > 0:
            features = {node_type: x.relu() for node_type, x in features.items()}
        features = layer(features, edge_indices)
    return [features[f"n{node_type_index}"] for node_type_index in range(len(inputs))]


@pytest.mark.parametrize(
    "model_config",
    [
        ModelConfig(num_neighbors=(FULL_FANOUT, 1)),
        ModelConfig(num_neighbors=(1,)),
        ModelConfig(num_neighbors=(FULL_FANOUT, FULL_FANOUT, 1), hidden=16),
        ModelConfig(num_neighbors=(FULL_FANOUT, FULL_FANOUT), exact_outer_hop=False),
        ModelConfig(num_neighbors=(FULL_FANOUT, FULL_FANOUT), aggregator="max"),
        ModelConfig(num_neighbors=(FULL_FANOUT, FULL_FANOUT), conv=GAT_CONV, hidden=16),
    ],
    ids=["fast", "one layer", "three layers", "sampled", "max", "attention"],
)
def test_encoder_outputs_and_gradients_match_pyg(bank_snapshot, model_config, monkeypatch):
    monkeypatch.setitem(NODE_CHUNK_SIZE, "cpu", 300)
    parts = TrainingSetup(bank_snapshot, model_config)
    encoder = parts.module.embedder.encoder.eval()
    expected = encode_with_pyg(encoder, parts.topology, parts.inputs.structural)
    torch.testing.assert_close(
        encode_all_nodes(encoder, parts.topology, parts.inputs.structural), expected, atol=1e-4, rtol=1e-4
    )

    seeds = {node_type_index: torch.arange(0, 30, 3) for node_type_index in range(4)}
    sampler = parts.build_sampler()
    [trees] = run_coroutines([sampler.sample_trees(seeds, 0, [])], sampler.graph)
    actual_roots = torch.cat(encoder(trees))
    expected_roots = torch.cat([embeddings[:30:3] for embeddings in expected])
    torch.testing.assert_close(actual_roots, expected_roots, atol=1e-4, rtol=1e-4)
    parameters = list(encoder.parameters())
    gradients = [torch.autograd.grad(roots.square().mean(), parameters) for roots in (actual_roots, expected_roots)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_projecting_each_distinct_node_once_keeps_the_outputs_and_gradients(bank_snapshot, monkeypatch):
    parts = TrainingSetup(bank_snapshot, ModelConfig(dropout=0.3), TrainConfig(batch_size=512))
    encoder = parts.module.embedder.encoder
    trees = parts.build_sampler().sample_batch(0).trees  # with hidden edges
    project_distinct_inputs = Mock(wraps=encoder._project_distinct_inputs)
    monkeypatch.setattr(encoder, "_project_distinct_inputs", project_distinct_inputs)
    results = []
    for chunk_bytes in (1 << 40, 1 << 17):
        monkeypatch.setattr("graphsage_dist.models.encoder.CHUNK_BYTES", chunk_bytes)
        roots = torch.cat(encoder(trees, random_key=5))
        results.append(
            [roots, *torch.autograd.grad(roots.square().mean(), [*encoder.parameters()], materialize_grads=True)]
        )
    project_distinct_inputs.assert_called()
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_training_and_inference_give_the_same_embeddings(bank_snapshot, dtype, tolerance):
    model_config = ModelConfig(num_neighbors=(FULL_FANOUT, 1))
    parts = TrainingSetup(bank_snapshot, model_config, TrainConfig(batch_size=16, negatives=8), dtype)
    embedder = parts.module.embedder.eval()
    batch = parts.build_sampler().sample_batch(0, is_validation=True)
    embeddings_by_type = compute_all_embeddings(embedder, parts.topology, parts.inputs).split(
        parts.topology.node_counts
    )
    expected = [embeddings_by_type[tree.node_type_index][tree.nodes] for tree in batch.trees]
    actual = embedder(batch)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("conv", "message"),
    [
        ({"_target_": "os.system"}, "not a PyG convolution"),
        ({"_target_": "torch_geometric.nn.Missing"}, "Missing"),
        ({"_target_": "torch_geometric.nn.GATConv"}, "add_self_loops=false"),
        ({**GAT_CONV, "heads": 2}, "concat=false"),
    ],
)
def test_unusable_convolution_raises_input_error(conv, message):
    with pytest.raises(InputError, match=message):
        build_convolution(ModelConfig(conv=conv), 4, 4)
