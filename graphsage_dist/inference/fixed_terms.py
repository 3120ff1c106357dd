"""The terms of an embedding that are computed from the graph and not trained.

**The local sketch** is a skip connection around GraphSAGE. In a large graph, the link loss is minimized by telling
regions apart, and GraphSAGE gives all communities of a region nearly the same output. A narrow positional encoding with
few smoothing rounds tells those communities apart at any graph size. Its weight cannot be trained, because it contains
every training edge, so it is selected on the held-out pairs.

**The activity** is one coordinate that makes recently active nodes similar. Between two node types, a model can point
popular receivers towards the mean sender. Within one type it cannot, because each node is both sender and receiver.

**The flow coordinates** are four money-flow features. The behavior network reads similar features, but its
reconstruction loss favors common nodes, and blurs the rare large amounts that distinguish money laundering.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphsage_dist.config import FeaturesConfig
from graphsage_dist.features.aggregates import SIDE_NAMES, get_aggregate_names
from graphsage_dist.features.flows.names import (
    FLOW_COORDINATE_AMOUNT_NAMES,
    FLOW_COORDINATE_FRACTION_NAMES,
    FLOW_FEATURE_NAMES,
)
from graphsage_dist.features.flows.table import select_log_features
from graphsage_dist.features.node_features import build_raw_features
from graphsage_dist.graph.view import SnapshotView

LOCAL_SKETCH = FeaturesConfig(sketch_width=16, sketch_rounds=14, flows=False)
LOCAL_SHARE_CANDIDATES = (0.3, 0.6)  # ascending, after 0
MIN_SCORE_GAIN = 0.005  # a smaller gain in the validation score does not justify a larger share
FULL_SHARE_NODE_COUNT = 50_000  # without validation, a graph of at least this size gets the largest candidate

ACTIVITY_DECAY_RATE = 3.0  # over the whole time range of the graph
HALF_ACTIVITY_DEGREE = 3  # a node with this many counterparties has at most half of the largest activity

FLOW_COORDINATE_WEIGHT = 0.06  # the largest square of one coordinate
HALF_LOG_AMOUNT = 10.0  # an amount with this logarithm gives half of the largest coordinate


def build_local_sketch(view: SnapshotView, device: torch.device) -> list[np.ndarray]:
    """Return the local sketch of each node type, cached."""
    return build_raw_features(view, LOCAL_SKETCH, device).positional_encodings


def mix_local_sketch(structural: Tensor, sketch: np.ndarray, share: float) -> Tensor:
    """Return the direction of √(1 − share) · unit(structural) + √share · unit(sketch), at the length of `structural`.

    Both have one row for each node. `sketch` is truncated or padded with zeros to the width of `structural`.
    """
    local = F.pad(structural.new_tensor(sketch), (0, structural.shape[1] - sketch.shape[1]))
    mixture = (1 - share) ** 0.5 * F.normalize(structural) + share**0.5 * F.normalize(local)
    return F.normalize(mixture) * structural.norm(dim=1, keepdim=True)


def select_local_share(compute_score: Callable[[float], float]) -> float:
    """Return the first candidate share, from 0 upwards, on whose validation score the next one does not improve."""
    best_share, best_score = 0.0, compute_score(0.0)
    for share in LOCAL_SHARE_CANDIDATES:
        score = compute_score(share)
        if score < best_score + MIN_SCORE_GAIN:
            break
        best_share, best_score = share, score
    return best_share


def compute_unvalidated_local_share(node_count: int) -> float:
    """Return the share for a graph with too few held-out pairs to select one. A small graph needs almost none."""
    return round(LOCAL_SHARE_CANDIDATES[-1] * min(node_count / FULL_SHARE_NODE_COUNT, 1), 1)


def compute_activity(aggregates: np.ndarray) -> np.ndarray:
    """Return each node's activity in [0, 1) from its row of unscaled `aggregates`.

    It rises with the number of counterparties, and decays with the age of the node's latest transaction.
    """
    columns = dict(zip(get_aggregate_names(), aggregates.T, strict=True))
    degrees = sum(np.expm1(columns[f"{side} parties"]) for side in SIDE_NAMES)
    ages = np.min([np.where(columns[f"{side} active"], columns[f"{side} newest"], 1) for side in SIDE_NAMES], axis=0)
    return np.exp(-ACTIVITY_DECAY_RATE * ages) * degrees / (degrees + HALF_ACTIVITY_DEGREE)


def compute_flow_coordinates(flow_features: np.ndarray) -> np.ndarray:
    """Return (nodes, FLOW_COORDINATE_NAMES) coordinates, which rise with those columns of `flow_features`."""
    log_amounts = select_log_features(flow_features, FLOW_COORDINATE_AMOUNT_NAMES)
    fractions = flow_features[:, [FLOW_FEATURE_NAMES.index(name) for name in FLOW_COORDINATE_FRACTION_NAMES]]
    return np.hstack([log_amounts / (log_amounts + HALF_LOG_AMOUNT), fractions]) * FLOW_COORDINATE_WEIGHT**0.5


def append_coordinates(embeddings: Tensor, coordinates: np.ndarray) -> Tensor:
    """Return the unit vector [√(1 − |c|²) · unit(embeddings), c] for each row c of `coordinates`, where |c| < 1."""
    columns = embeddings.new_tensor(coordinates)
    return torch.cat([F.normalize(embeddings) * (1 - columns.square().sum(1, keepdim=True)).sqrt(), columns], dim=1)
