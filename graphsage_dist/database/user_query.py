"""Run a Cypher query that the user wrote, and convert its result to JSON types."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from neo4j.exceptions import ClientError
from neo4j.graph import Entity, Path

from graphsage_dist.database.connection import Database
from graphsage_dist.errors import InputError
from graphsage_dist.utils.logging import log

UNKNOWN_NAME_STATUSES = ("01N50", "01N51")  # GQL statuses for an unknown label and relationship type


class QueryResult(NamedTuple):
    """A table of results. Each row has one value for each of the `columns`."""

    columns: list[str]
    rows: list[list[Any]]


def run_cypher(database: Database, text: str, parameters: Mapping[str, Any]) -> QueryResult:
    """Run `text` in an auto-commit transaction, so `CALL … IN TRANSACTIONS` works and a write is never retried."""
    try:
        with _filter_driver_notifications(), database.open_session(notifications_min_severity="WARNING") as session:
            result = session.run(text, dict(parameters))
            columns = list(result.keys())
            rows = [[_to_json_value(value) for value in record] for record in result]
            for status in result.consume().gql_status_objects:
                if status.gql_status in UNKNOWN_NAME_STATUSES:
                    log.warning("%s", status.status_description.removeprefix("warn: "))
            return QueryResult(columns, rows)
    except ClientError as error:
        message = str(error.message)
        if "no such vector schema index" in message:
            message = "There is no vector index: nothing is published, or a publish is unfinished. Run `publish`."
        elif "ParameterMissing" in str(error.code):
            message += ". Pass each as params.NAME=VALUE."
        raise InputError(message) from None


@contextmanager
def _filter_driver_notifications() -> Iterator[None]:
    """Suppress the driver's logging of query notifications in this thread. `run_cypher` logs the useful ones itself."""
    logger = logging.getLogger("neo4j.notifications")
    thread_id = threading.get_ident()

    def is_from_other_thread(_: logging.LogRecord) -> bool:
        return threading.get_ident() != thread_id

    logger.addFilter(is_from_other_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_from_other_thread)


def _to_json_value(value: Any) -> Any:
    """Convert a node or relationship to a dict of its properties, a path to a list of those, and a time to ISO text."""
    if isinstance(value, Path):
        steps = zip(value.relationships, value.nodes[1:], strict=True)
        return _to_json_value([value.start_node, *(item for step in steps for item in step)])
    if isinstance(value, Entity | dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_to_json_value(item) for item in value]
    if hasattr(value, "iso_format"):
        return value.iso_format().replace(".000000000", "").replace("+00:00", "Z")
    return value if value is None or isinstance(value, str | int | float) else str(value)
