"""The interface between the training loop and its tasks."""

import pickle
import subprocess
import sys

import torch
from training_setup import TrainingSetup

from graphsage_dist.sampling.local import LocalGraph


def test_training_loop_does_not_import_fraud_package():
    program = "import sys, graphsage_dist.training.launch; sys.exit('graphsage_dist.fraud' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_unpickled_warm_start_job_builds_module_with_initial_weights(bank_snapshot, tmp_path):
    parts = TrainingSetup(bank_snapshot)
    initial_weights = parts.module.embedder.state_dict()
    job = pickle.loads(pickle.dumps(parts.build_job(tmp_path, initial_weights=initial_weights)))

    module = job.task.build_module(LocalGraph(job.graph), job.train)

    torch.testing.assert_close(module.saved_module.state_dict(), initial_weights, rtol=0, atol=0)
