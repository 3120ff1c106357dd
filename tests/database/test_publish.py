"""Publishing embeddings to Neo4j."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from graphsage_dist import pipeline
from graphsage_dist.database.write import embeddings as publish
from graphsage_dist.database.write.scores import write_scores
from graphsage_dist.embeddings.table import Embeddings
from graphsage_dist.errors import Failure, InputError

IDS = [str(number) for number in range(60)]
SEARCH_QUERY = """MATCH (a:Entity {id: '0'}) CALL db.index.vector.queryNodes('embedding', 60, a.embedding) YIELD node
RETURN node.id LIMIT 11"""


@pytest.fixture
def run_factory(config, database):
    database.query("UNWIND $ids AS id CREATE (:Entity {id: id, type: 'account'})", ids=IDS[::-1])

    def write_run(name, ids=IDS, transform=lambda vectors: vectors):
        vectors = np.random.default_rng(list(name.encode())).normal(size=(len(ids), 32)).astype(np.float32)
        embeddings = Embeddings(
            pa.table({"id": ids, "type": ["account"] * len(ids)}),
            transform(vectors / np.linalg.norm(vectors, axis=1)[:, None]),
        )
        embeddings.write(Path(config.workspace, "runs", name, "embeddings.parquet"))
        return replace(config, run=name), dict(zip(ids, embeddings.vectors.tolist(), strict=True))

    return write_run


def read_stored_vectors(database, name):
    return dict(map(tuple, database.query("MATCH (n:Entity {embedding_version: $v}) RETURN n.id, n.embedding", v=name)))


def test_publish_writes_each_nodes_vector_and_can_restore_an_earlier_run(run_factory, database):
    (first, first_vectors), (second, second_vectors) = run_factory("first"), run_factory("second", IDS[:50])
    for config, vectors in ((first, first_vectors), (second, second_vectors), (first, first_vectors)):
        assert pipeline.publish(config)["published"] == len(vectors)
        assert read_stored_vectors(database, config.run) == vectors
        assert database.query("MATCH (n:Entity) RETURN count(n.embedding)")[0][0] == len(vectors)
        assert [[node.id] for node in pipeline.similar(config, "0")] == pipeline.cypher(config, SEARCH_QUERY).rows[1:]


def test_interrupted_publish_is_reported_disables_search_and_resumes(run_factory, database, monkeypatch, caplog):
    (first, _), (second, vectors) = run_factory("first"), run_factory("second")
    pipeline.publish(first)
    neighbors_before = pipeline.similar(first, "0")
    write_vectors = publish.EmbeddingPublisher._write_vectors
    batch_sizes = []

    def fail_on_sixth_batch(publication, rows):
        batch_sizes.append(len(rows))
        if len(batch_sizes) == 6:
            raise Failure("stopped")
        return write_vectors(publication, rows)

    monkeypatch.setattr(publish, "VECTOR_ELEMENTS_PER_BATCH", 320)
    monkeypatch.setattr(publish.EmbeddingPublisher, "_write_vectors", fail_on_sixth_batch)
    with pytest.raises(Failure, match="stopped"):
        pipeline.publish(second)
    assert (len(read_stored_vectors(database, "first")), len(read_stored_vectors(database, "second"))) == (10, 50)
    assert pipeline.similar(replace(second, run="latest"), "0") == neighbors_before
    assert "interrupted" in caplog.text
    with pytest.raises(InputError, match="publish is unfinished"):
        pipeline.cypher(second, SEARCH_QUERY)

    pipeline.publish(second)
    assert sum(batch_sizes[6:]) == 10
    assert read_stored_vectors(database, "second") == vectors
    assert [[node.id] for node in pipeline.similar(second, "0")] == pipeline.cypher(second, SEARCH_QUERY).rows[1:]


@pytest.mark.parametrize(
    "transform",
    [lambda vectors: np.where(vectors == vectors[3, 3], np.nan, vectors), lambda vectors: vectors[[0] * len(vectors)]],
    ids=["NaN", "collapse"],
)
def test_nan_or_collapsed_vectors_are_not_published(run_factory, database, transform):
    with pytest.raises(Failure, match="cannot be published"):
        pipeline.publish(run_factory("broken", transform=transform)[0])
    assert not read_stored_vectors(database, "broken")


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("CREATE VECTOR INDEX embedding FOR (n:Chunk) ON n.vector", "index of its own"),
        ("MATCH (n:Entity {id: '7'}) SET n.embedding = [1.0]", "Rename that property"),
        ("MATCH (n:Entity) SET n.type = 'other'", "No node of run"),
    ],
)
def test_publish_writes_nothing_on_a_name_conflict_or_without_matching_nodes(run_factory, database, setup, message):
    config, _ = run_factory("first")
    database.query(setup)
    with pytest.raises(InputError, match=message):
        pipeline.publish(config)
    assert not read_stored_vectors(database, "first")


def test_lookup_of_an_id_shared_by_two_types_requires_the_type():
    embeddings = Embeddings(pa.table({"id": ["5", "5", "6"], "type": ["a", "b", "b"]}), np.eye(3, dtype=np.float32))
    with pytest.raises(InputError, match="type=NAME"):
        embeddings.find_row("5", None)
    assert embeddings.find_nearest(embeddings.find_row("5", "b"), 10, among="b") == [("6", "b", 0)]


def test_rollback_removes_the_withdrawn_versions_drift_scores_and_no_other_property(run_factory, database):
    (first, _), (second, _) = run_factory("first", IDS[:50]), run_factory("second")
    pipeline.publish(second)
    database.query("MATCH (n:Entity) SET n:account, n.credit_score = 700, n.credit_shift = 1")
    scores = pa.table({"id": IDS, "type": ["account"] * 60, "score": [3.5] * 60, "shift": [0.25] * 60})
    for prefix in ("drift", "weekly move"):
        write_scores(database, scores, {f"{prefix}_{name}": name for name in ("score", "shift")}, "second")
    write_scores(database, scores, {"fraud_score": "score"}, "study")

    def count_properties():
        return dict(map(tuple, database.query("MATCH (n:Entity) UNWIND keys(n) AS key RETURN key, count(*)")))

    counts = count_properties()
    assert counts["drift_score"] == counts["weekly move_shift_version"] == 60
    pipeline.publish(second)
    assert count_properties() == counts
    pipeline.publish(first)
    unchanged = ("id", "type", "credit_score", "credit_shift", "fraud_score", "fraud_score_version")
    assert count_properties() == dict.fromkeys(unchanged, 60) | {"embedding": 50, "embedding_version": 50}
