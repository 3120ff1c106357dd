"""Processing in chunks and in temporary files changes no result, and bounds the memory use."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
import torch
from conftest import write_test_snapshot
from hypothesis import given
from hypothesis import strategies as st
from training_setup import TrainingSetup, compute_all_embeddings

from graphsage_dist.graph.snapshot import Transactions
from graphsage_dist.graph.topology import NODE_CHUNK_SIZE
from graphsage_dist.graph.view import build_training_view
from graphsage_dist.graph.writer import GraphData, write_snapshot
from graphsage_dist.utils import arrays

BYTES_PER_TRANSACTION = 24


def use_small_chunks(monkeypatch, edge_count):
    monkeypatch.setattr(arrays, "CHUNK_ROW_COUNT", edge_count)
    monkeypatch.setattr(arrays, "WRITE_BUFFER_BYTES", 4096)
    monkeypatch.setattr(arrays, "MAX_MEMORY_FRACTION", 0)
    monkeypatch.setitem(NODE_CHUNK_SIZE, "cpu", 97)


def compute_embeddings(parts):
    return compute_all_embeddings(parts.module.embedder, parts.topology, parts.inputs)


def test_small_chunks_give_the_same_graph_and_embeddings(tmp_path, bank, bank_transactions, bank_snapshot, monkeypatch):
    unchunked = TrainingSetup(bank_snapshot)
    expected = compute_embeddings(unchunked)
    use_small_chunks(monkeypatch, 331)
    snapshot = write_test_snapshot(tmp_path, bank_transactions, bank.attributes())
    chunked = TrainingSetup(snapshot)
    assert snapshot.fingerprint == bank_snapshot.fingerprint
    for path in unchunked.topology.directory.glob("*.npy"):
        assert path.read_bytes() == (chunked.topology.directory / path.name).read_bytes()
    torch.testing.assert_close(chunked.inputs.behavior, unchunked.inputs.behavior)
    assert (compute_embeddings(chunked) * expected).sum(1).min() > 0.999


def test_peak_memory_stays_below_the_size_of_the_transactions(tmp_path, monkeypatch, bank_snapshot):
    transaction_count = 1_000_000
    chunk_size = 10_000
    nodes = pa.table({"id": [str(index) for index in range(2000)], "type": ["account"] * 2000})

    def iter_chunks():
        rng = np.random.default_rng(0)
        for _ in range(transaction_count // chunk_size):
            endpoints = rng.integers(len(nodes), size=(2, chunk_size))
            yield "PAID", Transactions(*endpoints, rng.random(chunk_size), rng.integers(10**10, size=chunk_size))

    compute_embeddings(TrainingSetup(bank_snapshot))  # compile the Numba kernels before measuring
    use_small_chunks(monkeypatch, chunk_size)
    tracemalloc.start()  # it also traces NumPy's allocations
    try:
        snapshot = write_snapshot(tmp_path, GraphData(nodes, iter_chunks))
        monkeypatch.setattr("graphsage_dist.graph.view.MAX_SAMPLED_TIMESTAMPS", chunk_size)
        assert len(compute_embeddings(TrainingSetup(snapshot))) == len(nodes)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < BYTES_PER_TRANSACTION * transaction_count / 3
    view = build_training_view(snapshot, 0.1)
    assert sum(len(chunk.time) for chunk in view.iter_transaction_chunks(0)) == pytest.approx(
        0.9 * transaction_count, rel=0.01
    )


@given(st.lists(st.lists(st.tuples(st.integers(-9, 9), st.integers(0, 3)), min_size=1)))
def test_external_partition_keeps_row_order_within_each_bucket(tmp_path, chunks):
    buckets = arrays.partition_on_disk((tuple(np.array(chunk).T) for chunk in chunks), 4, tmp_path)
    expected = [[row for chunk in chunks for row, bucket in chunk if bucket == index] for index in range(4)]
    assert [rows.tolist() for rows in buckets] == expected
