"""A snapshot as PyTorch Geometric's HeteroData, and its mini-batch loader."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import REPOSITORY_ROOT
from torch_geometric.nn import HeteroConv, SAGEConv

from graphsage_dist.config import FeaturesConfig
from graphsage_dist.exchange.pyg import Graph


def test_hetero_data_has_every_transacting_pair_before_the_cutoff(bank_snapshot, bank_transactions):
    graph = Graph(bank_snapshot, FeaturesConfig(attributes=("region",)), before="2024-06-01")
    assert graph.data.validate()
    early = bank_transactions.filter(bank_transactions["timestamp"].to_numpy() < np.datetime64("2024-06-01"))
    id_pairs = set()
    for (source_type, relationship, target_type), edge_index in graph.data.edge_index_dict.items():
        source_ids = graph.nodes(source_type)["id"].take(edge_index[0].numpy()).to_pylist()
        target_ids = graph.nodes(target_type)["id"].take(edge_index[1].numpy()).to_pylist()
        if relationship != "PAID":  # a reverse edge type
            source_ids, target_ids = target_ids, source_ids
        id_pairs.update(zip(source_ids, target_ids, strict=True))
    payment_pairs = zip(early["source"].to_pylist(), early["target"].to_pylist(), strict=True)
    assert id_pairs == {(source, target) for source, target in payment_pairs if source != target}


def test_batch_with_full_neighborhoods_matches_full_graph_output(bank_snapshot):
    graph = Graph(bank_snapshot)
    graph.data["core"].y = torch.arange(graph.data["core"].num_nodes) * 2
    torch.manual_seed(0)
    layers = [HeteroConv({edge_type: SAGEConv(-1, 8) for edge_type in graph.data.edge_types}) for _ in range(2)]

    def run_model(data):
        x = data.x_dict
        for layer in layers:
            x = {name: rows.relu() for name, rows in layer(x, data.edge_index_dict).items()}
        return x["core"]

    seeds = torch.tensor([5, 0, 17])
    batches = list(graph.loader("core", seeds, num_neighbors=[2000, 2000], batch_size=2))
    actual = torch.cat([run_model(batch)[: batch["core"].batch_size] for batch in batches])
    torch.testing.assert_close(actual, run_model(graph.data)[seeds], rtol=1e-4, atol=1e-4)
    assert (batches[0]["core"].y == batches[0]["core"].n_id * 2).all()

    loader = graph.loader("merchant", num_neighbors=[2], batch_size=9999)
    first, second = (next(iter(loader))["core"].n_id for _ in range(2))
    assert len(first) <= 4 * graph.data["merchant"].num_nodes
    assert not torch.equal(first, second)


@pytest.mark.slow
def test_cora_example_learns_from_neighbor_features(tmp_path):
    """Use Cora if $CORA names its file, and else a graph whose node features alone barely predict the class."""
    rng = np.random.default_rng(0)
    node_count = 600
    y = np.arange(node_count) % 3
    edge_index = rng.integers(node_count // 3, size=(2, 3000)) * 3 + rng.integers(3, size=3000)
    x = rng.random((node_count, 30)) < 0.1 + 0.1 * (np.arange(30) % 3 == y[:, None])
    splits = dict(zip(("train_idx", "val_idx", "test_idx"), np.split(np.arange(node_count), [140, 300]), strict=True))
    np.savez(tmp_path / "a.npz", x=x, y=y, edge_index=np.hstack([edge_index, edge_index[::-1]]), **splits)
    command = [sys.executable, REPOSITORY_ROOT / "examples/cora.py", os.environ.get("CORA", tmp_path / "a.npz")]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    accuracy = float(result.stdout.split()[-1])
    assert accuracy >= 0.8
