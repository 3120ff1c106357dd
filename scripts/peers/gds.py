"""Time GraphSAGE in Neo4j Graph Data Science (GDS) on a loaded workspace, until the embeddings are node properties.

GDS's defaults make about ten weight updates and learn nothing, so this script makes 600, of about 4,096 nodes each.
It builds no vector index.
"""

import argparse
import json
import time
from pathlib import Path

from graphsage_dist.config import Neo4jConfig
from graphsage_dist.database.connection import open_database
from graphsage_dist.database.server import process as server
from graphsage_dist.workspace.layout import Workspace

FEATURES_QUERY = """MATCH (n:Entity)
CALL (n) { MATCH (n)-[r]->() RETURN count(r) AS payments, sum(abs(r.amount)) AS paid }
CALL (n) { MATCH (n)<-[r]-() RETURN count(r) AS receipts, sum(abs(r.amount)) AS received }
SET n.totals = [value IN [payments, paid, receipts, received] | log(1 + value) / 4]"""
QUERY_BY_STEP = {
    "features": FEATURES_QUERY,
    "project": "CALL gds.graph.project('bank', {Entity: {properties: 'totals'}}, {PAID: {orientation: 'UNDIRECTED'}})",
    "train": """MATCH (n:Entity) WITH count(n) AS nodes CALL gds.beta.graphSage.train('bank', {
        modelName: 'sage', featureProperties: ['totals'], embeddingDimension: 32, sampleSizes: [20, 10],
        activationFunction: 'relu', negativeSampleWeight: 1, learningRate: 0.01, epochs: 60, maxIterations: 10,
        tolerance: 0.0, batchSize: 512, batchSamplingRatio: 4096.0 / (nodes + 1), concurrency: 2})
        YIELD trainMillis RETURN trainMillis""",
    "write": "CALL gds.beta.graphSage.write('bank', {modelName: 'sage', writeProperty: 'embedding', concurrency: 2})",
}


def install_gds(jars_directory: Path, workspace: Workspace) -> None:
    """Make this process start Neo4j from `jars_directory`, with the GDS plugin and the settings that it needs."""
    plugins_directory = workspace.neo4j / "plugins"
    plugins_directory.mkdir()
    for jar in jars_directory.glob("*-2.13.*.jar"):  # the GDS version in scripts/peers/install
        (plugins_directory / jar.name).symlink_to(jar)
    server.fetch_jars = lambda *_, **__: jars_directory
    server.SETTINGS["dbms.security.procedures.unrestricted"] = "gds.*"
    server.WARM_UP_JVM_OPTIONS = ("--add-opens=java.base/java.lang=ALL-UNNAMED",)  # type: ignore[assignment]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jars", type=Path, help="Use the Neo4j and GDS jars in this directory.")
    parser.add_argument("workspace", help="Train on the graph in this workspace.")
    options = parser.parse_args()
    workspace = Workspace(options.workspace)
    install_gds(options.jars.resolve(), workspace)
    seconds_by_step = {}
    with open_database(Neo4jConfig(heap_gb=10), workspace) as database:
        for step, query in QUERY_BY_STEP.items():
            start_time = time.perf_counter()
            database.query(query)
            seconds_by_step[step] = round(time.perf_counter() - start_time, 1)
    print(json.dumps(seconds_by_step))


if __name__ == "__main__":
    main()
