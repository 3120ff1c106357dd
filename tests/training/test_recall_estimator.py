"""The recall that training estimates from its validation batches."""

import numpy as np
import pytest
import torch
from training_setup import TrainingSetup

from graphsage_dist.config import TrainConfig
from graphsage_dist.graph.schema import VALIDATION_PAIRS
from graphsage_dist.models.retrieval import RECALL, NewPairs, compute_retrieval_metrics
from graphsage_dist.training.recall_estimator import RecallEstimator


@pytest.mark.parametrize("negatives", [128, 0])
def test_estimate_from_batches_is_close_to_exact_recall(bank_snapshot, negatives):
    setup = TrainingSetup(bank_snapshot, train=TrainConfig(batch_size=256, negatives=negatives))
    topology = setup.topology
    vectors = [torch.nn.functional.normalize(inputs.float()) for inputs in setup.inputs.structural]
    pairs_by_type = {}
    for relation_index in topology.pair_counts[VALIDATION_PAIRS]:
        source_type, target_type, _ = topology.relations[relation_index]
        pairs_by_type[relation_index] = NewPairs(
            topology.get_pairs(VALIDATION_PAIRS, relation_index),
            vectors[source_type].numpy(),
            vectors[target_type].numpy(),
            source_type == target_type,
        )
    expected, _ = compute_retrieval_metrics(pairs_by_type)

    estimator = RecallEstimator(topology.node_counts)
    sampler = setup.build_sampler()
    batches = [sampler.sample_batch(key, is_validation=True) for key in range(16)]
    estimates = []
    for all_gather in (lambda tensor: tensor, lambda tensor: torch.stack([tensor, tensor])):
        for batch in batches:
            estimator.add_batch(batch, [vectors[tree.node_type_index][tree.nodes] for tree in batch.trees])
        estimates.append(estimator.compute_and_reset(all_gather))

    assert estimates[0] == estimates[1]
    np.testing.assert_allclose(estimates[0], expected[RECALL], atol=0.05)
