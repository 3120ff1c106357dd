"""The `explain` command with a model of payments and with a model of accounts."""

import json
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from browser import read_page_without_plotly
from card_data import FAST_FRAUD_CONFIG, build_fast_config, generate_card_payments
from conftest import build_payment_table, write_test_snapshot

from graphsage_dist import pipeline
from graphsage_dist.commands.explain import explain
from graphsage_dist.config import Config
from graphsage_dist.erasure.files import erase_from_files
from graphsage_dist.errors import InputError
from graphsage_dist.workspace.layout import Workspace

FRAUD_CONFIG = replace(FAST_FRAUD_CONFIG, max_steps=2, hidden=8, explained=3, property=None, alert_columns=("town",))


def run_study(directory, transactions, attributes, fraud_config):
    """Return the config and the alerts of a live study. Each payment gets a transaction id, and the first gets "c1"."""
    transaction_ids = ["c1", *(f"t{index}" for index in range(1, len(transactions)))]
    transactions = transactions.append_column("transaction_id", [transaction_ids])
    config = build_fast_config(directory, fraud_config)
    snapshot = write_test_snapshot(directory / "snapshots", transactions, pa.table(attributes), True)
    Workspace.from_config(config).update_link(directory / "snapshots/latest", snapshot.directory)
    return config, pq.read_table(Path(pipeline.fraud(config)["folder"], "alerts.parquet")).to_pylist()


@pytest.fixture(scope="module")
def payment_study(tmp_path_factory):
    card_ids = [f"c{index}" for index in range(300)]
    attributes = {"id": card_ids, "type": ["c"] * 300, "town": [f"town of {card_id}." for card_id in card_ids]}
    return run_study(tmp_path_factory.mktemp("payments"), generate_card_payments(count=2000), attributes, FRAUD_CONFIG)


@pytest.fixture(scope="module")
def account_study(tmp_path_factory):
    """Of 200 accounts, the first 80 receive large payments, and are reported on the day of their index."""
    rng = np.random.default_rng(0)
    rows = [("a199", "m0", 5, 0), ("m0", "m1", 5, 0), ("a198", "a0", 5, 0)]
    rows += [(f"a{rng.integers(200)}", f"a{index % 200}", 5, index / 10) for index in range(700)]
    rows += [(f"a{index + 1}", f"a{index}", 900, max(index - 12, 0)) for index in range(80)]
    attributes = {"id": [f"a{index}" for index in range(200)], "type": ["a"] * 200, "town": ["Ely"] * 200}
    attributes |= {"is_fraud": np.arange(200) < 80, "since": np.arange(200).astype("datetime64[D]").astype(str)}
    fraud_config = replace(FRAUD_CONFIG, known="since", horizon_days=10, train_from="1970-01-02")
    return run_study(tmp_path_factory.mktemp("accounts"), build_payment_table(*rows), attributes, fraud_config)


def test_payment_gets_its_alert_score_and_a_private_page(payment_study):
    config, alerts = payment_study
    for alert in (alerts[-1], alerts[0]):
        result = explain(config, alert["transaction_id"])
        assert (result["score"], result["note"]) == (pytest.approx(alert["score"], rel=1e-3), None)
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert result["reasons"][0]["text"] == alert["reason"]
    assert result["cypher"].count("MATCH") == len(result["edges"]) >= 10
    assert max(edge["time"] for edge in result["edges"]) < alert["time"].isoformat()
    assert stat.S_IMODE(Path(result["page"]).stat().st_mode) == 0o600

    page_text = Path(result["page"]).read_text()
    assert f"{alert['amount']:.2f} on {alert['time']:%Y-%m-%d %H:%M:%S}, id {alert['transaction_id']}" in page_text


def test_payment_model_explains_the_highest_scoring_payment_of_an_account(payment_study, tmp_path):
    config, alerts = payment_study
    result = explain(config, alerts[0]["source"], "c", tmp_path / "case.html")
    assert result["alert"]["source"] == alerts[0]["source"]
    assert result["score"] > 0.999 * alerts[0]["score"]
    assert "The model scores payments" in result["note"]
    assert "The model scores payments" in (tmp_path / "case.html").read_text()


def test_unknown_and_ambiguous_ids_and_invalid_outputs_are_rejected(payment_study, tmp_path):
    config, _ = payment_study
    with pytest.raises(InputError, match="no node or payment with the id 'typo'"):
        explain(config, "typo")
    with pytest.raises(InputError, match=r"a node of type 'c' and a payment of type 'PAID'\. Choose with type="):
        explain(config, "c1")
    assert "precedes the test period" in explain(config, "c1", "PAID")["note"]
    with pytest.raises(InputError, match=r"output=FILE\.html"):
        explain(config, "c2", output=tmp_path / "payments.csv")
    with pytest.raises(InputError, match="no live fraud model"):
        explain(Config(str(tmp_path)), "c2")


def test_erase_removes_a_node_from_alerts_and_explanation_pages(payment_study, tmp_path):
    config, alerts = payment_study
    config = replace(config, workspace=str(shutil.copytree(config.workspace, tmp_path / "workspace", symlinks=True)))
    node_id = alerts[0]["source"]
    page_path = Path(explain(config, alerts[0]["transaction_id"])["page"])
    assert f"town of {node_id}." in page_path.read_text()

    erase_from_files(Workspace.from_config(config), node_id, "c")

    assert not page_path.exists()
    for file_name in ("alerts.csv", "fraud.json", "report.html"):
        text = read_page_without_plotly(Path(config.workspace, "fraud/latest", file_name))
        assert "town of" in text and f"town of {node_id}." not in text


def test_account_model_explains_accounts_and_the_endpoints_of_payments(account_study):
    config, alerts = account_study
    assert explain(config, alerts[0]["id"])["score"] == pytest.approx(alerts[0]["score"], rel=1e-3)

    result = explain(config, "t2")
    explanations = {item["alert"]["id"]: item for item in (result, *result["other_endpoints"])}
    assert "The model scores accounts" in result["note"]
    assert explanations["a0"]["roots"][0]["known_bad"] and not explanations["a198"]["roots"][0]["known_bad"]
    assert any(edge["target"] == explanations["a0"]["roots"][0] for edge in explanations["a198"]["edges"])
    assert "a a0 (known bad)" in Path(result["page"]).read_text()

    assert explain(config, "c1")["alert"]["id"] == "a199"  # the receiver's type has no labels
    for subject_id in ("m0", "t1"):
        with pytest.raises(InputError, match="labels only for a, so it cannot score m"):
            explain(config, subject_id)
