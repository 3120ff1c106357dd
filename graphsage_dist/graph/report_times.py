"""Recognize the columns that hold when a label became known, even if no setting names them."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.graph.columns import TRUE_TEXTS

ISO_DATE_PREFIX = r"^\d{4}-\d\d-\d\d($|[T ])"  # a snapshot stores dates and times as ISO text


def has_report_times(tables: Iterable[pa.Table], name: str, label_names: Sequence[str]) -> bool:
    """Return whether the column `name` of `tables` has dates or times, and only in rows where a label is 1.

    The first table that contradicts this ends the iteration, so an ordinary column costs one chunk.
    """
    if not label_names:
        return False
    has_values = has_negatives = False
    for table in tables:
        is_positive = np.any([_compute_positive_mask(table[label_name]) for label_name in label_names], axis=0)
        has_negatives |= not is_positive.all()
        if np.any(table[name].is_valid().to_numpy() & ~is_positive):
            return False
        values = table[name].drop_null().cast(pa.string())
        if not pc.all(pc.match_substring_regex(values, ISO_DATE_PREFIX), min_count=0).as_py():
            return False
        has_values |= len(values) > 0
    return has_values and has_negatives


def _compute_positive_mask(label: pa.ChunkedArray) -> np.ndarray:
    return pc.is_in(pc.utf8_lower(label.cast(pa.string())), pa.array(["1", *TRUE_TEXTS])).to_numpy()
