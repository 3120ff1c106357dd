"""The read cache, through which a snapshot reads only what is new."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from graphsage_dist.loaders.table import Table

from graphsage_dist import pipeline
from graphsage_dist.config import Config, FeaturesConfig
from graphsage_dist.database.read import graph_reader, scan
from graphsage_dist.embeddings.table import Embeddings
from graphsage_dist.graph.snapshot import Snapshot


@pytest.fixture(scope="module")
def dedicated_server(tmp_path_factory):
    """A config for a new server, whose internal ids have none of the gaps that other tests leave."""
    config = Config(workspace=str(tmp_path_factory.mktemp("mirror")), features=FeaturesConfig(sketch_rounds=1))
    details = pipeline.start_database(config)
    yield replace(config, neo4j=replace(config.neo4j, uri=details["uri"], password_file=details["password_file"]))
    pipeline.stop_database(config)


def test_snapshot_reads_only_new_rows_unless_another_client_has_written(
    dedicated_server, bank_transactions, tmp_path, monkeypatch
):
    config = dedicated_server
    read_chunk = graph_reader.read_transaction_chunk
    row_counts = []
    monkeypatch.setattr(scan, "IDS_PER_CHUNK", 200)

    def read_and_count(*arguments):
        table, row_count = read_chunk(*arguments)
        row_counts.append(row_count)
        return table, row_count

    def ingest_rows(rows, **options):
        pq.write_table(rows, tmp_path / "rows.parquet")
        pipeline.ingest(config, Table(str(tmp_path / "rows.parquet"), **options))

    def count_rows_read():
        """The snapshot must equal that of a workspace which has read nothing before."""
        row_counts.clear()
        summary = pipeline.snapshot(config)
        row_count = sum(row_counts)
        assert summary == pipeline.snapshot(
            replace(config, workspace=str(tmp_path / f"new-{len(list(tmp_path.iterdir()))}"))
        )
        return row_count

    monkeypatch.setattr(graph_reader, "read_transaction_chunk", read_and_count)
    ingest_rows(bank_transactions[:6000])
    assert count_rows_read() == 6000

    nodes = Snapshot(Path(config.workspace, "snapshots/latest")).read_nodes("core", ["id", "type"])
    vectors = np.random.default_rng(0).normal(size=(len(nodes), 8)).astype(np.float32)
    Embeddings(nodes, vectors).write(Path(config.workspace, "runs/first/embeddings.parquet"))
    pipeline.publish(replace(config, run="first"))
    ingest_rows(bank_transactions[:6000])
    ingest_rows(bank_transactions[6000:6500])
    assert 500 <= count_rows_read() < 1500

    pq.write_table(nodes.append_column("channel", pa.repeat("branch", len(nodes))), tmp_path / "nodes.parquet")
    ingest_rows(bank_transactions[6000:6500], nodes=str(tmp_path / "nodes.parquet"))
    assert count_rows_read() < 1000
    assert Snapshot(Path(config.workspace, "snapshots/latest")).manifest["attributes"] == ["channel"]

    pipeline.cypher(config, "MATCH ()-[r]->() WITH r ORDER BY id(r) LIMIT 1 SET r.amount = 123456.0")
    ingest_rows(bank_transactions[6500:6600])
    assert count_rows_read() == 6600
