"""Connect to the workspace's local Neo4j server, or to the external server at `neo4j.uri`."""

import base64
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import neo4j
from neo4j.exceptions import AuthError, ClientError, ConfigurationError, DriverError, IncompleteCommit, Neo4jError

from graphsage_dist.config import Neo4jConfig
from graphsage_dist.database.server.process import LocalServer
from graphsage_dist.errors import Failure, InputError
from graphsage_dist.utils.system import describe_full_disk
from graphsage_dist.workspace.layout import Workspace

BOOKMARK_PATTERN = rb"\x91\xcc\x10(.{16})([\x00-\x7f]|\xc9.{2}|\xca.{4}|\xcb.{8})\x90"  # PackStream: [uuid, int], []
QueryFunction = Callable[..., list[neo4j.Record]]  # takes Cypher text and its parameters, and returns all records


class Commit(NamedTuple):
    """A point in a database's history. Consecutive commits have consecutive numbers."""

    database_id: str
    number: int


def quote_identifier(name: str) -> str:
    """Return a label, relationship type or property name as a Cypher identifier.

    Cypher expands \\u escapes before it parses, so backslashes are escaped too: \\u0060 would end the identifier.
    """
    return "`" + name.replace("\\", "\\u005C").replace("`", "``") + "`"


class Database:
    """A connection to one Neo4j database, which threads may share."""

    def __init__(self, driver: neo4j.Driver, name: str) -> None:
        self.name = name
        self.commit_count = 0  # the number of this object's transactions that changed the database
        self._driver = driver
        self._commit_count_lock = threading.Lock()
        self._query_counts: Counter[str] = Counter()

    def read_last_commit(self, **session_options: Any) -> Commit | None:
        """Return the latest commit by any client, or None if the server's bookmark has an unknown format.

        Neo4j Community exposes the commit number only in its bookmarks.
        """

        def read_store_id(transaction: neo4j.ManagedTransaction) -> str:
            transaction.run("MATCH (n) RETURN count(n)").consume()
            return transaction.run("CALL db.info() YIELD id, creationDate RETURN id + creationDate").value()[0]

        with self._driver.session(database=self.name, **session_options) as session:
            store_id = session.execute_write(read_store_id)
            bookmark = "".join(session.last_bookmarks().raw_values)
        return _parse_bookmark(bookmark, store_id)

    def read_version(self) -> tuple[str, str]:
        """Return the server's version and edition, such as ("5.26.30", "community")."""
        version, edition = self.query("CALL dbms.components() YIELD versions, edition RETURN versions[0], edition")[0]
        return version, edition

    def query(self, text: str, /, **parameters: Any) -> list[neo4j.Record]:
        """Run the Cypher `text` in its own transaction, and return all records."""
        return self.run_transaction(lambda query: query(text, **parameters))

    def run_transaction[T](self, work: Callable[[QueryFunction], T]) -> T:
        """Run `work` atomically. It is retried after a deadlock or a lost connection, so it must be idempotent."""

        def run_attempt(transaction: neo4j.ManagedTransaction) -> tuple[T, bool]:
            update_flags = []

            def run_query(text: str, /, **parameters: Any) -> list[neo4j.Record]:
                records, summary, _ = transaction.run(self._add_replan_option(text), parameters).to_eager_result()
                update_flags.append(summary.counters.contains_updates)
                return records

            return work(run_query), any(update_flags)

        with self.open_session() as session:
            try:
                result, has_updates = session.execute_write(run_attempt)
            except IncompleteCommit:  # the driver does not retry this, since the commit may have succeeded
                result, has_updates = session.execute_write(run_attempt)
        if has_updates:
            with self._commit_count_lock:
                self.commit_count += 1
        return result

    def open_session(self, **options: Any) -> neo4j.Session:
        """Return a driver session that sees the commits of this connection's earlier sessions."""
        bookmark_manager = self._driver.execute_query_bookmark_manager
        return self._driver.session(database=self.name, bookmark_manager=bookmark_manager, **options)

    def _add_replan_option(self, text: str) -> str:
        """Make Neo4j replan a lookup by internal id on its first, second, fourth, eighth … use.

        A plan cached while the graph was tiny scans the whole graph for each id. Replanning every use would be slow.
        """
        self._query_counts[text] += 1
        is_power_of_two = self._query_counts[text].bit_count() == 1
        return f"CYPHER replan=force {text}" if "WHERE id(" in text and is_power_of_two else text


def _parse_bookmark(bookmark: str, store_id: str) -> Commit | None:
    base64_match = re.fullmatch(r"FB:([\w+/]+=*)", bookmark)
    if not base64_match:
        return None
    fields_match = re.fullmatch(BOOKMARK_PATTERN, base64.b64decode(base64_match[1]), re.DOTALL)
    if not fields_match:
        return None
    uuid, number_bytes = fields_match.groups()
    if len(number_bytes) > 1:  # an integer above 127 starts with a size marker
        number_bytes = number_bytes[1:]
    return Commit(uuid.hex() + store_id, int.from_bytes(number_bytes))


@contextmanager
def open_database(config: Neo4jConfig, workspace: Workspace, create: bool = False) -> Iterator[Database]:
    """Yield a connection to `neo4j.uri`, or else to the workspace's server, which runs during the block.

    With `create`, a workspace without a database gets an empty one. Driver errors are raised as `Failure`.
    """
    with ExitStack() as stack:
        if config.uri:
            uri = config.uri
            user, password = config.user, _read_password(config)
            database_name = config.database
            password_location = config.password_file or f"${config.password_env}"
        else:
            server = LocalServer(workspace.neo4j, config)
            if not (server.exists or create):
                raise InputError(f"{workspace.root} has no database. Run `ingest`, or set workspace=DIR or neo4j.uri.")
            uri = stack.enter_context(server.ensure_running())
            user, password = "neo4j", server.password_file.read_text()
            database_name = "neo4j"
            password_location = str(server.password_file)
        try:
            driver = neo4j.GraphDatabase.driver(
                uri, auth=(user, password), telemetry_disabled=True, notifications_min_severity="OFF"
            )
            database = Database(stack.enter_context(driver), database_name)
            with database.open_session() as session:
                session.run("RETURN 1").consume()
        except AuthError:
            raise InputError(
                f"Neo4j at {uri} refused user {user!r} with the password in {password_location}."
            ) from None
        except ClientError as error:
            raise InputError(f"Neo4j at {uri} cannot open neo4j.database={database_name}: {error.message}") from None
        except (DriverError, ConfigurationError, ValueError) as error:
            raise InputError(f"Cannot reach Neo4j at {uri}: {str(error).splitlines()[0]} Check neo4j.uri.") from None
        try:
            yield database
        except (Neo4jError, DriverError) as error:
            local_directory = None if config.uri else workspace.neo4j
            raise Failure(f"Neo4j at {uri} failed: {_describe_failure(error, local_directory)}") from error


def _describe_failure(error: Neo4jError | DriverError, local_directory: Path | None) -> str:
    """Return the cause of `error` and any advice. `local_directory` is None for an external server."""
    advice = describe_full_disk(local_directory) if local_directory else None
    if isinstance(error, DriverError):
        cause = "the connection was lost"
        if not advice:
            advice = "The same command resumes." if local_directory else "When it is back, the same command resumes."
    else:
        cause = str(getattr(error, "message", None) or error).rstrip(".")
    return f"{cause}. {advice}" if advice else f"{cause}."


def _read_password(config: Neo4jConfig) -> str:
    if config.password_file:
        try:
            return Path(config.password_file).expanduser().read_text("utf-8-sig").rstrip("\r\n")
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot read neo4j.password_file: {getattr(error, 'strerror', 'not UTF-8')}.") from None
    if config.password_env not in os.environ:
        # A non-default `password_env` is not printed, because the user may have set it to the password by mistake.
        is_default = config.password_env == Neo4jConfig.password_env
        variable = config.password_env if is_default else "that neo4j.password_env names"
        raise InputError(f"neo4j.uri needs a password. Set the variable {variable}, or neo4j.password_file.")
    return os.environ[config.password_env]
