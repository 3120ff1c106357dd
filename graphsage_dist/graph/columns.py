"""Identify the labels among the user's node and transaction columns, and the columns that `features.*` selects.

An attribute is a column of nodes. A label, such as `is_fraud`, is a prediction target and is never used as a feature.
"""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.config import FeaturesConfig
from graphsage_dist.errors import InputError

TRANSACTION_ID_COLUMN = "transaction_id"
EDGE_TYPE_COLUMNS = ["source_type", "relationship", "target_type"]
BUILTIN_COLUMNS = ("amount", "timestamp")  # every snapshot stores these separately from the user's columns
DEFAULT_LABEL = "is_fraud"  # a label even if no setting declares it
TRUE_TEXTS = ("true", "yes", "y")  # the spellings of the label 1, in lower case


class FeatureColumns(NamedTuple):
    """The names of the columns that the model may use."""

    attribute_names: list[str]
    transaction_column_names: list[str]


def normalize_name(name: str) -> str:
    """Return `name` in lower case, without punctuation other than `*`. "Is Fraud?" and "IS_FRAUD" become equal."""
    return re.sub(r"[^\w*]|_", "", name).casefold()


def is_label(name: str, labels: Sequence[str], include_default: bool = True) -> bool:
    """Return whether the column `name` matches one of the names or glob patterns in `labels`, ignoring spelling style.

    With `include_default`, `DEFAULT_LABEL` matches too.
    """
    base_name = re.sub(r"(_column|[_.]\d+)$", "", name)  # without the suffix that a duplicate column name receives
    spellings = {normalize_name(name), normalize_name(base_name)}
    patterns = [*labels, DEFAULT_LABEL] if include_default else labels
    return any(fnmatchcase(spelling, normalize_name(pattern)) for pattern in patterns for spelling in spellings)


def match_names(patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return the `names` that match any of the glob `patterns`, once each, in the order of the patterns.

    A pattern that equals a name matches only that name, even if it contains wildcard characters.
    """
    matches = []
    for pattern in patterns:
        if pattern in names:
            matches.append(pattern)
        else:
            matches.extend(name for name in names if fnmatchcase(name, pattern))
    return list(dict.fromkeys(matches))


def resolve_feature_columns(
    config: FeaturesConfig, attributes: Sequence[str], columns: Sequence[str], labels: Sequence[str] | None = None
) -> FeatureColumns:
    """Return the node `attributes` and the transaction `columns` that `config` selects, without any label.

    Glob patterns never select `amount`, `timestamp` or the transaction id. Raise `InputError` if `config` names a label
    or a missing column. For a stored model, omit `labels`: its columns were validated when it was trained.
    """
    columns = [*columns, *BUILTIN_COLUMNS]
    missing_attribute = "no node has. Load it with data.nodes"
    missing_column = "no transaction in the snapshot has. If the graph has it, give the same setting to `snapshot`"
    _validate_patterns("features.attributes", config.attributes, attributes, labels, missing_attribute)
    _validate_patterns("features.transactions", config.transactions, columns, labels, missing_column)

    usable_attributes = [name for name in attributes if not is_label(name, labels or ())]
    usable_columns = []
    for name in columns:
        needs_exact_name = name in BUILTIN_COLUMNS or normalize_name(name) == normalize_name(TRANSACTION_ID_COLUMN)
        if needs_exact_name and name not in config.transactions:
            continue
        if not is_label(name, labels or ()):
            usable_columns.append(name)
    return FeatureColumns(
        match_names(config.attributes, usable_attributes), match_names(config.transactions, usable_columns)
    )


def parse_label_column(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """Return the label `column` as int64, with 1 for true or yes and 0 for false or no. `name` is for the error."""
    text = pc.utf8_lower(column.cast(pa.string()))
    is_true = pc.is_in(text, pa.array(TRUE_TEXTS))
    is_false = pc.is_in(text, pa.array(["false", "no", "n"]))
    try:
        return pc.if_else(is_true, "1", pc.if_else(is_false, "0", text)).cast(pa.int64())
    except pa.ArrowInvalid:
        raise InputError(
            f"The label {name!r} has values that are neither integers nor yes/no or true/false. "
            "Correct them and load the data again."
        ) from None


def _validate_patterns(
    key: str, patterns: Sequence[str], names: Sequence[str], labels: Sequence[str] | None, missing_message: str
) -> None:
    """Raise `InputError` if one of the `patterns` of the setting `key` is a label or matches none of the `names`."""
    for pattern in patterns:
        if labels is not None and is_label(pattern, labels):
            raise InputError(f"{key} names {pattern!r}, which is a label and so cannot be a feature. Remove it.")
        if pattern != "*" and not match_names([pattern], names):
            similar_names = [name for name in names if normalize_name(name) == normalize_name(pattern)]
            suggestions = "".join(f" Did you mean {name!r}?" for name in similar_names)
            raise InputError(f"{key} names {pattern!r}, which {missing_message}.{suggestions}")
