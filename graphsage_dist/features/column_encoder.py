"""Encode one of the user's columns as numbers. An encoder is fitted on the training period, then applied unchanged."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.errors import InputError
from graphsage_dist.features.aggregates import compute_signed_log
from graphsage_dist.graph.time_range import DAY_MILLISECONDS
from graphsage_dist.utils.cache_keys import format_key_record
from graphsage_dist.utils.hashing import hash_text_rows

MAX_CATEGORIES = 16  # a column with more distinct values is hashed to this many bits
CLIP_PERCENTILES = (0.5, 99.5)
MAX_SKEWNESS = 2  # a column with a larger absolute skewness is encoded by its signed logarithm
CYCLIC_OUTPUT_NAMES = ("hour cos", "hour sin", "weekday cos", "weekday sin")
TIME_KINDS = ("date", "moment")
DATE_PROBE_COUNT = 100  # text values that must parse as dates before the whole column is tried
ISO_TIME_PATTERN = r"^(\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d)?)(\.\d+)?(Z|[+-][\d:]+)?(\[.*\])?$"  # group 1: local time


@dataclass(frozen=True)
class ColumnEncoder:
    """The fitted encoding of the column `name`. Its last output always flags missing values.

    The other outputs depend on `kind`, whose values are stored in model files:

    - "number": the value, clipped to [`low`, `high`].
    - "skewed": the signed logarithm of the clipped value.
    - "category": a one-hot encoding of `categories`.
    - "hashed": bits of a hash of the value, for text with many distinct values.
    - "date", for ISO text: the clipped days since 1970, and the time of day and the weekday as cosines and sines.
    - "moment", for a transaction's own timestamp: only those cosines and sines.
    """

    name: str
    kind: str
    categories: list[str]
    low: float | None = None
    high: float | None = None

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Return the encoder that `to_json` described."""
        return cls(content["name"], content["kind"], content["categories"], content.get("low"), content.get("high"))

    def to_json(self) -> dict[str, Any]:
        """Return the fields that model files store."""
        return {"name": self.name, "kind": self.kind, "categories": self.categories, "low": self.low, "high": self.high}

    def to_key(self) -> str:
        """Return the text that represents this encoder in cache keys."""
        return format_key_record("Attribute", self.to_json())

    @classmethod
    def fit(cls, name: str, column: pa.ChunkedArray) -> Self:
        """Return an encoder whose kind and parameters suit the values of `column`."""
        if pa.types.is_timestamp(column.type):
            return cls(name, "moment", [])
        is_numeric_column = is_numeric(column)
        values = _to_floats(column) if is_numeric_column else parse_days(column)
        if values is None:
            return cls._fit_text(name, column)
        values = values[np.isfinite(values)]
        if not len(values):
            return cls(name, "number" if is_numeric_column else "category", [])
        low, high = np.percentile(values, CLIP_PERCENTILES).tolist()
        if low == high:  # a nearly constant column, whose rare values clipping would erase
            low = values.min().item()
            high = values.max().item()
        if not is_numeric_column:
            return cls(name, "date", [], low, high)
        values = values.clip(low, high) / max(abs(low), abs(high), 1)  # scaled so that the cubes cannot overflow
        is_skewed = abs(((values - values.mean()) ** 3).mean()) > MAX_SKEWNESS * values.std() ** 3
        return cls(name, "skewed" if is_skewed else "number", [], low, high)

    @property
    def output_names(self) -> list[str]:
        """The name of each output of `encode`, such as "channel is web"."""
        match self.kind:
            case "hashed":
                suffixes = [f"bit {index}" for index in range(MAX_CATEGORIES)]
            case "category":
                suffixes = [f"is {category}" for category in self.categories]
            case "date":
                suffixes = ["day", *CYCLIC_OUTPUT_NAMES]
            case "moment":
                suffixes = list(CYCLIC_OUTPUT_NAMES)
            case _:
                suffixes = [""]
        return [f"{self.name} {suffix}".rstrip() for suffix in (*suffixes, "missing")]

    def encode(self, column: pa.ChunkedArray) -> np.ndarray:
        """Return the (rows, outputs) float32 encoding of `column`. A missing number or time gives NaN."""
        is_missing = column.is_null().to_numpy()
        if self.kind == "hashed":
            bits = (hash_text_rows(column)[:, None] >> np.arange(MAX_CATEGORIES, dtype=np.uint64)) & np.uint64(1)
            return np.column_stack([np.where(is_missing[:, None], 0.5, bits), is_missing]).astype(np.float32)
        if self.kind == "category":
            codes = pc.index_in(column.cast(pa.string()), pa.array(self.categories, pa.string()))
            one_hot = codes.fill_null(-1).to_numpy()[:, None] == np.arange(len(self.categories))
            return np.column_stack([one_hot, is_missing]).astype(np.float32)

        values = self._parse_values(column, is_missing)
        outputs = []
        if self.kind != "moment":
            clipped = values if self.low is None else values.clip(self.low, self.high)
            outputs.append(compute_signed_log(clipped) if self.kind == "skewed" else clipped)
        if self.kind in TIME_KINDS:
            hour_angle = 2 * np.pi * (values % 1)
            weekday_angle = 2 * np.pi * (np.floor(values) % 7) / 7
            outputs += [np.cos(hour_angle), np.sin(hour_angle), np.cos(weekday_angle), np.sin(weekday_angle)]
        return np.column_stack([*outputs, np.isnan(values)]).astype(np.float32)

    @classmethod
    def _fit_text(cls, name: str, column: pa.ChunkedArray) -> Self:
        categories = pc.unique(column.cast(pa.string())).drop_null()
        if len(categories) > MAX_CATEGORIES:
            _check_not_mostly_numeric(name, categories)
            return cls(name, "hashed", [])
        return cls(name, "category", sorted(categories.to_pylist()))

    def _parse_values(self, column: pa.ChunkedArray, is_missing: np.ndarray) -> np.ndarray:
        """Return the numbers in `column`, or its times as days since 1970. A missing or infinite value gives NaN."""
        values = None
        if self.kind in TIME_KINDS:
            values = parse_days(column)
        elif is_numeric(column):
            values = _to_floats(column)
        if values is not None:
            return np.where(np.isfinite(values), values, np.nan)
        if is_missing.all():
            return np.full(len(column), np.nan)
        expected_values = "dates" if self.kind in TIME_KINDS else "numbers"
        raise InputError(
            f"The model was trained on {expected_values} in the column {self.name!r}, which now has other values. "
            "Correct them, or train a new model."
        )


def is_numeric(column: pa.ChunkedArray) -> bool:
    """Return whether `column` has an integer or floating-point type."""
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type)


def _check_not_mostly_numeric(name: str, values: pa.Array) -> None:
    """Raise `InputError` if most of the distinct text `values` are decimal numbers, but some are not numbers.

    One stray word makes a column of amounts a text column, and hashing it would hide the mistake.
    """
    non_numbers = values.filter(pc.invert(pc.match_substring_regex(values, r"^-?[\d.,]+$")))
    if non_numbers and pc.match_substring_regex(values, r"^-?\d+[.,]\d+$").true_count > 0.5 * len(values):
        example = non_numbers[0].as_py()[:60]
        raise InputError(f"The column {name!r} holds numbers, but also {example!r}. Correct that, and load it again.")


def _to_floats(column: pa.ChunkedArray) -> np.ndarray:
    return column.cast(pa.float64(), safe=False).to_numpy()


def parse_days(column: pa.ChunkedArray) -> np.ndarray | None:
    """Return fractional days since 1970, or None unless all values are timestamps or ISO text.

    Text is read as local time: its UTC offset is ignored.
    """
    if column.type == pa.string():
        with suppress(pa.ArrowInvalid):
            _parse_local_times(column.drop_null()[:DATE_PROBE_COUNT])  # fail early: Arrow scans on after an error
            column = _parse_local_times(column)
    if not pa.types.is_timestamp(column.type):
        return None
    return _to_floats(column.cast(pa.int64())) / DAY_MILLISECONDS


def _parse_local_times(text: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring_regex(text, ISO_TIME_PATTERN, r"\1").cast(pa.timestamp("ms"))
