"""Describe the features that come from the user's columns, by inverting `FeatureScaler` and `ColumnEncoder`."""

import calendar
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from graphsage_dist.features.aggregates import compute_signed_log
from graphsage_dist.features.column_encoder import CYCLIC_OUTPUT_NAMES, ColumnEncoder
from graphsage_dist.features.scaling import MAX_Z_SCORE, MIN_DEVIATION, FeatureScaler
from graphsage_dist.fraud.descriptions import FeatureDescription, Unit, escape_braces, invert_signed_log

CACHE_SIZE = 32  # a study has at most three entries in each cache
DECODED_DIGITS = 5  # relative to the standard deviation; further digits are float32's rounding error
MINUTES_PER_DAY = 24 * 60


@lru_cache(CACHE_SIZE)
def describe_node_types(node_types: tuple[str, ...], root_name: str) -> tuple[FeatureDescription, ...]:
    """Return the descriptions of a root's one-hot node type."""
    name = f"type of {root_name}"
    decode = partial(_decode_category, node_types)
    return (FeatureDescription(name, name, f"the {name} is {{value!r}}", Unit.TEXT, name, decode=decode),) * len(
        node_types
    )


@lru_cache(CACHE_SIZE)
def describe_scaled_columns(scaler: FeatureScaler, root_name: str | None) -> tuple[FeatureDescription, ...]:
    """Return a description for each output of `scaler`. `root_name` is None for transaction columns."""
    descriptions: list[FeatureDescription] = []
    for encoder in scaler.attributes:
        columns = slice(len(descriptions), len(descriptions) + len(encoder.output_names))
        means, deviations = np.array(scaler.means[0][columns]), np.array(scaler.deviations[0][columns])
        descriptions += _describe_column(encoder, root_name, means, deviations)
    return tuple(descriptions)


@lru_cache(CACHE_SIZE)
def describe_baseline(column_name: str) -> tuple[FeatureDescription]:
    """Return the description of the user's existing fraud score, which is not scaled."""
    return (_build_description(column_name, None),)


def _build_description(column_name: str, root_name: str | None) -> FeatureDescription:
    name = f"{column_name} of {root_name}" if root_name else column_name
    subject = escape_braces(f"{root_name}'s {column_name}" if root_name else column_name)
    return FeatureDescription(name, name, f"{subject} is {{value}}", Unit.NUMBER, name, f"{subject} is empty")


def _describe_column(
    encoder: ColumnEncoder, root_name: str | None, means: np.ndarray, deviations: np.ndarray
) -> list[FeatureDescription]:
    """Return a description for each output of `encoder`. The last output flags missing values."""
    base = _build_description(encoder.name, root_name)

    def describe_time(outputs: slice) -> FeatureDescription:
        decode = partial(_decode_weekday_and_time, means[outputs], deviations[outputs])
        return replace(base, unit=Unit.TEXT, decode=decode)

    match encoder.kind:
        case "category":
            phrase = str(base.phrase).removesuffix("{value}") + "{value!r}"
            decode = partial(_decode_category, [*encoder.categories, None])
            return [replace(base, phrase=phrase, unit=Unit.TEXT, decode=decode)] * len(means)
        case "hashed":
            phrase = str(base.phrase).removesuffix("{value}") + "a value that the model associates with fraud"
            return [replace(base, phrase=phrase, unit=Unit.TEXT, decode=_decode_hashed)] * len(means)
        case "moment":
            return [describe_time(slice(-1))] * len(means)
    number = replace(
        base,
        unit=Unit.DATE if encoder.kind == "date" else Unit.NUMBER,
        decode=partial(_decode_number, encoder, means[0], deviations[0], deviations[-1] > MIN_DEVIATION),
        bounds=_compute_bounds(encoder, means[0], deviations[0]),
    )
    cyclic = [describe_time(slice(1, -1))] * len(CYCLIC_OUTPUT_NAMES) if encoder.kind == "date" else []
    return [number, *cyclic, number]


def _decode_category(categories: Sequence[str | None], values: np.ndarray) -> str | None:
    """A one-hot column is positive exactly where it was 1 before standardization."""
    return categories[int(values.argmax())] if values.max() > 0 else "(other)"


def _decode_hashed(values: np.ndarray) -> str | None:
    """A hash cannot be inverted, so only missing values are told apart."""
    return None if values[-1] > 0 else "(hashed)"


def _decode_number(
    encoder: ColumnEncoder, mean: float, deviation: float, has_missing_flag: bool, values: np.ndarray
) -> float | None:
    z_score, missing_flag = values
    # If no training row was missing, the flag is always 0, and only the imputed z-score of 0 shows a missing value.
    is_missing = missing_flag > 0 if has_missing_flag else z_score == 0
    return None if is_missing else _invert_scaling(encoder, float(z_score) * deviation + mean, deviation)


def _invert_scaling(encoder: ColumnEncoder, encoded_value: float, deviation: float) -> float:
    if encoder.kind == "skewed":
        return float(f"{invert_signed_log(round(encoded_value, DECODED_DIGITS)):.{DECODED_DIGITS}g}")
    digits = DECODED_DIGITS - int(np.ceil(np.log10(max(deviation, MIN_DEVIATION))))
    return float(round(encoded_value, digits))


def _compute_bounds(encoder: ColumnEncoder, mean: float, deviation: float) -> tuple[float, float]:
    """Return the decoded values at which the encoder or the scaler clips. 0 and 1 count as a column's own limits."""
    limits = np.array([encoder.low or 0, encoder.high or 0], float)
    encoded_limits = compute_signed_log(limits) if encoder.kind == "skewed" else limits
    encoded_limits = encoded_limits.clip(mean - MAX_Z_SCORE * deviation, mean + MAX_Z_SCORE * deviation)
    low, high = (_invert_scaling(encoder, limit, deviation) for limit in encoded_limits)
    return -np.inf if low == 0 else low, np.inf if high == 1 else high


def _decode_weekday_and_time(means: np.ndarray, deviations: np.ndarray, values: np.ndarray) -> str | None:
    """Return text such as "a Saturday at 03:12" from the `CYCLIC_OUTPUT_NAMES`. A time of 00:00 is omitted."""
    z_scores = values[: len(means)]
    if not z_scores.any():
        return None
    hour_cosine, hour_sine, weekday_cosine, weekday_sine = z_scores * deviations + means
    minutes = round(np.arctan2(hour_sine, hour_cosine) / (2 * np.pi) * MINUTES_PER_DAY) % MINUTES_PER_DAY
    days = round(np.arctan2(weekday_sine, weekday_cosine) / (2 * np.pi) * 7)
    weekday = calendar.Day((calendar.THURSDAY + days) % 7).name.title()  # 1970-01-01 was a Thursday
    return f"a {weekday} at {minutes // 60:02}:{minutes % 60:02}" if minutes else f"a {weekday}"
