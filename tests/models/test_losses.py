"""The link prediction losses and the validation AUC, compared with values that are computed by hand."""

import math

import pytest
import torch

from graphsage_dist.config import TrainConfig
from graphsage_dist.models.losses import LinkEmbeddings, compute_logistic_loss, compute_softmax_loss
from graphsage_dist.models.ranking import count_outranked_negatives
from graphsage_dist.sampling.batch import LinkLabels

# Two orthogonal pairs. The first uniform node equals the first target, and is masked for its source.
LABELS = LinkLabels(0, 1, 2, torch.eye(2, dtype=torch.bool), torch.tensor([[True, False], [False, False]]))
EMBEDDINGS = LinkEmbeddings(torch.eye(2), torch.eye(2), torch.tensor([[1.0, 0.0], [0.0, -1.0]]), LABELS)


def test_softmax_loss_matches_hand_computed_value():
    in_batch_loss = math.log(1 + math.exp(-1))
    uniform_loss = (in_batch_loss + math.log(1 + math.exp(-1) + math.exp(-2))) / 2
    loss = compute_softmax_loss(EMBEDDINGS, TrainConfig(temperature=1, uniform_weight=3))
    assert loss.item() == pytest.approx(in_batch_loss + 3 * uniform_loss)


def test_logistic_loss_matches_hand_computed_value():
    positive_loss = math.log(1 + math.exp(-1))
    negative_loss = (2 * math.log(2) + math.log(1 + math.exp(-1))) / 4
    loss = compute_logistic_loss(EMBEDDINGS, TrainConfig(uniform_weight=3))
    assert loss.item() == pytest.approx(positive_loss + 3 * negative_loss)


def test_positive_pairs_outrank_all_unmasked_negatives():
    assert count_outranked_negatives(EMBEDDINGS).tolist() == [[2, 2], [3, 3]]
