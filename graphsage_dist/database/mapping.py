"""Cypher fragments that select the nodes and transactions of an ingested graph or of a user's existing graph.

User-supplied names enter a query only as quoted identifiers or as items of the parameter $given.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from graphsage_dist.config import GraphConfig, PaymentNode, Properties
from graphsage_dist.database.connection import Database, quote_identifier
from graphsage_dist.graph.schema import Size
from graphsage_dist.utils.cache_keys import format_key_record

# The values of the Cypher variable `state`, which `TransactionProjection` defines for each record.
READABLE, UNCOMMITTED, UNREADABLE, NOT_TRANSACTION = range(4)
MISSING_NODE_ID = 2**62  # replaces the internal id of a payment node's missing sender or receiver
MILLISECONDS_BY_UNIT = {"days": 86_400_000, "hours": 3_600_000, "seconds": 1000, "milliseconds": 1}
EPOCH_SECONDS_RANGE = (6.3e8, 1e10)  # about 1990 to 2286, so that 20240131 and 202401311200 are not epoch times
MIN_TIME_MILLISECONDS = -2_208_988_800_000  # the start of 1900
MAX_TIME_MILLISECONDS = 10_445_328_000_000  # the end of 2300
MONTH_DAY_PATTERN = "((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
TIME_OF_DAY_PATTERN = "[T ]([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9]([.][0-9]{1,9})?)?"
LOCAL_TIME_PATTERN = f"[0-9]{{4}}-{MONTH_DAY_PATTERN}({TIME_OF_DAY_PATTERN})?"
TIME_ZONE_PATTERN = " ?(Z|UTC|[+-](0[0-9]|1[0-4])(:?[0-5][0-9])?)"


class TransactionProjection(NamedTuple):
    """Cypher clauses that convert `r`, a relationship or a payment node from the preceding MATCH, to a transaction.

    They define `s` and `t` (the endpoints' internal ids), `name` (the relationship type), `amount`, `time` and `state`.
    The exact `text`, with its whitespace, is part of the read cache's key.
    """

    item_type: str  # what `r` is: "nodes", or "transactions" for relationships
    text: str

    def to_key(self) -> str:
        return format_key_record("Rows", {"kind": self.item_type, "text": self.text})


class IngestedGraphMapping:
    """The graph that `ingest` writes: `Entity` nodes, and a relationship for each transaction.

    Each `*_filter`, `node_id` and `node_type` is a Cypher expression in a node variable `n`.
    """

    embedding_label = "Entity"
    embedding_property = "embedding"
    index_name = "embedding"
    node_filter = "n:Entity AND n.id IS :: STRING NOT NULL AND n.type IS :: STRING NOT NULL"
    node_id = "n.id"
    node_type = "n.type"
    embedding_properties = ("embedding", "embedding_version")
    reserved_properties = ("id", "type", *embedding_properties)  # never read as node attributes
    given_names: Sequence[str] = ()  # the user's labels and relationship types, passed as the parameter $given
    publish_filter = node_filter  # selects the nodes that `publish` scans
    conflict_filter = "n.embedding_version IS NULL AND n.embedding IS NOT NULL"  # not written by `publish`
    embedding_label_clause = ""  # appended to the SET or REMOVE of an embedding
    empty_message = "The graph has no transactions. Run `ingest` first, or `inspect` for a graph of your own."
    conflict_message = "Node {!r} has an `embedding` without an `embedding_version`. Rename that property."

    def read_size(self, database: Database) -> Size:
        """Count the `Entity` nodes and their outgoing relationships."""
        return Size(_count_matches(database, ["(n:Entity)"]), _count_matches(database, ["(:Entity)-[n]->()"]))

    def build_projections(self, has_pending_loads: bool) -> list[TransactionProjection]:
        """Return one projection. With `has_pending_loads`, the query needs the ids of uncommitted loads in $pending.

        `_load` is the id of the first load (ingested file) that contains a relationship, and `_also` lists the others.
        A relationship without `_load` is read only if it has an amount and a time.
        """
        is_pending = "r._load IN $pending AND all(load IN coalesce(r._also, []) WHERE load IN $pending)"
        pending_case = f"WHEN {is_pending} THEN {UNCOMMITTED}" if has_pending_loads else ""
        complete_case = f"WHEN amount IS NOT NULL AND time IS NOT NULL THEN {READABLE}"
        text = f"""WITH s, t, r, r.amount AS amount, r.timestamp AS time
        WITH r, id(s) AS s, id(t) AS t, type(r) AS name,
            CASE WHEN amount IS :: INTEGER | FLOAT THEN amount END AS amount,
            CASE WHEN time IS :: ZONED DATETIME THEN time.epochMillis END AS time
        WITH r, s, t, name, amount, time, CASE {pending_case} {complete_case}
            WHEN r._load IS NOT NULL THEN {READABLE} ELSE {NOT_TRANSACTION} END AS state"""
        return [TransactionProjection("transactions", text)]


class ExistingGraphMapping:
    """An existing graph, as the `graph` settings describe it. `IngestedGraphMapping` documents the attributes.

    A transaction is a relationship, or a payment node that has a relationship to its sender and one to its receiver.
    """

    empty_message = (
        "The database has no transaction between the nodes that the graph settings name. `inspect` proposes them."
    )
    conflict_message = (
        "Node {!r} has an embedding, its version or its label already, and not from a publish with these settings. "
        "Choose other names with graph.embedding and graph.embedding_label."
    )

    def __init__(self, config: GraphConfig) -> None:
        self._config = config
        self.given_names = [*config.nodes, *config.relationships, *config.payment_nodes]
        self.embedding_label = config.embedding_label
        self.embedding_property = config.embedding
        self.index_name = config.index
        self.embedding_properties = (config.embedding, f"{config.embedding}_version")
        self.reserved_properties = (*config.nodes.values(), *self.embedding_properties)

        label_tests = " OR ".join(f"n:{quote_identifier(label)}" for label in config.nodes)
        self.node_filter = f"({label_tests})"
        ids = {label: f"coalesce(toStringOrNull(n.{quote_identifier(key)}), '')" for label, key in config.nodes.items()}
        self.node_id = _build_label_case(ids)
        self.node_type = _build_label_case({label: self._get_name_parameter(label) for label in config.nodes})

        label = f"n:{quote_identifier(self.embedding_label)}"
        vector, version = (f"n.{quote_identifier(name)}" for name in self.embedding_properties)
        has_run_name = rf"{label} AND coalesce({version} =~ '\\d{{8}}-\\d{{6}}-[0-9a-f]{{4}}', false)"
        self.publish_filter = f"{self.node_filter} OR {label}"
        self.conflict_filter = f"({label} OR {vector} IS NOT NULL OR {version} IS NOT NULL) AND NOT ({has_run_name})"
        self.embedding_label_clause = f", {label}"

    def read_size(self, database: Database) -> Size:
        """Count the nodes and the transactions that have a configured label or relationship type."""
        nodes = [f"(n:{quote_identifier(label)})" for label in self._config.nodes]
        payment_nodes = [f"(n:{quote_identifier(label)})" for label in self._config.payment_nodes]
        relationships = [f"()-[n:{quote_identifier(name)}]->()" for name in self._config.relationships]
        return Size(_count_matches(database, nodes), _count_matches(database, payment_nodes + relationships))

    def build_projections(self, has_pending_loads: bool) -> list[TransactionProjection]:
        """Return one projection for all relationships and one per payment label. `has_pending_loads` is ignored."""
        projections = []
        if relationships := self._config.relationships:
            text = f"""WITH s, t, CASE WHEN r:{"|".join(map(quote_identifier, relationships))} THEN r END AS r
        WITH r, type(r) AS name, CASE WHEN r IS NOT NULL THEN id(s) END AS s,
            CASE WHEN r IS NOT NULL THEN id(t) END AS t, false AS unclear {self._build_value_clauses(relationships)}"""
            projections.append(TransactionProjection("transactions", text))
        for label, payment in self._config.payment_nodes.items():
            projections.append(TransactionProjection("nodes", self._build_payment_node_clauses(label, payment)))
        return projections

    def _build_payment_node_clauses(self, label: str, payment: PaymentNode) -> str:
        """Return the projection text for `label`. A payment with several senders or receivers is UNREADABLE."""
        arrow = ">" if payment.sender == payment.receiver else ""  # one relationship type, so match by direction
        earlier_labels = takewhile(lambda name: name != label, self._config.payment_nodes)
        has_no_earlier_label = "".join(f" AND NOT r:{quote_identifier(name)}" for name in earlier_labels)
        senders = f"[(n)-[:{quote_identifier(payment.sender)}]-{arrow}(r) WHERE {self.node_filter} | id(n)]"
        receivers = f"[(r)-[:{quote_identifier(payment.receiver)}]-{arrow}(n) WHERE {self.node_filter} | id(n)]"
        return f"""WITH CASE WHEN r:{quote_identifier(label)}{has_no_earlier_label} THEN r END AS r
        WITH r, coalesce({senders}, []) AS senders,
            coalesce({receivers}, []) AS receivers
        WITH r, CASE WHEN r IS NOT NULL THEN {self._get_name_parameter(label)} END AS name,
            CASE WHEN r IS NOT NULL THEN coalesce(senders[0], {MISSING_NODE_ID}) END AS s,
            CASE WHEN r IS NOT NULL THEN coalesce(receivers[0], {MISSING_NODE_ID}) END AS t,
            size(senders) > 1 OR size(receivers) > 1 AS unclear {self._build_value_clauses({label: payment})}"""

    def _build_value_clauses(self, properties_by_name: Mapping[str, Properties]) -> str:
        """Return Cypher that defines `amount`, `time` and `state`, from the properties configured for each `name`."""
        values = {}
        missing_tests = []
        for setting, variable in (("amount", "amount"), ("timestamp", "time")):
            keys = {}
            for name, properties in properties_by_name.items():
                if key := getattr(properties, setting):
                    keys[self._get_name_parameter(name)] = key
            cases = " ".join(f"WHEN {name} THEN r.{quote_identifier(key)}" for name, key in keys.items())
            values[variable] = f"CASE name {cases} END" if keys else "null"
            missing_tests.append(f"name IN [{', '.join(keys)}] AND {variable} IS NULL")
        return f"""WITH r, s, t, name, unclear, {values["amount"]} AS amount, {values["time"]} AS time
        WITH r, s, t, name, unclear, toFloatOrNull(amount) AS amount,
            {build_milliseconds_expression("time", self._config.time_unit)} AS time
        WITH r, s, t, name, amount, time, CASE WHEN r IS NULL THEN {NOT_TRANSACTION}
            WHEN unclear OR isNaN(amount * 0) OR NOT {MIN_TIME_MILLISECONDS} <= time < {MAX_TIME_MILLISECONDS}
                OR {" OR ".join(missing_tests)} THEN {UNREADABLE} ELSE {READABLE} END AS state"""

    def _get_name_parameter(self, name: str) -> str:
        return f"$given[{self.given_names.index(name)}]"


GraphMapping = IngestedGraphMapping | ExistingGraphMapping


def build_graph_mapping(config: GraphConfig) -> GraphMapping:
    """Return the mapping of the user's own graph if `graph.nodes` is set, and else that of the ingested graph."""
    return ExistingGraphMapping(config) if config.nodes else IngestedGraphMapping()


def build_milliseconds_expression(value: str, unit: str) -> str:
    """Return Cypher that converts the expression `value` to milliseconds since 1970, or to null if it is invalid.

    It accepts a date, a datetime, ISO text, or a number in `unit`. The unit "auto" is inferred from the magnitude.
    """
    if unit == "auto":
        low, high = EPOCH_SECONDS_RANGE
        scales = (1, 1000, 1000**2, 1000**3)  # seconds to nanoseconds
        cases = (f"WHEN {low * scale} <= {value} < {high * scale} THEN {value} / {scale / 1000}" for scale in scales)
        number = f"CASE {' '.join(cases)} END".replace("e+", "e")
    else:
        scaled_value = f"{value} * {MILLISECONDS_BY_UNIT[unit]}.0"
        number = f"CASE WHEN abs({scaled_value}) < 1e15 THEN {scaled_value} END"
    text = f"replace(left({value}, 11), ' ', 'T') + replace(replace(substring({value}, 11), ' ', ''), 'UTC', 'Z')"
    is_local_text = f"{value} =~ '{LOCAL_TIME_PATTERN}'"
    return f"""CASE WHEN {value} IS NULL THEN null WHEN {value} IS :: ZONED DATETIME THEN {value}.epochMillis
        WHEN {value} IS :: INTEGER | FLOAT THEN toInteger(round({number}))
        WHEN {value} IS :: LOCAL DATETIME THEN datetime({{datetime: {value}, timezone: 'UTC'}}).epochMillis
        WHEN {value} IS :: DATE THEN datetime({{date: {value}, timezone: 'UTC'}}).epochMillis
        WHEN {is_local_text} THEN datetime({{datetime: localdatetime({text}), timezone: 'UTC'}}).epochMillis
        WHEN size(toStringOrNull({value})) > 16 AND {value} =~ '{LOCAL_TIME_PATTERN}{TIME_ZONE_PATTERN}'
            THEN datetime({text}).epochMillis END"""


def _build_label_case(value_by_label: Mapping[str, str]) -> str:
    cases = " ".join(f"WHEN n:{quote_identifier(label)} THEN {value}" for label, value in value_by_label.items())
    return f"CASE {cases} WHEN n IS NOT NULL THEN '' END"


def _count_matches(database: Database, patterns: Iterable[str]) -> int:
    return sum(database.query(f"MATCH {pattern} RETURN count(n)")[0][0] for pattern in patterns)
