"""`score`, and stored models on snapshots other than their own. No test here needs Neo4j."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from card_data import FAST_FRAUD_CONFIG, build_fast_config, generate_card_payments, replace_column
from conftest import build_payment_table, write_test_snapshot
from graphsage_dist.loaders.table import Table

from graphsage_dist import pipeline
from graphsage_dist.config import Config, FraudConfig
from graphsage_dist.errors import InputError
from graphsage_dist.fraud.live_model import find_live_model
from graphsage_dist.fraud.payments import Payments, find_new_rows, merge_payments
from graphsage_dist.graph.schema import Transaction
from graphsage_dist.graph.time_range import DAY_MILLISECONDS
from graphsage_dist.graph.writer import write_snapshot
from graphsage_dist.serving.service import ModelService
from graphsage_dist.workspace.layout import Workspace

STUDY_ROW_COUNT = 1800
PAYMENTS = generate_card_payments(count=2000)
PAYMENTS = PAYMENTS.append_column("channel", [np.where(np.arange(2000) % 3, "shop", "web")])
PAYMENTS = PAYMENTS.append_column("transaction_id", [[f"t{index}" for index in range(2000)]])
NEW_PAYMENTS = PAYMENTS[STUDY_ROW_COUNT:]
ACCOUNT_IDS = [f"a{index}" for index in range(100)]
ACCOUNTS = pa.table({"id": ACCOUNT_IDS, "type": ["a"] * 100, "is_fraud": np.arange(100) < 30})


def generate_transfers(count, first_day):
    """Return transfers between accounts, of which the frauds send larger amounts."""
    rng = np.random.default_rng(first_day)
    sources, targets = rng.integers(100, size=(2, count))
    amounts = (rng.lognormal(3, 1, count) * np.where(sources < 30, 5, 1)).round(2)
    days = first_day + np.arange(count) / 50
    return build_payment_table(*zip(*np.array(ACCOUNT_IDS)[[sources, targets]].tolist(), amounts, days, strict=True))


def set_latest_snapshot(config, transactions, attributes=None):
    workspace = Workspace.from_config(config)
    snapshot = write_test_snapshot(workspace.snapshots, transactions, attributes, include_extra_columns=True)
    workspace.update_link(workspace.snapshots / "latest", snapshot.directory)
    return snapshot


def copy_workspace(config, tmp_path):
    return replace(config, workspace=str(shutil.copytree(config.workspace, tmp_path / "workspace", symlinks=True)))


def score_rows(config, tmp_path, rows=None):
    source = None
    if rows is not None:
        pq.write_table(rows, tmp_path / "rows.parquet")
        source = Table(str(tmp_path / "rows.parquet"))
    return pq.read_table(pipeline.score(config, tmp_path / "scores.parquet", source)["output"])


def get_scores(table, key="transaction_id"):
    return dict(zip(table[key].to_pylist(), table["score"].to_pylist(), strict=True))


def serve_score(config, query):
    service = ModelService(Workspace.from_config(config), config.graph, None)
    service.refresh_scoring_service()
    return service.score_subject(query, [], None, False)["score"]


def to_transaction(row):
    time = round(row["timestamp"].timestamp() * 1000)
    return Transaction(
        ("c", row["source"]), "PAID", ("m", row["target"]), row["amount"], time, {"channel": row["channel"]}
    )


@pytest.fixture(scope="module")
def payment_config(tmp_path_factory):
    fraud = replace(FAST_FRAUD_CONFIG, model="gnn", max_steps=2, hidden=8, explained=0, property=None)
    config = build_fast_config(tmp_path_factory.mktemp("payments"), fraud)
    config = replace(config, features=replace(config.features, transactions=("channel",)))
    set_latest_snapshot(config, PAYMENTS[:STUDY_ROW_COUNT])
    pipeline.fraud(config)
    return Config(config.workspace)


@pytest.fixture(scope="module")
def account_config(tmp_path_factory):
    """A workspace with one study of undated labels, which is not live."""
    fraud = FraudConfig(model="embeddings", folds="random", num_neighbors=(3, 2), max_steps=2, hidden=8)
    fraud = replace(fraud, explained=0, alert_known=True, property=None, live=False)
    config = build_fast_config(tmp_path_factory.mktemp("accounts"), fraud)
    set_latest_snapshot(config, generate_transfers(600, 0), ACCOUNTS)
    pipeline.fraud(config)
    return Config(config.workspace)


def test_stored_rows_get_their_alert_scores_and_training_rows_a_warning(payment_config, tmp_path, caplog):
    alerts = pq.read_table(Path(payment_config.workspace, "fraud/latest/alerts.parquet"))
    rows = PAYMENTS[STUDY_ROW_COUNT - len(alerts) - 7 : STUDY_ROW_COUNT].drop_columns("is_fraud")
    for given_rows in (rows, rows.drop_columns("transaction_id")):
        scores = score_rows(payment_config, tmp_path, given_rows)["score"].to_pylist()
        expected_scores = get_scores(alerts)
        assert scores[7:] == pytest.approx([expected_scores[name] for name in rows["transaction_id"].to_pylist()[7:]])
    assert len(set(scores)) > 5
    assert "7 payments precede the study's test period" in caplog.text


def test_unseen_category_is_named_in_a_warning(payment_config, tmp_path, caplog):
    score_rows(payment_config, tmp_path, replace_column(NEW_PAYMENTS[:3], "channel", ["WEB", "web", "WEB"]))
    assert (
        "2 payments have a value in the column 'channel' that did not occur in training, such as 'WEB'" in caplog.text
    )


def test_file_scores_as_it_would_after_ingestion_and_as_serve_does(payment_config, tmp_path):
    config = copy_workspace(payment_config, tmp_path)
    workspace = Workspace.from_config(config)
    shuffled_rows = NEW_PAYMENTS.take(np.random.default_rng(0).permutation(len(NEW_PAYMENTS)))
    scores = score_rows(config, tmp_path, shuffled_rows)
    assert scores["transaction_id"] == shuffled_rows["transaction_id"]
    assert scores.schema.names == [
        *("transaction_id", "source", "source_type", "target", "target_type", "relationship", "amount", "time", "score")
    ]
    assert find_live_model(workspace).snapshot is None
    with pytest.raises(InputError, match=r"no new ones.*data\.path"):
        score_rows(config, tmp_path)

    # This edge type and its node type sort first, so the indices of all others change.
    unknown_row = build_payment_table(("a1", "c1", 5, 69))
    snapshot = set_latest_snapshot(config, pa.concat_tables([PAYMENTS, unknown_row], promote_options="default"))
    assert get_scores(score_rows(config, tmp_path)) == pytest.approx(get_scores(scores))
    assert find_live_model(workspace).snapshot == snapshot.fingerprint
    last_row = NEW_PAYMENTS.to_pylist()[-1]
    assert serve_score(config, to_transaction(last_row)) == pytest.approx(
        get_scores(scores)[last_row["transaction_id"]]
    )


def test_score_depends_only_on_earlier_rows_and_on_labels_known_by_then(payment_config, tmp_path):
    scores = score_rows(payment_config, tmp_path, NEW_PAYMENTS)["score"].to_numpy()
    assert score_rows(payment_config, tmp_path, NEW_PAYMENTS[:100])["score"].to_numpy() == pytest.approx(scores[:100])
    all_frauds = replace_column(NEW_PAYMENTS, "is_fraud", np.ones(len(NEW_PAYMENTS), bool))
    is_changed = score_rows(payment_config, tmp_path, all_frauds)["score"].to_numpy() != scores
    times = NEW_PAYMENTS["timestamp"].cast(pa.int64()).to_numpy()
    assert times[is_changed].min() > times[0] + FAST_FRAUD_CONFIG.delay_days * DAY_MILLISECONDS


def test_unlabelled_row_gets_the_score_of_serve_and_an_unknown_edge_type_none(payment_config, tmp_path, caplog):
    row = NEW_PAYMENTS[-1:].drop_columns("is_fraud")
    unknown_row = replace_column(row, "target_type", ["atm"])
    scores = score_rows(payment_config, tmp_path, pa.concat_tables([unknown_row, row]))["score"].to_pylist()
    assert scores == [None, pytest.approx(serve_score(payment_config, to_transaction(row.to_pylist()[0])))]
    assert "c-PAID->atm, so it ignores 1 transactions" in caplog.text
    with pytest.raises(InputError, match=r"never saw the data's edge type c-PAID->atm.*data\.target_type"):
        score_rows(payment_config, tmp_path, unknown_row)
    with pytest.raises(InputError, match="uses the column 'channel', which the data lacks"):
        score_rows(payment_config, tmp_path, row.drop_columns("channel"))


def test_experiment_is_live_only_after_promote_and_scores_accounts_on_newer_data(account_config, tmp_path):
    config = copy_workspace(account_config, tmp_path)
    with pytest.raises(InputError, match="no live fraud model"):
        score_rows(config, tmp_path)
    columns, [row] = pipeline.runs(config)
    study = dict(zip(columns, row, strict=True))
    assert (study["state"], study["live"]) == ("fraud study", False) and study["pr_auc"] > 0.5
    with pytest.raises(InputError, match=f"no finished fraud study 'other'. Its studies are {study['run']}"):
        pipeline.promote(config, "other")
    assert pipeline.promote(config, study["run"]) == {
        "study": study["run"],
        "previous": None,
        "restored": 0,
        "scored": 0,
    }
    assert pipeline.runs(config)[1][0][columns.index("live")]

    scores = score_rows(config, tmp_path)
    alerts = pq.read_table(Path(config.workspace, "fraud/latest/alerts.parquet"))
    assert get_scores(scores, "id") == pytest.approx(get_scores(alerts, "id"))
    assert set(scores["id"].filter(scores["known_bad"]).to_pylist()) == set(ACCOUNT_IDS[:30])
    # On an equal graph in another snapshot, the recomputed embeddings and the matched folds give the same scores.
    stored_row = generate_transfers(600, 0)[:1]
    assert get_scores(score_rows(config, tmp_path, stored_row), "id") == pytest.approx(get_scores(scores, "id"))

    new_rows = pa.concat_tables([generate_transfers(100, 12), build_payment_table(("a-new", "a1", 900, 13))])
    file_scores = get_scores(score_rows(config, tmp_path, new_rows), "id")
    assert len(file_scores) == 101 and any(
        file_scores[name] != score for name, score in get_scores(scores, "id").items()
    )
    set_latest_snapshot(config, pa.concat_tables([generate_transfers(600, 0), new_rows]), ACCOUNTS)
    summary = pipeline.promote(config, study["run"])
    assert get_scores(pq.read_table(summary["scores"]), "id") == pytest.approx(file_scores)
    assert serve_score(config, ("a-new", "a")) == pytest.approx(file_scores["a-new"])


def test_merging_counts_a_stored_payment_once_and_keeps_its_label(tmp_path):
    def build_payments(*rows):
        """Each row is the amount, the transaction id and the label of a payment between the same nodes."""
        amounts, ids, labels = zip(*rows, strict=True)
        table = build_payment_table(*(("a1", "m1", amount, 1) for amount in amounts))
        table = table.append_column("transaction_id", pa.array(ids, pa.string())).append_column("is_fraud", [labels])
        snapshot = write_test_snapshot(tmp_path, table, include_extra_columns=True)
        return Payments.from_snapshot(snapshot, snapshot.columns)

    stored = build_payments((1, None, 1), (2, "corrected", 1), (3, "first", 0), (4, None, 0))
    new = build_payments(
        *[(1, None, None)] * 2, (2.5, "corrected", None), *[(3, "second", None)] * 2, (4, "late id", 1)
    )
    snapshot = write_snapshot(tmp_path, merge_payments(stored, new, None))
    columns = Payments.from_snapshot(snapshot, snapshot.columns).columns.drop_columns("timestamp")
    assert sorted((tuple(row.values()) for row in columns.to_pylist()), key=str) == [
        (1, None, 1), (1, None, None), (2.5, "corrected", 1), (3, "first", 0), (3, "second", None), (4, "late id", 1)
    ]  # fmt: skip
    assert new.transactions.amount[find_new_rows(new, stored)].tolist() == [1, 2.5, 3]
