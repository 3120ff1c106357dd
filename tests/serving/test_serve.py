"""The HTTP API, mostly as a real server process on a real Neo4j."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import requests
from card_data import (
    FAST_FRAUD_CONFIG,
    build_fast_config,
    create_experiment,
    generate_card_payments,
    replace_column,
    run_experiment,
)
from conftest import (
    CLI_EXECUTABLE,
    DAY_MILLISECONDS,
    build_payment_table,
    find_server_process,
    run_cli,
    wait_until,
    write_test_snapshot,
)
from graphsage_dist.loaders.table import Table

from graphsage_dist import pipeline
from graphsage_dist.config import Neo4jConfig
from graphsage_dist.database.read.neighbors import NeighborReader
from graphsage_dist.errors import InputError
from graphsage_dist.graph.schema import Transaction
from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.serving.fraud_scoring import FraudScoringService
from graphsage_dist.serving.request_subgraph import NotFoundError
from graphsage_dist.serving.service import ModelService
from graphsage_dist.workspace.layout import Workspace

TOKEN = "correct horse battery"
AUTHORIZATION_HEADERS = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    """The config, the batch alerts and a client of a server with published embeddings and a fraud study."""
    directory = tmp_path_factory.mktemp("served")
    config = replace(build_fast_config(directory / "workspace"), neo4j=Neo4jConfig(heap_gb=1, page_cache_gb=1))
    pq.write_table(generate_card_payments(), directory / "rows.parquet")
    pipeline.start_database(config)
    try:
        pipeline.run(config, Table(directory / "rows.parquet"))
        alerts = pq.read_table(Path(pipeline.fraud(config)["folder"], "alerts.parquet"))
        with start_server_process(config) as address:
            yield config, alerts, ApiClient(address)
    finally:
        pipeline.stop_database(config)


@contextmanager
def start_server_process(config):
    """Yield the address of a `serve` process that requires `TOKEN`."""
    command = [CLI_EXECUTABLE, "serve", f"workspace={config.workspace}", "serve.port=0", "serve.check_seconds=0.1"]
    environment = os.environ | {"GRAPHSAGE_TOKEN": TOKEN}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            matches = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in process.stderr)
            yield next(match[0] for match in matches if match)
        finally:
            process.terminate()


class ApiClient:
    """Sends authorized requests to the server at `address`."""

    def __init__(self, address):
        self.address = address

    def post(self, path, expected_status=200, elements=None, **body):
        response = requests.post(f"{self.address}/{path}", json=elements or body, headers=AUTHORIZATION_HEADERS)
        assert response.status_code == expected_status, response.text
        return response.json()


def to_payment_json(row):
    """Return a row of alerts or of transactions as the `payment` of a request."""
    time = row.get("time", row.get("timestamp"))
    fields = {key: row[key] for key in ("source", "source_type", "target", "target_type", "amount")}
    return fields | {"timestamp": time.isoformat()}


def test_responses_match_batch_results_on_an_unchanged_graph(running_server):
    config, alerts, client = running_server
    for row in alerts.take([0, 1, 50, 500]).to_pylist():
        assert client.post("score", payment=to_payment_json(row))["score"] == pytest.approx(row["score"], rel=1e-3)
    explanation = client.post("explain", payment=to_payment_json(alerts[:1].to_pylist()[0]))
    assert explanation["faithfulness"]["cited"] > 0
    assert client.post("similar", id="c7")["similar"] == [node._asdict() for node in pipeline.similar(config, "c7")]
    [[stored_embedding]] = pipeline.cypher(config, "MATCH (n:Entity {id: 'c7'}) RETURN n.embedding").rows
    assert client.post("embedding", id="c7")["embedding"] == stored_embedding


def test_new_account_gets_the_same_responses_from_neo4j_as_from_request_payments(running_server, tmp_path):
    config, _, client = running_server
    transactions = generate_card_payments().filter(pa.compute.field("source") == "c7").drop_columns("is_fraud")
    transactions = replace_column(transactions, "source", ["c-new"] * len(transactions))
    history = [to_payment_json(row) for row in transactions.to_pylist()]
    payment = history[-1] | {"timestamp": "1970-03-20"}
    assert "no vector" in client.post("embedding", 404, id="c-new", type="c")["error"]
    score_without_history = client.post("score", payment=payment)
    expected_embedding = client.post("embedding", id="c-new", type="c", payments=history)
    expected_score = client.post("score", payment=payment, payments=history)

    pq.write_table(transactions, tmp_path / "new.parquet")
    pipeline.ingest(config, Table(tmp_path / "new.parquet"))
    assert client.post("embedding", id="c-new", type="c") == expected_embedding
    assert client.post("score", payment=payment) == expected_score
    assert expected_score != score_without_history
    assert score_without_history["new"] == ["c-new"]
    assert np.dot(expected_embedding["embedding"], client.post("embedding", id="c7")["embedding"]) > 0.7

    elements = [{"payment": payment | {"source": source}} for source in ("c-new", "c7", "c-typo", "c-new")]
    elements.append({"payment": payment, "payments": []})
    with ThreadPoolExecutor(len(elements)) as pool:
        responses = list(pool.map(lambda element: client.post("score", **element), elements))
    expected_scores = pytest.approx([response["score"] for response in responses], rel=1e-5)
    assert [response["score"] for response in client.post("score", elements=elements)] == expected_scores
    assert responses[0]["score"] == pytest.approx(expected_score["score"], rel=1e-5)
    assert responses[-1]["score"] == pytest.approx(score_without_history["score"], rel=1e-5)


def capture_features(service: FraudScoringService, payment, transactions):
    """Return the features that `payment` is scored on, except the neighbors' aggregates, which are never updated."""
    [scorer] = service.study.scorers
    captured_matrices = []

    def record_matrices(_, matrices):
        captured_matrices.append(matrices)
        return np.full(1, np.inf)  # above the threshold from which the GNNs run

    scorer._run_booster = record_matrices
    service.score_subject(payment, transactions, None, False)
    column_mask = [not name.startswith("neighbours of") for name in scorer.group_names]
    return captured_matrices[-1][:, 0, column_mask]


def test_request_payments_give_the_same_features_as_a_later_snapshot(tmp_path):
    transactions = generate_card_payments(count=2500)
    is_fraud = transactions["is_fraud"].to_numpy() & (np.arange(2500) < 2400)
    transactions = replace_column(transactions, "is_fraud", is_fraud)
    fraud_config = replace(FAST_FRAUD_CONFIG, test_until="1970-03-01", max_steps=5, explained=0, model="gnn")
    config = build_fast_config(tmp_path, fraud_config)

    def build_service(table):
        experiment = create_experiment(
            write_test_snapshot(tmp_path / "snapshots", table, include_extra_columns=True), config
        )
        run_experiment(experiment, config)
        return FraudScoringService(tmp_path / "fraud" / experiment.name, Workspace.from_config(config), config.graph)

    earlier_service = build_service(transactions[:2400])
    later_service = build_service(transactions)
    # Payments settle only up to this time, so both studies must appear to have read their labels at once.
    earlier_service.study.feature_store.latest_time = later_service.study.feature_store.latest_time
    new_payments = []
    for row in transactions[2400:].to_pylist():
        time = round(row["timestamp"].timestamp() * 1000)
        new_payments.append(Transaction(("c", row["source"]), "PAID", ("m", row["target"]), row["amount"], time, {}))

    for payment in new_payments[-5:]:
        expected = capture_features(later_service, payment, [])
        actual = capture_features(earlier_service, payment, new_payments)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
        assert not np.allclose(capture_features(earlier_service, payment, []), expected, equal_nan=True)


def generate_shared_devices():
    """Return random payments and device links of 300 accounts, and their labels. Only the 60 frauds share devices."""
    rng = np.random.default_rng(0)
    account_ids = [f"a{index}" for index in range(300)]
    days = rng.uniform(0, 60, 900)
    payment_rows = [(*rng.choice(account_ids, 2), 5, day) for day in days]
    device_ids = [f"d{index // 4 if index < 60 else index}" for index in range(300)]
    link_rows = [(account, device, np.nan, 0) for account, device in zip(account_ids, device_ids, strict=True)]
    times = [round(day * DAY_MILLISECONDS) for day in days] + [NO_TIME] * len(link_rows)
    transactions = build_payment_table(*payment_rows, *link_rows)
    transactions = replace_column(transactions, "timestamp", pa.array(times, pa.timestamp("ms", "UTC")))
    return transactions, pa.table({"id": account_ids, "type": ["a"] * 300, "is_fraud": np.arange(300) < 60})


def test_account_is_scored_from_shared_storage_and_a_new_link_raises_its_score(tmp_path):
    config = build_fast_config(tmp_path / "one", replace(FAST_FRAUD_CONFIG, max_steps=5, explained=0, property=None))
    config = replace(config, storage=str(tmp_path / "shared"))
    snapshot = write_test_snapshot(tmp_path / "one/snapshots", *generate_shared_devices())
    Workspace.from_config(config).update_link(tmp_path / "one/snapshots/latest", snapshot.directory)
    alerts = pq.read_table(Path(pipeline.fraud(config)["folder"], "alerts.parquet")).to_pylist()
    service = ModelService(Workspace(str(tmp_path / "two"), config.storage), config.graph)
    service.refresh_scoring_service()

    def score_account(account_id, *device_ids):
        links = [Transaction(("a", account_id), "PAID", ("d", device_id), None, None, {}) for device_id in device_ids]
        return service.score_subject((account_id, "a"), links, None, False)

    for alert in alerts[::60]:
        assert score_account(alert["id"])["score"] == pytest.approx(alert["score"], rel=1e-3)
        assert score_account(alert["id"])["known_bad"] == alert["label"]
    assert score_account("a200", "d200") == score_account("a200")
    other_link = Transaction(("a", "a200"), "OWNS", ("d", "d200"), None, None, {})
    with pytest.raises(InputError, match="never saw the edge type"):  # it is not mistaken for the stored link
        service.score_subject(("a200", "a"), [other_link], None, False)
    for account_id in ("a200", "a-new"):
        assert score_account(account_id, "d1", "d2")["score"] > 10 * score_account("a200")["score"]
    with pytest.raises(NotFoundError):
        score_account("a-typo")


def test_hub_transactions_are_cached_until_the_next_commit(config, database, valid_csv_path, monkeypatch):
    pipeline.ingest(config, Table(str(valid_csv_path)))
    for constant_name in ("MIN_HUB_DEGREE", "COMMIT_CHECK_DEGREE"):
        monkeypatch.setattr(f"graphsage_dist.database.read.neighbors.{constant_name}", 1)
    reader = NeighborReader(database)

    def read_transactions():
        transactions_by_node = reader({("account", "7"): None, ("account", "unknown"): 0}, ())
        assert transactions_by_node["account", "unknown"] == []
        return transactions_by_node["account", "7"]

    read_transactions()  # the first read only marks the node as a hub
    cached_transactions = read_transactions()
    assert read_transactions() is cached_transactions
    assert len(cached_transactions) == 2
    database.query("MATCH (n:Entity {id: '7'}) CREATE (n)-[:PAID {amount: 1, timestamp: datetime()}]->(n)")
    assert len(read_transactions()) == 3


def test_unauthorized_oversized_and_invalid_requests_are_rejected_and_counted(running_server):
    config, _, client = running_server
    for path, expected_status in (("health", 200), ("docs", 200), ("metrics", 401)):
        assert requests.get(f"{client.address}/{path}").status_code == expected_status
    assert "http" not in re.sub(r"<!--.*?-->", "", requests.get(f"{client.address}/docs").text)
    oversized_response = requests.post(f"{client.address}/score", data=b" " * (2 << 20), headers=AUTHORIZATION_HEADERS)
    assert oversized_response.status_code == 413
    assert "top" in client.post("similar", 422, id="c7", top=0)["error"]
    assert "`payment`" in client.post("score", 422, id="c7")["error"]
    payment = {"source": "a", "target": "b", "amount": 1, "timestamp": "1970-03-01"}
    assert "never saw" in client.post("score", 422, payment=payment)["error"]
    payment |= {"source_type": "c", "target_type": "m"}
    assert client.post("explain", payment=payment)["edges"] == []
    assert "2300" in client.post("score", 422, payment=payment | {"timestamp": "9999-12-31"})["error"]
    schema = requests.get(f"{client.address}/openapi.json").json()
    assert "maxItems" in str(schema["paths"]["/score"]) and "ScoreRequest" in schema["components"]["schemas"]
    assert "'chanel'" in client.post("score", 422, payment=payment | {"columns": {"chanel": "web"}})["error"]
    undated_payment = payment | {"timestamp": None}
    assert "only with a" in client.post("score", 422, payment=payment, payments=[undated_payment])["error"]
    metrics_text = requests.get(f"{client.address}/metrics", headers=AUTHORIZATION_HEADERS).text
    assert 'path="/similar",status="422"' in metrics_text
    assert (
        "needs a token" in run_cli("serve", f"workspace={config.workspace}", "serve.host=192.0.2.1", check=False).stderr
    )


def test_new_model_is_loaded_without_a_failed_request(running_server):
    config, _, client = running_server
    versions = [client.post("embedding", id="c7")["version"]]

    def train_and_publish():
        run_name = pipeline.train(replace(config, seed=1))["run"]
        return pipeline.publish(replace(config, run=run_name))

    def has_version_changed():
        versions.append(client.post("embedding", id="c7")["version"])
        return versions[-1] != versions[0]

    with ThreadPoolExecutor() as pool:
        publication = pool.submit(train_and_publish)
        wait_until(has_version_changed)
    assert versions[-1] == publication.result()["run"]


def test_score_fails_with_503_without_neo4j_unless_payments_are_given(running_server):
    config, alerts, client = running_server
    [top_alert] = alerts[:1].to_pylist()
    payment = to_payment_json(top_alert)
    find_server_process(Path(config.workspace)).kill()
    assert "Neo4j did not answer" in client.post("score", 503, payment=payment)["error"]
    assert client.post("score", payment=payment, payments=[])["score"] == pytest.approx(top_alert["score"], rel=1e-3)
