"""Feature descriptions match their columns, and reasons are readable sentences with the user's own values."""

import json
from dataclasses import replace
from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest
from card_data import FAST_FRAUD_CONFIG
from conftest import DAY_MILLISECONDS, build_payment_table, write_test_snapshot

from graphsage_dist.features.flows.names import FLOW_FEATURE_NAMES
from graphsage_dist.features.scaling import FeatureScaler
from graphsage_dist.fraud.column_descriptions import describe_scaled_columns
from graphsage_dist.fraud.descriptions import Unit
from graphsage_dist.fraud.event_graph import EventGraph
from graphsage_dist.fraud.feature_store import PaymentInputs, open_feature_store
from graphsage_dist.fraud.features import FeatureBlock, build_embedding_features, build_neighbor_features
from graphsage_dist.fraud.flow_descriptions import describe_flows
from graphsage_dist.fraud.reasons import list_reasons
from graphsage_dist.fraud.scorer import FeatureContributions
from graphsage_dist.fraud.temporal_sampler import NEVER, KnownBadAccounts

ROW_COUNT = 400
COLUMNS = pa.table(
    {
        "channel": ["web", "shop", "shop", None] * (ROW_COUNT // 4),
        "age": [None, *(20 + index % 60 for index in range(ROW_COUNT - 2)), 500],
        "balance {eur}": [1234.0, *np.random.default_rng(0).lognormal(5, 2, ROW_COUNT - 1)],
        "city": [f"city {index % 40}" for index in range(ROW_COUNT)],
        "opened": [str(np.datetime64("2020-01-01") + (index + 60) % 300) for index in range(ROW_COUNT)],
        "timestamp": pa.array(
            [datetime(2024, 3, 2 + index % 9, (3 + index) % 24, 12) for index in range(ROW_COUNT)], pa.timestamp("ms")
        ),
    }
)


def build_contributions(block, contributions_by_name, typical_values=None):
    """Return contributions in which the first column of each named feature has its entry of `contributions_by_name`."""
    names = [description.name for description in block.descriptions]
    shap_values = np.zeros(len(names))
    for name, contribution in contributions_by_name.items():
        shap_values[names.index(name)] = contribution
    return FeatureContributions(block, shap_values, typical_values)


def list_texts(*arguments):
    return [reason["text"] for reason in list_reasons(build_contributions(*arguments))]


def build_flow_row(**values):
    return np.array([values.get(name, 0) for name in FLOW_FEATURE_NAMES], np.float32)


@pytest.fixture(scope="module")
def payment_block(tmp_path_factory):
    """Return the features of a payment of 300 from c0 to m0 on day 20. The last two payments to m0 were frauds."""
    rows = [("c0", "m1", 100, 1), ("c1", "m0", 10, 2), ("c2", "m0", 40, 10), ("c3", "m0", 80, 14), ("c1", "m1", 5, 30)]
    snapshot = write_test_snapshot(tmp_path_factory.mktemp("snapshots"), build_payment_table(*rows))
    amounts = EventGraph(snapshot, None).transactions.amount
    graph = EventGraph(snapshot, np.where(np.isin(amounts, [40, 80]), 16 * DAY_MILLISECONDS, NEVER))
    scaler = FeatureScaler.fit_table(COLUMNS.select(["timestamp"]))
    scalers = replace(scaler, attributes=[], means=[[]], deviations=[[]]), scaler
    store = open_feature_store(graph, FAST_FRAUD_CONFIG, "is_fraud", scalers)
    node_ids = store.node_ids["id"].to_pylist()
    roots = np.array([[node_ids.index("c0"), node_ids.index("m0")]])
    amount = np.array([300.0])
    seeds = graph.build_seeds(roots, np.array([20 * DAY_MILLISECONDS]), amount, None)
    levels = store.sample_levels(seeds, KnownBadAccounts(np.zeros(0, int), np.zeros(0, int)))
    event_inputs = np.c_[seeds.scaled_amount, scaler.transform_table(COLUMNS[:1])]
    blocks = [
        store.build_tabular_features(seeds, PaymentInputs(amount, event_inputs), None),
        build_neighbor_features(seeds, levels, store.aggregates),
        build_embedding_features(seeds, np.full((1, 2, 4), 0.5)),
        FeatureBlock.from_group("supervised GNN", np.ones((1, 3))),
    ]
    assert all(len(block.descriptions) == block.values.shape[1] for block in blocks)
    return FeatureBlock.concatenate(blocks)


INCOMING = "the receiver's latest incoming payments"
SECOND_HOP = "latest payments received by the sender's recent payees"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("amount", "the amount is 300"),
        ("timestamp", "timestamp is a Saturday at 03:12"),
        ("type of the receiver", "the type of the receiver is 'm'"),
        ("sent count of the sender", "the sender sent 1 earlier payment"),
        ("received max of the receiver", "the receiver received a largest payment of 80"),
        ("received mean of the sender", "the sender received no earlier payments"),
        ("sent mean 7d of the sender", "the sender sent no payments in the last 7 days"),
        (
            "amount relative to sent mean of the sender",
            "the amount is 3 times the mean of the earlier payments that the sender sent",
        ),
        (f"fraud count among {INCOMING}", f"{INCOMING} include 2 known frauds"),
        (f"fraud rate among {INCOMING}", f"67% of {INCOMING} with a known outcome were frauds"),
        (f"age of the last fraud among {INCOMING}", f"the last known fraud among {INCOMING} was 6 days earlier"),
        (
            f"age of the fraud streak among {INCOMING}",
            f"a streak of known frauds among {INCOMING} began 10 days earlier",
        ),
        (
            f"smallest amount of the fraud streak among {INCOMING}",
            f"a streak of known frauds among {INCOMING} has amounts from 40",
        ),
        (
            "received total of the sender's average recent payee",
            "the sender's average recent payee received 100 in total",
        ),
        (
            "mean amount of the sender's latest outgoing payments",
            "the sender's latest outgoing payments have amounts around 100",
        ),
        (f"mean amount of the {SECOND_HOP}", "there are no other payments received by the sender's recent payees"),
    ],
)
def test_description_matches_its_column(payment_block, name, expected):
    assert list_texts(payment_block, {name: 1}) == [expected]


def test_every_column_gives_one_complete_sentence_in_valid_json(payment_block):
    for shap_values in np.eye(len(payment_block.descriptions)):
        [reason] = list_reasons(FeatureContributions(payment_block, shap_values, None))
        assert not any(part in reason["text"] for part in ("{", "nan", "None", "unknown", "c0", "m0", "GNN"))
        assert json.loads(json.dumps(reason, allow_nan=False)) == reason


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        ("channel", 0, "channel is 'web'"),
        ("channel", 3, "channel is empty"),
        ("age", 0, "age is empty"),
        ("age", 11, "age is 30; typical 48"),
        ("age", ROW_COUNT - 1, "age is 79 or more; typical 48"),
        ("balance {eur}", 0, "balance {eur} is 1,234; typical 134"),
        ("city", 0, "city is a value that the model associates with fraud"),
        ("opened", 0, "opened is 2020-03-01; typical 2020-05-09"),
    ],
)
def test_scaled_column_is_decoded(name, row, expected):
    scaler = FeatureScaler.fit_table(COLUMNS)
    values = scaler.transform_table(COLUMNS)
    block = FeatureBlock(describe_scaled_columns(scaler, None), values[[row]])
    assert list_texts(block, {name: 1}, np.median(values, axis=0)) == [expected]


def test_near_duplicates_give_one_reason_and_typical_values_give_none():
    values = build_flow_row(forwarded_within_day_fraction=0.97, forwarded_fraction=1, fan_in=9, fan_out=2, inflow=5)
    contributions = {"forwarded_within_day_fraction": 1, "forwarded_fraction": 0.5, "fan_in": 1.25, "fan_out": 3}
    contributions = {f"{name} of the account": value for name, value in (contributions | {"inflow": -1}).items()}
    typical_values = build_flow_row(forwarded_within_day_fraction=0.04, fan_in=1, fan_out=2)
    block = FeatureBlock(describe_flows("the account"), values[None])
    first, second = list_reasons(build_contributions(block, contributions, typical_values))
    assert first == {
        "feature": "forwarded_within_day_fraction of the account",
        "value": 0.97,
        "typical": 0.04,
        "contribution": 1.5,
        "text": "the account passed on 97% of inflow within a day; typical 4%",
    }
    assert second["text"] == "the account received money from 9 payers; typical 1"


def test_one_opaque_group_follows_the_named_features_if_it_matters(payment_block):
    names = ["amount", "timestamp", "type of the sender", "sent count of the sender", "sent max of the sender"]
    named = {name: 1 - index / 10 for index, name in enumerate(names)}

    def list_names(opaque):
        return [reason["feature"] for reason in list_reasons(build_contributions(payment_block, named | opaque))]

    assert list_names({"supervised GNN": 0.9}) == names
    assert list_names({"supervised GNN": 5, "embedding of the sender": 4}) == [*names[:4], "supervised GNN"]
    assert list_texts(payment_block, {}) == []


@pytest.mark.parametrize(
    ("unit", "value", "expected"),
    [
        (Unit.DAYS, 0.125, "3 hours"),
        (Unit.DAYS, 1, "1 day"),
        (Unit.DAYS, 0, "0 seconds"),
        (Unit.FRACTION, 0.0031, "0.31%"),
        (Unit.AMOUNT, 1234.5, "1,234.50"),
        (Unit.AMOUNT, 0.000123, "0.000123"),
        (Unit.COUNT, 12345, "12,345"),
        (Unit.NUMBER, -0.0, "0"),
    ],
)
def test_value_is_formatted_in_its_unit(unit, value, expected):
    assert unit.format_value(value) == expected
