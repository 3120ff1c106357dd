"""Settings of the Neo4j server, of an existing graph in it, and of the snapshot that is read from it."""

from dataclasses import dataclass, fields
from datetime import datetime
from typing import Literal
from urllib.parse import urlsplit

from graphsage_dist.config.fields import declare_setting
from graphsage_dist.config.given_keys import Section
from graphsage_dist.config.validation import check_settings
from graphsage_dist.errors import InputError
from graphsage_dist.utils.time import parse_datetime


@dataclass(frozen=True)
class Neo4jConfig(Section):
    """The `neo4j.*` settings: how to connect to an external server, or how to size the workspace's local one."""

    uri: str | None = declare_setting(
        None, "Connect to this server, such as neo4j://host:7687. By default the workspace runs a local server."
    )
    user: str = declare_setting("neo4j", "Log in to the server at neo4j.uri as this user.")
    password_env: str = declare_setting(
        "NEO4J_PASSWORD", "Read the password of neo4j.user from this environment variable."
    )
    password_file: str | None = declare_setting(
        None, "Read the password from this file instead of the environment variable."
    )
    database: str = declare_setting("neo4j", "Use this database on the server at neo4j.uri.")
    heap_gb: int = declare_setting(3, "Limit the Java heap of the local server to this many GiB.", at_least=1)
    page_cache_gb: int = declare_setting(4, "Limit the page cache of the local server to this many GiB.", at_least=1)

    def __post_init__(self) -> None:
        check_settings(self, "neo4j.")
        if self.uri is None:
            return
        if "@" in self.uri:
            # The message omits the value, which may contain a password.
            raise InputError("neo4j.uri must contain no user or password. Use neo4j.user and neo4j.password_env.")
        if not urlsplit(self.uri).scheme.startswith(("bolt", "neo4j")):
            raise InputError(f"neo4j.uri must start with neo4j:// or bolt://, but it is {self.uri!r}.")


@dataclass(frozen=True)
class Properties:
    """The names of the properties that hold a transaction's amount and timestamp in an existing graph."""

    amount: str | None = declare_setting(
        None, "Read the amount from this property. null means that there is no amount."
    )
    timestamp: str | None = declare_setting(
        None, "Read the timestamp from this property. null means that there is none."
    )


@dataclass(frozen=True)
class PaymentNode(Properties):
    """How an existing graph stores a payment as a node, with one relationship to each of its two parties."""

    sender: str = declare_setting("", "Follow this relationship type between a payment and its sender.")
    receiver: str = declare_setting(
        "",
        "Follow this relationship type between a payment and its receiver. "
        "If it equals `sender`, the receiver is the node to which the payment points.",
    )


@dataclass(frozen=True)
class GraphConfig(Section):
    """The `graph.*` settings: the schema of a graph that is already in Neo4j.

    If `nodes` is empty, the graph is the one that `ingest` wrote.
    """

    nodes: dict[str, str] = declare_setting(
        {}, "Read an existing graph: map each node label to its id property, as in graph.nodes.LABEL=PROPERTY."
    )
    relationships: dict[str, Properties] = declare_setting(
        {}, "Read these relationship types as transactions. Each names its `amount` and `timestamp` properties."
    )
    payment_nodes: dict[str, PaymentNode] = declare_setting(
        {},
        "Read nodes with these labels as transactions. Each names its `amount` and `timestamp` properties, "
        "and its `sender` and `receiver` relationship types.",
    )
    time_unit: Literal["auto", "days", "hours", "seconds", "milliseconds"] = declare_setting(
        "auto", "Read numeric timestamps as days, hours, seconds or milliseconds since 1970. auto goes by magnitude."
    )
    skip_unreadable: bool = declare_setting(
        False, "Skip and count nodes and transactions without a readable id, amount or timestamp."
    )
    label_properties: tuple[str, ...] = declare_setting(
        (), "Treat these properties as labels, which never become features."
    )
    embedding: str = declare_setting(
        "embedding", "Write embeddings to this property, and the run's name to this name plus _version."
    )
    embedding_label: str = declare_setting("Embedded", "Add this label to each node that has an embedding.")
    index: str = declare_setting("embedding", "Give the vector index this name.")

    def __post_init__(self) -> None:
        check_settings(self, "graph.")
        if self.nodes:
            self._check_transaction_mappings()
            self._check_names()
        else:
            self._check_all_default()

    def _check_all_default(self) -> None:
        for setting_field in fields(self):
            value = getattr(self, setting_field.name)
            if value not in (setting_field.default, {}):
                raise InputError(
                    f"graph.{setting_field.name}={value!r} describes an existing graph, but graph.nodes is empty. "
                    "Add graph.nodes.LABEL=ID_PROPERTY."
                )

    def _check_transaction_mappings(self) -> None:
        if not self.relationships and not self.payment_nodes:
            raise InputError(
                f"graph.nodes has the labels {list(self.nodes)}, but no transactions are mapped. "
                "Set graph.relationships or graph.payment_nodes, which `inspect` proposes."
            )
        for label, payment_node in self.payment_nodes.items():
            if not (payment_node.sender and payment_node.receiver):
                raise InputError(
                    f"graph.payment_nodes.{label} has sender={payment_node.sender!r} and "
                    f"receiver={payment_node.receiver!r}. Set each to a relationship type."
                )

    def _check_names(self) -> None:
        labels = [*self.nodes, *self.payment_nodes, self.embedding_label]
        for label in labels:
            if labels.count(label) > 1:
                raise InputError(
                    "graph.nodes, graph.payment_nodes and graph.embedding_label must name different labels, "
                    f"but {label!r} is in more than one of them."
                )
        names_by_setting = {
            "nodes": [*self.nodes, *self.nodes.values()],
            "payment_nodes": list(self.payment_nodes),
            "relationships": list(self.relationships),
            "embedding": [self.embedding],
            "embedding_label": [self.embedding_label],
            "index": [self.index],
        }
        for setting_name, names in names_by_setting.items():
            if "" in names:
                raise InputError(f"graph.{setting_name} has an empty name. Give a name of at least one character.")


@dataclass(frozen=True)
class SnapshotConfig(Section):
    """The `snapshot.*` settings: which transactions, and which of their properties, a snapshot contains."""

    start: str | None = declare_setting(
        None, "Read transactions from this ISO date or time on. It is UTC unless it has an offset."
    )
    end: str | None = declare_setting(None, "Read only transactions before this ISO date or time.")
    columns: tuple[str, ...] = declare_setting(
        (), "Read these transaction properties in addition to labels and features.transactions."
    )

    def __post_init__(self) -> None:
        check_settings(self, "snapshot.")
        start, end = self.window
        if start and end and start >= end:
            raise InputError(f"snapshot.start ({self.start}) must be before snapshot.end ({self.end}).")

    @property
    def window(self) -> tuple[datetime | None, datetime | None]:
        """Return the inclusive start and the exclusive end. None means that there is no limit."""
        return parse_datetime("snapshot.start", self.start), parse_datetime("snapshot.end", self.end)
