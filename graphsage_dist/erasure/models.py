"""Erase a node from the models of a run or a fraud study.

A model's JSON file has one encoder for each input column, and the encoder of a categorical column lists its values.
Values that only the erased node has (its exclusive values) become a placeholder. A DeepTrax model has a vector for each
token, which is a node's id or a brand.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.erasure.artifacts import Artifact
from graphsage_dist.erasure.journal import StagedChanges
from graphsage_dist.erasure.node import ERASED_VALUE_PLACEHOLDER, ErasedNode
from graphsage_dist.erasure.tables import delete_rows
from graphsage_dist.graph.schema import Schema
from graphsage_dist.workspace.run import RunFile

STUDY_ENCODING_FILE = "encoding.json"  # the input encoders of a fraud study's classifier
MODEL_FILES = (RunFile.MODEL, f"embeddings/{RunFile.MODEL}", STUDY_ENCODING_FILE)  # the last two are in a study


class _ModelEncoders(NamedTuple):
    """The column encoders in one of `MODEL_FILES`, as JSON objects with a `name` and a list of `categories`."""

    attribute_encoders: list[dict[str, Any]]
    transaction_encoders: list[dict[str, Any]]


def list_categorical_columns(artifact: Artifact) -> set[str]:
    """Return the names of the transaction columns whose values a model of `artifact` lists."""
    column_names = set()
    for file_name in artifact.file_names.intersection(MODEL_FILES):
        encoders = _get_encoders(artifact.read_json(file_name))
        column_names |= {encoder["name"] for encoder in encoders.transaction_encoders if encoder["categories"]}
    return column_names


def erase_from_models(changes: StagedChanges, artifact: Artifact, node: ErasedNode) -> None:
    """Stage the models of `artifact` without the exclusive values and the DeepTrax tokens of `node`."""
    for file_name in sorted(artifact.file_names.intersection(MODEL_FILES)):
        model = artifact.read_json(file_name)
        encoders = _get_encoders(model)
        replaced_count = _replace_categories(encoders.attribute_encoders, node.exclusive_attribute_values)
        replaced_count += _replace_categories(encoders.transaction_encoders, node.exclusive_column_values)
        if replaced_count > 0:
            changes.replace_json(artifact, file_name, model)
    if RunFile.DEEPTRAX_WEIGHTS in artifact.file_names:
        if RunFile.MODEL in artifact.file_names:
            _delete_deeptrax_tokens(changes, artifact, node)
        else:  # the write was interrupted, and resumed training repeats it
            changes.delete_file(artifact, RunFile.DEEPTRAX_WEIGHTS)


def _get_encoders(model: dict[str, Any]) -> _ModelEncoders:
    """Return the encoders in `model`, the parsed JSON of one of `MODEL_FILES`. Mutating them mutates `model`."""
    if "scalings" in model:  # a fraud study's encoding.json
        node_scaling, transaction_scaling = model["scalings"]
        return _ModelEncoders(node_scaling["attributes"], transaction_scaling["attributes"])
    scaling = model.get("scaling", {})
    return _ModelEncoders(scaling.get("attributes", []), scaling.get("transactions", []))


def _replace_categories(encoders: list[dict[str, Any]], erased_values_by_column: dict[str, set[str]]) -> int:
    """Replace the erased values in the categories of `encoders` in place, and return how many were replaced.

    They are not deleted, because the model's weights depend on the width of each one-hot encoding.
    """
    replaced_count = 0
    for encoder in encoders:
        erased_values = erased_values_by_column.get(encoder["name"], set())
        for index, category in enumerate(encoder["categories"]):
            if category in erased_values:
                encoder["categories"][index] = ERASED_VALUE_PLACEHOLDER
                replaced_count += 1
    return replaced_count


def _delete_deeptrax_tokens(changes: StagedChanges, artifact: Artifact, node: ErasedNode) -> None:
    """Stage the DeepTrax weights without the node's id token, and without its brand token if that is exclusive."""
    model = artifact.read_json(RunFile.MODEL)
    schema = Schema.from_json(model["schema"])
    # The model has one embedding space for each of its relations, and all tokens of a space are of one node type.
    space_node_types = [schema.node_types[schema.relations[index].center_type] for index in model["relations"]]
    space_indices = [index for index, node_type in enumerate(space_node_types) if node_type == node.type]

    brand_attribute = model["config"].get("brand")
    exclusive_brands = node.exclusive_attribute_values.get(brand_attribute, ())
    tokens = [f"id {node.id}", *(f"brand {brand}" for brand in exclusive_brands)]

    with artifact.open_parquet(RunFile.DEEPTRAX_WEIGHTS) as file:
        token_table = file.read(["space", "name"])
    has_node_type = np.isin(token_table["space"].to_numpy(), space_indices)
    is_erased_token = pc.is_in(token_table["name"], pa.array(tokens, pa.large_string())).to_numpy()
    delete_rows(changes, artifact, RunFile.DEEPTRAX_WEIGHTS, has_node_type & is_erased_token)
