"""Build Cypher without parameters, which a user can paste into Neo4j to see an explanation's transactions."""

import json
from collections.abc import Sequence
from typing import Any

from graphsage_dist.config import GraphConfig
from graphsage_dist.database.connection import quote_identifier


def build_subgraph_query(edges: Sequence[dict[str, Any]], graph: GraphConfig) -> str:
    """Return a query for the paths of the `edges`.

    Each edge has a `source` and a `target` (with `type` and `id`), a `relationship`, and an ISO `time` or None. For an
    existing graph, in which `graph.nodes` maps each label to its id property, the query does not filter by time.
    """
    return "\nUNION ".join(_build_edge_query(edge, graph) for edge in edges)


def _build_edge_query(edge: dict[str, Any], graph: GraphConfig) -> str:
    source, target, relationship = edge["source"], edge["target"], edge["relationship"]
    if payment := graph.payment_nodes.get(relationship):  # the graph stores this payment as a node
        sender_type = quote_identifier(payment.sender)
        receiver_type = quote_identifier(payment.receiver)
        connection = f"-[:{sender_type}]-(:{quote_identifier(relationship)})-[:{receiver_type}]-"
    else:
        connection = f"-[r:{quote_identifier(relationship)}]->"
    conditions = [_build_id_condition("a", source, graph), _build_id_condition("b", target, graph)]
    if edge["time"] and not graph.nodes:
        conditions.append(f"r.timestamp.epochSeconds = datetime('{edge['time']}').epochSeconds")
    pattern = f"(a:{quote_identifier(source['type'])}){connection}(b:{quote_identifier(target['type'])})"
    return f"MATCH path = {pattern} WHERE {' AND '.join(conditions)} RETURN path"


def _build_id_condition(variable: str, node: dict[str, Any], graph: GraphConfig) -> str:
    node_id = f"toString({variable}.{quote_identifier(graph.nodes[node['type']])})" if graph.nodes else f"{variable}.id"
    return f"{node_id} = {_quote_string(node['id'])}"


def _quote_string(value: str) -> str:
    """Return a Cypher string literal. Cypher expands \\u escapes before it parses, so backslashes are escaped twice."""
    return json.dumps(value, ensure_ascii=False).replace("\\\\", "\\u005C\\u005C")
