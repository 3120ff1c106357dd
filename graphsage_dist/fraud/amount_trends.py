"""Ratios of a payment's and its endpoints' recent amounts to their usual amounts, which trees cannot compute."""

import numpy as np

from graphsage_dist.fraud.aggregates import SIDE_AGGREGATE_NAMES
from graphsage_dist.fraud.descriptions import FeatureDescription, Unit
from graphsage_dist.fraud.feature_store import FeatureStore
from graphsage_dist.fraud.features import FeatureBlock
from graphsage_dist.fraud.temporal_sampler import TemporalSeeds

# The aggregates that are divided by the mean of all amounts, and their names in a reason.
NUMERATOR_PHRASES = {
    "mean 1d": "mean amount in the last day",
    "mean 7d": "mean amount in the last 7 days",
    "mean 30d": "mean amount in the last 30 days",
    "max": "largest amount",
    "standard deviation": "spread of amounts",
}


def _describe_ratio(root_name: str, numerator: str, denominator: str) -> FeatureDescription:
    name = f"{numerator} relative to {denominator}"
    phrase = f"{numerator} is {{value}} times {denominator}"
    return FeatureDescription(f"history of {root_name}", name, phrase, Unit.NUMBER, f"amount trend of {root_name}")


EARLIER_MEAN_PHRASE = "the sender's mean amount before the last 30 days"
DESCRIPTIONS = (
    *(
        _describe_ratio(root_name, f"{root_name}'s {phrase}", "its overall mean")
        for root_name in ("the sender", "the receiver")
        for phrase in NUMERATOR_PHRASES.values()
    ),
    _describe_ratio("the sender", "the amount", EARLIER_MEAN_PHRASE),
    _describe_ratio("the sender", "the sender's mean amount in the last 7 days", EARLIER_MEAN_PHRASE),
)


def build_amount_trend_features(feature_store: FeatureStore, seeds: TemporalSeeds, amounts: np.ndarray) -> FeatureBlock:
    """Return the DESCRIPTIONS of payments, from what each sender sent and each receiver received.

    The mean before the last 30 days is a reference that a recent takeover of the account has not yet distorted.
    """
    sides = []
    for side, nodes in enumerate(seeds.roots.T):
        aggregates = feature_store.aggregates.compute_features(nodes, seeds.decision_time, seeds.decision_event)
        sides.append(dict(zip(SIDE_AGGREGATE_NAMES, np.hsplit(aggregates, 2)[side].T, strict=True)))
    sent, _ = sides
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        columns = [side[name] / side["mean"] for side in sides for name in NUMERATOR_PHRASES]
        earlier_count = sent["count"] - sent["count 30d"]
        earlier_total = sent["total"] - np.nan_to_num(sent["count 30d"] * sent["mean 30d"])
        earlier_mean = np.where(earlier_count > 0, earlier_total / earlier_count, np.nan)
        values = np.stack([*columns, amounts / earlier_mean, sent["mean 7d"] / earlier_mean], axis=1, dtype=np.float32)
    return FeatureBlock(DESCRIPTIONS, np.where(np.isfinite(values), values, np.nan))
