"""Infer the `graph` settings for a user's own database, from a sample of each label and relationship type.

A payment node is a transaction that is stored as a node, with relationships to its sender and its receiver.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from graphsage_dist.config import GraphConfig
from graphsage_dist.database.connection import Database, quote_identifier
from graphsage_dist.database.mapping import build_milliseconds_expression
from graphsage_dist.errors import InputError
from graphsage_dist.utils.logging import log

SAMPLE_SIZE = 1000
MAX_PAYMENT_NODE_DEGREE = 10
# Regular expressions for property and relationship names. Each tuple is in order of preference.
ANY_NAME_PATTERN = ""
ID_PATTERNS = r"(?i)(id|number|no|iban|key|code)$", r"(?i)name$", ANY_NAME_PATTERN
AMOUNT_PATTERNS = r"(?i)^amount$", r"(?i)amount|amt", r"(?i)value|total|sum|price"
TIME_PATTERNS = r"(?i)^timestamp$", r"(?i)time|date", r"(?i)(^|_)(ts|at|on|when)$|(?-i:At)$|created|since|step"
FRAUD_LABEL_PATTERN = r"(?i)fraud|launder|mule|suspicious|^is_?sar$|^label$"
SENDER_PATTERN = r"(?i)from|sen[dt]|perform|origin|debit|payer|source"
RECEIVER_PATTERN = r"(?i)(^|_)to$|receiv|benefi|credit|payee"


class PropertyProfile(NamedTuple):
    """Each flag is true if it holds for all sampled values of one property."""

    name: str
    is_always_present: bool
    is_unique: bool  # the values are distinct, and are strings or integers
    is_numeric: bool
    is_temporal: bool  # a date or a datetime
    is_parsable_as_time: bool  # temporal, or a number or text that can be converted to a time


def infer_graph_config(database: Database) -> dict[str, Any]:
    """Return the inferred settings, in the form of a `graph` preset. The counts of each label and type are logged."""
    constrained_keys = _read_unique_keys(database)
    node_counts = {
        label: _count_matches(database, f"(x:{quote_identifier(label)})")
        for (label,) in database.query("CALL db.labels()")
    }
    if database.query("MATCH (:Entity)-[r]->() WITH r LIMIT 1 WHERE r._load IS NOT NULL RETURN 1"):
        raise InputError("`ingest` wrote this graph, so it needs no graph settings. To read a file, give data.path.")
    node_counts.pop(GraphConfig.embedding_label, None)
    labels = [label for label, node_count in node_counts.items() if node_count]
    labels.sort(key=lambda label: (label not in constrained_keys, -node_counts[label], label))

    nodes: dict[str, str] = {}
    payment_nodes: dict[str, Any] = {}
    property_names: set[str] = set()
    for label in labels:
        pattern = f"(x:{quote_identifier(label)})"
        if _is_secondary_label(database, pattern, [*nodes, *payment_nodes]):
            continue
        profiles = _profile_properties(database, pattern)
        property_names.update(profile.name for profile in profiles)
        id_candidates = [profile for profile in profiles if profile.is_always_present and profile.is_unique]
        id_property = constrained_keys.get(label) or _select_property(id_candidates, ID_PATTERNS)
        amount_and_time = _select_amount_and_time(profiles)
        endpoints = _infer_endpoints(database, pattern) if amount_and_time["amount"] else None
        if endpoints:
            payment_nodes[label] = amount_and_time | endpoints
            description = "payments"
        elif id_property:
            nodes[label] = id_property
            description = "nodes"
        else:
            description = "nodes without a unique property, left out"
        log.info("%s: %s %s", repr(label), f"{node_counts[label]:,}", description)

    relationships = {}
    for name in sorted(name for (name,) in database.query("CALL db.relationshipTypes()")):
        pattern = f"(s)-[x:{quote_identifier(name)}]->(t)"
        label_filter = "WHERE any(a IN labels(s) WHERE a IN $nodes) AND any(b IN labels(t) WHERE b IN $nodes)"
        if database.query(f"MATCH {pattern} WITH s, t LIMIT {SAMPLE_SIZE} {label_filter} RETURN 1", nodes=list(nodes)):
            profiles = _profile_properties(database, pattern)
            property_names.update(profile.name for profile in profiles)
            relationships[name] = _select_amount_and_time(profiles)
            relationship_count = _count_matches(database, f"()-[x:{quote_identifier(name)}]->()")
            log.info("%s: %s relationships", repr(name), f"{relationship_count:,}")
    if not nodes or not (relationships or payment_nodes):
        raise InputError("The database has no labelled nodes with ids that are linked. To read a file, give data.path.")
    log.info("Save this as presets/graph/mine.yaml, check it, and add: --config-dir presets graph=mine")
    return {
        "nodes": nodes,
        "relationships": relationships,
        "payment_nodes": payment_nodes,
        "label_properties": sorted(name for name in property_names if re.search(FRAUD_LABEL_PATTERN, name)),
    }


def _read_unique_keys(database: Database) -> dict[str, str]:
    """Return the property of each label that has a single-property uniqueness or key constraint."""
    constraints = database.query(
        """SHOW CONSTRAINTS YIELD type, entityType, labelsOrTypes AS labels, properties WHERE entityType = 'NODE'
            AND (type CONTAINS 'UNIQUE' OR type CONTAINS 'KEY') AND size(properties) = 1 RETURN labels, properties"""
    )
    return {labels[0]: keys[0] for labels, keys in constraints}


def _count_matches(database: Database, pattern: str) -> int:
    return database.query(f"MATCH {pattern} RETURN count(x)")[0][0]


def _is_secondary_label(database: Database, pattern: str, primary_labels: list[str]) -> bool:
    """Return whether each sampled node also has one of the `primary_labels`, as with Mule on some accounts."""
    result = "RETURN all(own IN collect(labels(x)) WHERE any(name IN own WHERE name IN $names))"
    return database.query(f"MATCH {pattern} WITH x LIMIT {SAMPLE_SIZE} {result}", names=primary_labels)[0][0]


def _profile_properties(database: Database, pattern: str) -> list[PropertyProfile]:
    """Profile a sample of `pattern`. Date strings are matched by regex: parsing an invalid one would fail the query."""
    records = database.query(
        f"""MATCH {pattern} WITH x LIMIT {SAMPLE_SIZE} WITH collect(x) AS sample
        UNWIND sample AS x UNWIND keys(x) AS key WITH key, size(sample) AS size, collect(x[key]) AS values,
            count(DISTINCT x[key]) AS different
        RETURN key, size(values) = size, different = size AND all(v IN values WHERE v IS :: STRING | INTEGER),
            all(v IN values WHERE v IS :: INTEGER | FLOAT),
            all(v IN values WHERE v IS :: DATE | ZONED DATETIME | LOCAL DATETIME),
            all(v IN values WHERE CASE WHEN v IS :: STRING THEN v =~ '[0-9]{{4}}-[0-9]{{2}}-.*'
                ELSE {build_milliseconds_expression("v", "auto")} IS NOT NULL END) ORDER BY key"""
    )
    return [PropertyProfile(*record) for record in records]


def _select_property(candidates: Iterable[PropertyProfile], name_patterns: Iterable[str]) -> str | None:
    """Return a name that matches the earliest pattern. Ties go to an always present property, then a short name."""
    profiles = sorted(candidates, key=lambda profile: (not profile.is_always_present, len(profile.name)))
    for name_pattern in name_patterns:
        for profile in profiles:
            if re.search(name_pattern, profile.name):
                return profile.name
    return None


def _select_amount_and_time(profiles: list[PropertyProfile]) -> dict[str, str | None]:
    amount = _select_property((profile for profile in profiles if profile.is_numeric), AMOUNT_PATTERNS)
    timestamp = _select_property((profile for profile in profiles if profile.is_parsable_as_time), TIME_PATTERNS)
    if not timestamp:
        timestamp = _select_property((profile for profile in profiles if profile.is_temporal), [ANY_NAME_PATTERN])
    return {"amount": amount, "timestamp": timestamp}


def _infer_endpoints(database: Database, pattern: str) -> dict[str, str] | None:
    """Return the relationship types to the `sender` and `receiver`, or None if these are not payment nodes.

    The candidates are types that occur at most once per node. They are ranked by name, direction and then frequency.
    """
    max_degree = database.query(f"MATCH {pattern} WITH x LIMIT {SAMPLE_SIZE} RETURN max(COUNT {{ (x)--() }})")[0][0]
    if max_degree > MAX_PAYMENT_NODE_DEGREE:
        return None
    records = database.query(
        f"""MATCH {pattern} WITH x LIMIT {SAMPLE_SIZE} MATCH (x)-[r]-(other)
        WHERE none(l IN labels(other) WHERE l IN labels(x))
        WITH x, type(r) AS name, startNode(r) = x AS outward, count(*) AS number
        WITH name, outward, count(x) AS nodes, max(number) AS most WHERE most = 1 RETURN name, outward, nodes"""
    )
    candidates = sorted(map(tuple, records))
    if len(candidates) < 2:
        return None

    def pop_best_candidate(name_pattern: str, expects_outgoing: bool) -> str:
        def score_candidate(candidate: tuple[Any, ...]) -> tuple[bool, bool, int]:
            name, is_outgoing, node_count = candidate
            return bool(re.search(name_pattern, name)), is_outgoing == expects_outgoing, node_count

        best_candidate = max(candidates, key=score_candidate)
        candidates.remove(best_candidate)
        name, _, _ = best_candidate
        return name

    sender = pop_best_candidate(SENDER_PATTERN, expects_outgoing=False)
    receiver = pop_best_candidate(RECEIVER_PATTERN, expects_outgoing=True)
    return {"sender": sender, "receiver": receiver}
