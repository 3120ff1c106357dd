"""Time conventional use of the Neo4j driver: writes of 10,000 maps, one record read per payment, and a default index.

The script uses one connection to an empty database, in an environment without the driver's Rust extension.
"""

import argparse
import json
import time
from pathlib import Path

import neo4j
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

BATCH_SIZE = 10_000
CLUSTER_COUNT = 200  # of the random vectors that stand in for embeddings
DIMENSIONS = 32
PHASES = ("first_load", "snapshot", "publish", "append")
CREATE_PAYMENT = """MATCH (s:Entity {id: row.source}), (t:Entity {id: row.target})
CREATE (s)-[:PAID {amount: row.amount, timestamp: row.timestamp}]->(t)"""
SET_EMBEDDING = """MATCH (n:Entity {id: row.id}) SET n.embedding_version = 'first'
WITH n, row CALL db.create.setNodeVectorProperty(n, 'embedding', row.vector)"""
CREATE_INDEX = """CREATE VECTOR INDEX embedding FOR (n:Entity) ON n.embedding
OPTIONS {indexConfig: {`vector.dimensions`: 32, `vector.similarity_function`: 'cosine'}}"""


def write_rows(session: neo4j.Session, table: pa.Table, statement: str) -> None:
    """Run a Cypher statement for each `row` of `table`, in batches."""
    for start in range(0, len(table), BATCH_SIZE):
        session.run(f"UNWIND $rows AS row {statement}", rows=table.slice(start, BATCH_SIZE).to_pylist()).consume()


def run_benchmark(session: neo4j.Session, payments_path: Path) -> dict[str, float]:
    """Return the seconds of each of the PHASES."""
    payments = pq.read_table(payments_path)
    payments = payments.drop("timestamp").append_column("timestamp", payments["timestamp"].cast(pa.int64()))
    nodes = pa.table({"id": pa.chunked_array([*payments["source"].chunks, *payments["target"].chunks]).unique()})
    rng = np.random.default_rng(1)
    centers = rng.normal(size=(CLUSTER_COUNT, DIMENSIONS))
    vectors = rng.normal(centers[np.arange(len(nodes)) % CLUSTER_COUNT], 0.9)
    embeddings = nodes.append_column("vector", pa.FixedSizeListArray.from_arrays(vectors.ravel(), DIMENSIONS))
    session.run("CREATE CONSTRAINT FOR (n:Entity) REQUIRE n.id IS UNIQUE").consume()

    phase_boundaries = [time.perf_counter()]
    write_rows(session, nodes, "MERGE (:Entity {id: row.id})")
    write_rows(session, payments, CREATE_PAYMENT)
    phase_boundaries.append(time.perf_counter())

    for _ in session.run("MATCH (s)-[r:PAID]->(t) RETURN s.id, t.id, r.amount, r.timestamp"):
        pass
    phase_boundaries.append(time.perf_counter())

    write_rows(session, embeddings, SET_EMBEDDING)
    session.run(CREATE_INDEX).consume()
    session.run("CALL db.awaitIndexes(86400)").consume()
    phase_boundaries.append(time.perf_counter())

    write_rows(session, payments.slice(0, len(payments) // 10), CREATE_PAYMENT)
    phase_boundaries.append(time.perf_counter())
    return dict(zip(PHASES, np.diff(phase_boundaries).round(1).tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("uri", help="Connect to the Neo4j server at this URI.")
    parser.add_argument("password_file", type=Path, help="Read the password of the user neo4j from this file.")
    parser.add_argument("payments", type=Path, help="Load this Parquet file of payments.")
    options = parser.parse_args()
    auth = "neo4j", options.password_file.read_text()
    with neo4j.GraphDatabase.driver(options.uri, auth=auth, telemetry_disabled=True) as driver:
        print(json.dumps(run_benchmark(driver.session(), options.payments)))


if __name__ == "__main__":
    main()
