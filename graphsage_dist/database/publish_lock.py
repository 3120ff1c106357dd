"""A lock in Neo4j, so that one publish runs at a time, from any machine. It writes nothing.

A client opens a transaction tagged "publish", and holds the lock if the server lists no other with that tag. Neo4j ends
a transaction when its connection closes, but a crashed machine leaves it open. So the holder repeats a read in its
transaction as a heartbeat, and a waiting client terminates a transaction whose page hit count has stopped rising.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from neo4j.exceptions import DriverError, Neo4jError

from graphsage_dist.database.connection import Database
from graphsage_dist.errors import Failure
from graphsage_dist.utils.logging import log

HEARTBEAT_INTERVAL_SECONDS = 3.0
HEARTBEAT_TIMEOUT_SECONDS = 120.0
LIST_COMPETITORS = """SHOW TRANSACTIONS YIELD transactionId, metaData, status, pageHits
WHERE metaData.graphsage = 'publish' AND coalesce(metaData.database, $database) = $database AND status = 'Running'
    AND coalesce(metaData.token, '') <> $token RETURN transactionId, pageHits"""


@contextmanager
def hold_publish_lock(database: Database) -> Iterator[Callable[[], None]]:
    """Wait for the lock, hold it during the block, and yield a function that raises Failure once it is lost."""
    tags = {"database": database.name, "token": secrets.token_hex(8)}
    transaction_mutex = threading.Lock()
    first_seen_times: dict[tuple[str, int], float] = {}  # by transaction id and count of page hits

    def send_heartbeat() -> None:
        try:
            with transaction_mutex:
                transaction.run("MATCH (n) RETURN keys(n) LIMIT 1").consume()
        except (DriverError, Neo4jError) as error:
            raise Failure("The publish lost its lock, as when Neo4j restarts. The same command resumes.") from error

    with database.open_session() as session:
        while True:
            transaction = session.begin_transaction({"graphsage": "publish", **tags}, timeout=0)
            send_heartbeat()
            competitors = database.query(LIST_COMPETITORS, **tags)
            if not competitors:
                break
            transaction.close()
            if not first_seen_times:
                log.info("  waiting for another publish to this database")
            for transaction_id, page_hits in competitors:
                last_heartbeat_time = first_seen_times.setdefault((transaction_id, page_hits), time.monotonic())
                if time.monotonic() - last_heartbeat_time > HEARTBEAT_TIMEOUT_SECONDS:
                    database.query("TERMINATE TRANSACTIONS $rival", rival=transaction_id)
            time.sleep(secrets.SystemRandom().uniform(0.2, 1))  # jitter, so that two clients do not keep colliding
        with _run_heartbeat_thread(send_heartbeat):
            yield send_heartbeat


@contextmanager
def _run_heartbeat_thread(send_heartbeat: Callable[[], None]) -> Iterator[None]:
    stop_event = threading.Event()

    def send_heartbeats() -> None:
        with suppress(Failure):  # the main thread gets the same error at its next check
            while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
                send_heartbeat()

    thread = threading.Thread(target=send_heartbeats, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
