"""The public names and the descriptions of the columns that the `features` command writes."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphsage_dist.features.aggregates import get_aggregate_names
from graphsage_dist.features.column_encoder import ColumnEncoder
from graphsage_dist.features.edge_column_means import get_edge_column_mean_names
from graphsage_dist.features.flows.neighbor_means import FLOW_NEIGHBOR_MEAN_NAMES
from graphsage_dist.features.flows.table import FLOW_FEATURE_DESCRIPTIONS


class FeatureDescription(NamedTuple):
    """A column's name in snake case, and the sentence that defines it."""

    name: str
    text: str


# The keys are the names in features/aggregates.py, which do not state their units.
AGGREGATE_DESCRIPTIONS = {
    "active": FeatureDescription("is_active", "1 if there is any transaction, and otherwise 0."),
    "count": FeatureDescription("log_count", "ln(1 + the number of transactions)."),
    "parties": FeatureDescription(
        "log_counterparty_count", "ln(1 + the number of counterparties), counted per edge type and including links."
    ),
    "repeats": FeatureDescription(
        "log_count_per_counterparty", "ln((1 + the number of transactions) / (1 + the number of counterparties))."
    ),
    "total": FeatureDescription("log_total_amount", "The signed logarithm of the sum of the amounts."),
    "typical": FeatureDescription("mean_log_amount", "The mean of the signed logarithms of the amounts."),
    "spread": FeatureDescription("std_log_amount", "The standard deviation of the signed logarithms of the amounts."),
    "high": FeatureDescription("max_log_amount", "The signed logarithm of the largest amount."),
    "low": FeatureDescription("min_log_amount", "The signed logarithm of the smallest amount."),
    "whole": FeatureDescription("integer_amount_fraction", "The fraction of the amounts that are integers."),
    "negative": FeatureDescription("negative_amount_fraction", "The fraction of the amounts that are negative."),
    "oldest": FeatureDescription("max_relative_age", "The oldest one's age, as a fraction of the snapshot's period."),
    "newest": FeatureDescription("min_relative_age", "The newest one's age, as a fraction of the snapshot's period."),
    "age": FeatureDescription("mean_relative_age", "The mean age, as a fraction of the snapshot's period."),
    "span": FeatureDescription(
        "relative_time_span", "The time from the oldest to the newest, as a fraction of the snapshot's period."
    ),
    "hour_cos": FeatureDescription("mean_time_of_day_cos", "The mean cosine of the UTC time of day, as an angle."),
    "hour_sin": FeatureDescription("mean_time_of_day_sin", "The mean sine of the UTC time of day, as an angle."),
    "weekend": FeatureDescription("weekend_fraction", "The fraction that fall on a Saturday or Sunday in UTC."),
}


def describe_features(include_flows: bool, encoders: Sequence[ColumnEncoder]) -> dict[str, str]:
    """Return each feature's description by its unique name, in column order.

    The aggregates come first. With `include_flows`, the flow features and the neighbor means follow. The last are the
    means of the transaction columns that `encoders` encode.
    """
    aggregates = _describe_aggregates()
    descriptions = dict(aggregates.values())
    if include_flows:
        descriptions |= FLOW_FEATURE_DESCRIPTIONS
        descriptions.update(_describe_neighbor_means(aggregates))
    for name, text in _describe_column_means(encoders):
        unique_name = name  # the categories "Web" and "web", for example, give the same name
        occurrence_count = 1
        while unique_name in descriptions:
            occurrence_count += 1
            unique_name = f"{name}_{occurrence_count}"
        descriptions[unique_name] = text
    return descriptions


def _describe_aggregates() -> dict[str, FeatureDescription]:
    """Return the description of each aggregate, by its internal name in snake case, such as "sent_count"."""
    descriptions = {}
    for side, statistic in map(str.split, get_aggregate_names()):
        name, text = AGGREGATE_DESCRIPTIONS[statistic]
        text = f"{side.title()} transactions. {text}"
        descriptions[f"{side}_{statistic}"] = FeatureDescription(f"{side}_{name}", text)
    return descriptions


def _describe_neighbor_means(aggregates: dict[str, FeatureDescription]) -> Iterator[FeatureDescription]:
    for internal_name in FLOW_NEIGHBOR_MEAN_NAMES:
        neighbors, _, name = internal_name.partition("_mean_")
        if name in aggregates:
            name = averaged_value = aggregates[name].name
        else:
            averaged_value = f"the signed logarithm of {name.removeprefix('log_')}"
        text = f"The amount-weighted mean of {averaged_value} over the node's {neighbors}, or 0 if it has none."
        yield FeatureDescription(f"{neighbors}_mean_{name}", text)


def _describe_column_means(encoders: Sequence[ColumnEncoder]) -> Iterator[FeatureDescription]:
    for internal_name in get_edge_column_mean_names(encoders):
        side, _, output_name = internal_name.partition(" ")
        name = re.sub(r"[\W_]+", "_", f"{side} mean {output_name}").rstrip("_").lower()
        text = f"The mean of {output_name!r} over the {side} transactions, or null if none has a value."
        yield FeatureDescription(name, text)
