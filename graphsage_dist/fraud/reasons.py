"""The reasons for a fraud score: the named features that raise it most, with their values and typical values."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from graphsage_dist.fraud.descriptions import FeatureDescription, Unit
from graphsage_dist.fraud.scorer import FeatureContributions

MAX_REASON_COUNT = 5
# The smallest contributions that are listed, as fractions of the sum of all positive topics' contributions.
MIN_NAMED_FRACTION = 0.02
MIN_OPAQUE_FRACTION = 0.2
BOUND_TOLERANCE = 1e-4  # relative


class DecodedFeature(NamedTuple):
    description: FeatureDescription
    value: float | str | None  # None if it is missing or opaque
    typical: float | None
    contribution: float


def list_reasons(contributions: FeatureContributions) -> list[dict[str, Any]]:
    """Return up to five reasons, each with `feature`, `value`, `typical`, `contribution` (to the logit) and `text`.

    Near-duplicate features share a topic. The one that contributes most stands for it, with the topic's contribution.
    Named features come first, the largest contribution first. At most one sentence on an opaque group follows them.
    """
    features_by_topic = defaultdict(list)
    for feature in _decode_features(contributions):
        features_by_topic[feature.description.topic].append(feature)
    topic_sums = [sum(feature.contribution for feature in features) for features in features_by_topic.values()]
    positive_sum = sum(max(topic_sum, 0) for topic_sum in topic_sums)

    features_by_text: dict[str, DecodedFeature] = {}  # several topics can have the same missing phrase
    for features, topic_sum in zip(features_by_topic.values(), topic_sums, strict=True):
        candidates = [feature for feature in features if _is_informative(feature)] if topic_sum > 0 else []
        if candidates:
            feature = max(candidates, key=lambda candidate: candidate.contribution)
            text = _format_text(feature)
            previous = features_by_text.get(text, feature._replace(contribution=0))
            features_by_text[text] = previous._replace(contribution=previous.contribution + topic_sum)

    named_reasons, opaque_reasons = [], []
    for text, feature in sorted(features_by_text.items(), key=lambda item: -item[1].contribution):
        description, value, typical, contribution = feature
        reason = {"feature": description.name, "value": value, "typical": typical}
        reason |= {"contribution": contribution, "text": text}
        if description.unit is not Unit.OPAQUE and contribution >= MIN_NAMED_FRACTION * positive_sum:
            named_reasons.append(reason)
        elif contribution >= MIN_OPAQUE_FRACTION * positive_sum:
            opaque_reasons.append(reason)
    opaque_reasons = opaque_reasons[:1]
    return named_reasons[: MAX_REASON_COUNT - len(opaque_reasons)] + opaque_reasons


def _decode_features(contributions: FeatureContributions) -> list[DecodedFeature]:
    """Return the features that contribute to the logit. Those that no tree uses are not decoded."""
    block, shap_values, typical_values = contributions.features, contributions.shap_values, contributions.typical_values
    columns_by_feature = defaultdict(list)
    for column, description in enumerate(block.descriptions):
        columns_by_feature[description].append(column)
    used_descriptions = dict.fromkeys(block.descriptions[column] for column in np.flatnonzero(shap_values))
    # A column without a phrase needs the named features of its topic, even if they contribute nothing themselves.
    unnamed_topics = {description.topic for description in used_descriptions if description.phrase is None}
    features = []
    for description, columns in columns_by_feature.items():
        if description in used_descriptions or description.topic in unnamed_topics:
            value = _decode_value(description, block.values[0, columns])
            typical = None if typical_values is None else _decode_value(description, typical_values[columns])
            typical = None if isinstance(typical, str) else typical
            features.append(DecodedFeature(description, value, typical, float(shap_values[columns].sum())))
    return features


def _decode_value(description: FeatureDescription, stored_values: np.ndarray) -> float | str | None:
    if description.unit is Unit.OPAQUE:
        return None
    value = description.decode(stored_values)
    if value is None or isinstance(value, str):
        return value
    return float(str(np.float32(value))) if np.isfinite(value) else None  # 0.97 rather than 0.9700000286102295


def _is_informative(feature: DecodedFeature) -> bool:
    """Return whether `feature` has a phrase, does not lower the score, and does not read the same as typical."""
    description, value, typical, contribution = feature
    if description.phrase is None or contribution < 0:
        return False
    if isinstance(value, float) and typical is not None:
        return description.unit.format_value(value) != description.unit.format_value(typical)
    return True


def _format_text(feature: DecodedFeature) -> str:
    description, value, typical, _ = feature
    if value is None:
        return str(description.missing_phrase or description.phrase).format(value="unknown", s="s", ies="ies")
    value_text = value if isinstance(value, str) else _format_number(description, value)
    plural_endings = {"s": "", "ies": "y"} if value_text == "1" else {"s": "s", "ies": "ies"}
    text = str(description.phrase).format(value=value_text, **plural_endings)
    return text if typical is None else f"{text}; typical {_format_number(description, typical)}"


def _format_number(description: FeatureDescription, value: float) -> str:
    low, high = description.bounds
    tolerance = BOUND_TOLERANCE * min(abs(value), high - low)
    is_date = description.unit is Unit.DATE
    if value + tolerance >= high:
        return f"{description.unit.format_value(high)} or {'later' if is_date else 'more'}"
    if value - tolerance <= low:
        return f"{description.unit.format_value(low)} or {'earlier' if is_date else 'less'}"
    return description.unit.format_value(value)
