"""The CUDA graph training step. Everything except the capture itself also runs on a CPU."""

from copy import deepcopy
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from conftest import require_or_skip
from torch.fx.experimental.proxy_tensor import make_fx
from training_setup import TrainingSetup, compute_all_embeddings

from graphsage_dist.config import ClusterConfig, FeaturesConfig, ModelConfig, TrainConfig
from graphsage_dist.features.node_features import NodeInputs, build_raw_features
from graphsage_dist.graph.topology import Topology
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.sampling.local import LocalGraph
from graphsage_dist.training.cuda_graph import CudaGraphStep
from graphsage_dist.training.fit import WorkerContext, run_training_loop
from graphsage_dist.training.launch import launch_training
from graphsage_dist.utils.device import CPU
from graphsage_dist.utils.versioned_json import read_json

MODEL = ModelConfig(num_neighbors=(3, 1), hidden=32)
SHORT_TRAINING = TrainConfig(max_steps=30, validate_every=10, batch_size=256, negatives=16, lr=1e-3)
GPU = torch.device("cuda", 0)
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def train_job(job, device=CPU):
    run_training_loop(job, WorkerContext(device), lambda *_: None)
    return job.output_directory.read_json("training.json")


def get_learning_curve(summary):
    return np.array([[entry["step"], entry["loss"], entry["auc"]] for entry in summary["history"]])


@pytest.fixture(scope="module")
def parts(bank_snapshot):
    return TrainingSetup(bank_snapshot, MODEL, SHORT_TRAINING)


@pytest.fixture(scope="module")
def eager_curve(parts, tmp_path_factory):
    return get_learning_curve(train_job(parts.build_job(tmp_path_factory.mktemp("eager"))))


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=requires_gpu)], ids=str)
def test_resumed_cuda_graph_step_matches_eager_learning_curve(parts, eager_curve, tmp_path, monkeypatch, device):
    job = parts.build_job(tmp_path, capture_device_type=device.type)
    original_call = CudaGraphStep.__call__
    step_keys = []

    def interrupt_step_16(step, key):
        step_keys.append(key)
        if len(step_keys) == 16:
            raise KeyboardInterrupt
        return original_call(step, key)

    monkeypatch.setattr(CudaGraphStep, "__call__", interrupt_step_16)
    with pytest.raises(KeyboardInterrupt):
        train_job(job, device)
    np.testing.assert_allclose(get_learning_curve(train_job(job, device)), eager_curve, rtol=5e-3)
    assert len(step_keys) == 16 + 20


def test_workers_with_cuda_graph_steps_end_with_equal_weights(parts, eager_curve, tmp_path):
    require_or_skip(find_spec("ray"), "Ray is not installed")
    launch_training(parts.build_job(tmp_path, capture_device_type="cpu"), ClusterConfig(trainers=2, device="cpu"))
    summary = read_json(tmp_path / "training.json")
    first, second = summary["weight_digests"]
    assert first == second
    np.testing.assert_allclose(get_learning_curve(summary), eager_curve, rtol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("exact_outer_hop", [True, False])
def test_sampling_and_both_passes_compile_as_one_graph(bank_snapshot, exact_outer_hop):
    parts = TrainingSetup(bank_snapshot, replace(MODEL, exact_outer_hop=exact_outer_hop), SHORT_TRAINING)
    sampler = parts.build_sampler(LocalGraph(parts.files, "meta"), True)
    module = parts.module.to("meta")
    step = CudaGraphStep(module, sampler, module.configure_optimizers(), 1)
    traced = torch.compile(make_fx(step.compute_gradients)(step.key), backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        _, gradients = traced(step.key)
    assert len(gradients) == sum(parameter.numel() for parameter in module.parameters())


@requires_gpu
def test_compiled_step_matches_eager_learning_curve(parts, eager_curve, tmp_path):
    job = replace(parts.build_job(tmp_path), train=replace(SHORT_TRAINING, compile=True))
    np.testing.assert_allclose(get_learning_curve(train_job(job, GPU)), eager_curve, rtol=5e-3)


@requires_gpu
def test_gpu_training_with_graph_in_host_memory_matches_eager_learning_curve(parts, eager_curve, tmp_path, monkeypatch):
    monkeypatch.setattr("graphsage_dist.training.fit.fits_on_device", lambda *_: False)
    np.testing.assert_allclose(get_learning_curve(train_job(parts.build_job(tmp_path), GPU)), eager_curve, rtol=5e-3)


@requires_gpu
def test_positional_encoding_on_gpu_matches_cpu(bank_snapshot):
    def compute_encoding(cutoff, device):
        _, encodings = build_raw_features(SnapshotView(bank_snapshot, cutoff), FeaturesConfig(), device)
        return encodings[0]

    # Both cutoffs follow all transactions. They differ so that the two views do not share a cache.
    cutoff = int(np.datetime64("2030", "ms").astype(int))
    gpu_encoding = compute_encoding(cutoff, GPU)
    cpu_encoding = compute_encoding(cutoff + 1, CPU)
    assert np.median((gpu_encoding * cpu_encoding).mean(1)) > 0.99


@requires_gpu
def test_gpu_embeddings_are_deterministic_and_match_cpu(parts):
    inputs = NodeInputs(*([table.to(GPU) for table in tables] for tables in parts.inputs))
    gpu_arguments = deepcopy(parts.module.embedder).to(GPU), Topology(parts.topology.directory, GPU), inputs
    first, second = (compute_all_embeddings(*gpu_arguments).cpu() for _ in range(2))
    assert torch.equal(first, second)
    expected = compute_all_embeddings(parts.module.embedder, parts.topology, parts.inputs)
    torch.testing.assert_close(first, expected, atol=1e-4, rtol=0)
