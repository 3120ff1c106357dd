"""Reject node ids such as 123.0 beside 123. A data frame with a missing value writes integer ids that way."""

import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.errors import InputError
from graphsage_dist.ingest.stored_graph import StoredGraph

FLOAT_SUFFIX = ".0"


def check_id_spelling(nodes: pa.Table, graph: StoredGraph | None) -> None:
    """Raise InputError if a new node's id, such as 123.0, also occurs as 123 in `nodes` or `graph`, or vice versa."""
    float_nodes = nodes.filter(pc.ends_with(nodes["id"], FLOAT_SUFFIX))
    float_nodes = float_nodes.filter(pc.match_substring_regex(float_nodes["id"], r"^\d+\.0$"))
    # Each row is (type, id, other), where `other` is the spelling of `id` that must not exist.
    spellings = float_nodes.append_column("other", pc.utf8_slice_codeunits(float_nodes["id"], 0, -len(FLOAT_SUFFIX)))
    if len(spellings):
        conflicts = spellings.join(nodes, ["type", "other"], ["type", "id"], "left semi")
        if len(conflicts):
            [node] = conflicts[:1].to_pylist()
            if graph is None or not graph.has_node(node["type"], node["id"]):
                raise _build_spelling_error(node["id"], node["other"], "The data")
    if graph is None:
        return
    integer_nodes = nodes.filter(pc.utf8_is_digit(nodes["id"]))
    if len(integer_nodes) and graph.has_node_id_suffix(FLOAT_SUFFIX):
        float_ids = pc.binary_join_element_wise(integer_nodes["id"], FLOAT_SUFFIX, "")
        spellings = pa.concat_tables([spellings, integer_nodes.append_column("other", float_ids)])
    if conflict := graph.find_spelling_conflict(spellings):
        raise _build_spelling_error(*conflict, "The graph")


def _build_spelling_error(node_id: str, other_id: str, location: str) -> InputError:
    return InputError(
        f"{location} has the node id {other_id!r}, so the data's {node_id!r} would become a second node. "
        "Export the ids in one spelling. If they are different nodes, set data.overlap=false."
    )
