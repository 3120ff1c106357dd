"""Standardize features to zero mean and unit variance, with statistics of the training period."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa

from graphsage_dist.features.aggregates import compute_signed_log
from graphsage_dist.features.column_encoder import ColumnEncoder
from graphsage_dist.utils.arrays import iter_chunk_slices
from graphsage_dist.utils.cache_keys import format_key_record

MAX_Z_SCORE = 5.0  # standardized values are clipped to this many standard deviations
MIN_DEVIATION = 1e-6  # a column whose standard deviation is at most this is treated as constant
FIT_CHUNK_SIZE = 1 << 13  # rows that are encoded at a time


@dataclass(frozen=True)
class FeatureScaler:
    """The fitted column encoders, and the mean and standard deviation of each feature for each node type.

    The features are a node's behavior features, followed by its encoded attributes. The behavior features are the
    aggregates of its transactions and the means of the encoded transaction columns.
    """

    attributes: list[ColumnEncoder]  # of the node attributes
    means: list[list[float]]  # by node type and feature
    deviations: list[list[float]]
    transactions: list[ColumnEncoder] = field(default_factory=list)  # of the transaction columns

    def __hash__(self) -> int:
        """Hash the attribute names, since the generated method fails on lists."""
        return hash(tuple(encoder.name for encoder in self.attributes))

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Return the scaler that `to_json` described."""
        node_encoders = [ColumnEncoder.from_json(item) for item in content.get("attributes", ())]
        transaction_encoders = [ColumnEncoder.from_json(item) for item in content.get("transactions", ())]
        return cls(node_encoders, content["means"], content["deviations"], transaction_encoders)

    def to_json(self) -> dict[str, Any]:
        """Return the fields that model files store."""
        return {
            "attributes": [encoder.to_json() for encoder in self.attributes],
            "means": self.means,
            "deviations": self.deviations,
            "transactions": [encoder.to_json() for encoder in self.transactions],
        }

    def to_key(self) -> str:
        """Return the text that represents this scaler in cache keys."""
        encoders = {"attributes": self.attributes, "transactions": self.transactions}  # each has its own `to_key`
        return format_key_record("Scaling", self.to_json() | encoders)

    @classmethod
    def fit(
        cls,
        behavior_features: list[np.ndarray],
        attribute_tables: list[pa.Table],
        transaction_encoders: Sequence[ColumnEncoder] = (),
    ) -> Self:
        """Return a scaler that is fitted to the behavior features and the selected attributes of each node type.

        All node types share one encoder per attribute. `transaction_encoders` are those that produced the behavior
        features, and are only stored.
        """
        all_attributes = pa.concat_tables(attribute_tables)
        encoders = [ColumnEncoder.fit(name, all_attributes[name]) for name in all_attributes.schema.names]
        means = []
        deviations = []
        for features, attributes in zip(behavior_features, attribute_tables, strict=True):
            type_means, type_deviations = _compute_moments(encoders, features, attributes)
            means.append(type_means.tolist())
            deviations.append(type_deviations.tolist())
        return cls(encoders, means, deviations, list(transaction_encoders))

    @classmethod
    def fit_table(cls, table: pa.Table) -> Self:
        """Fit to all columns of `table`, without behavior features or node types. Use it with `transform_table`."""
        return cls.fit([np.zeros((len(table), 0))], [table])

    @property
    def width(self) -> int:
        """The number of features."""
        return len(self.means[0])

    def get_nonconstant_mask(self, node_type_index: int) -> np.ndarray:
        """Return a boolean mask of the features that varied among the training nodes of a type."""
        return np.array(self.deviations[node_type_index], np.float32) > MIN_DEVIATION

    def transform_nodes(self, node_type_index: int, behavior_features: np.ndarray, attributes: pa.Table) -> np.ndarray:
        """Return the (nodes, width) standardized and clipped features of some nodes of a type. Missing values give 0.

        A feature that was constant in training is always 0, since no weight was trained on it.
        """
        deviations = np.array(self.deviations[node_type_index], np.float32)
        deviations = np.where(self.get_nonconstant_mask(node_type_index), deviations, np.inf)
        means = np.array(self.means[node_type_index], np.float32)
        centered = _append_attributes(self.attributes, behavior_features, attributes) - means
        return np.nan_to_num(centered / deviations).clip(-MAX_Z_SCORE, MAX_Z_SCORE)

    def transform_table(self, table: pa.Table) -> np.ndarray:
        """Return the (rows, width) standardized encoding of `table`, for a scaler from `fit_table`."""
        return self.transform_nodes(0, np.zeros((len(table), 0), np.float32), table)


def fit_log_moments(values: np.ndarray) -> np.ndarray:
    """Return (2, columns): the mean and the inverse standard deviation of each column's signed logarithm.

    NaN counts as 0. The inverse standard deviation of a constant column is 0.
    """
    logarithms = np.nan_to_num(compute_signed_log(values))
    deviations = logarithms.std(0)
    inverse_deviations = np.where(deviations > MIN_DEVIATION, 1 / deviations.clip(min=MIN_DEVIATION), 0)
    return np.stack([logarithms.mean(0), inverse_deviations])


def standardize_logarithms(values: np.ndarray, log_moments: np.ndarray) -> np.ndarray:
    """Return the signed logarithms of `values`, standardized with the result of `fit_log_moments` and clipped."""
    means, inverse_deviations = log_moments
    return ((np.nan_to_num(compute_signed_log(values)) - means) * inverse_deviations).clip(-MAX_Z_SCORE, MAX_Z_SCORE)


def _compute_moments(
    encoders: list[ColumnEncoder], behavior_features: np.ndarray, attributes: pa.Table
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the standard deviation of each feature, over its finite values."""
    width = _append_attributes(encoders, behavior_features[:0], attributes[:0]).shape[1]

    def compute_moment(center: np.ndarray, power: int) -> np.ndarray:
        sums = np.zeros(width)
        counts = np.zeros(width)
        for rows in iter_chunk_slices(len(behavior_features), FIT_CHUNK_SIZE):
            values = _append_attributes(encoders, behavior_features[rows], attributes[rows]) - center
            is_finite = np.isfinite(values)
            sums += (np.where(is_finite, values, 0) ** power).sum(0)
            counts += is_finite.sum(0)
        return sums / np.maximum(counts, 1)

    means = compute_moment(np.zeros(width), 1)
    return means, np.sqrt(compute_moment(means, 2))


def _append_attributes(
    encoders: list[ColumnEncoder], behavior_features: np.ndarray, attributes: pa.Table
) -> np.ndarray:
    return np.hstack([behavior_features, *(encoder.encode(attributes[encoder.name]) for encoder in encoders)])
