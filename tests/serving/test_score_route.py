"""The bodies of /score: lists, concurrent requests and columns, on a study of payments without Neo4j."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
from card_data import FAST_FRAUD_CONFIG, build_fast_config, create_experiment, generate_card_payments, run_experiment
from conftest import DAY_MILLISECONDS, write_test_snapshot

from graphsage_dist.errors import InputError
from graphsage_dist.fraud.features import build_neighbor_features
from graphsage_dist.graph.schema import Transaction
from graphsage_dist.serving.fraud_scoring import FraudScoringService
from graphsage_dist.serving.request_models import MAX_LIST_LENGTH
from graphsage_dist.serving.score_route import ScoreHandler
from graphsage_dist.serving.service import ModelService
from graphsage_dist.workspace.layout import Workspace

MERCHANT_IDS = sorted(set(generate_card_payments()["target"].to_pylist()))[:2]
# What Neo4j has besides the snapshot. These payments lack the property `channel`.
NEW_PAYMENTS = [
    Transaction(("c", card), "PAID", ("m", merchant), 30.0, day * DAY_MILLISECONDS, {"channel": None})
    for day, card in enumerate(["c1", "c2", "c-new", "c1"], 71)
    for merchant in MERCHANT_IDS
]


def read_new_payments(after_times, _):
    return {node: [item for item in NEW_PAYMENTS if node in (item.source, item.target)] for node in after_times}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    directory = tmp_path_factory.mktemp("score_route")
    transactions = generate_card_payments(count=2500)
    is_web = transactions["is_fraud"].to_numpy() | (np.random.default_rng(0).random(2500) < 0.2)
    transactions = transactions.append_column("channel", [np.where(is_web, "web", "shop")])
    config = build_fast_config(directory, replace(FAST_FRAUD_CONFIG, max_steps=5, explained=0))
    config = replace(config, features=replace(config.features, transactions=("channel",), flows=False))
    snapshot = write_test_snapshot(directory / "snapshots", transactions, include_extra_columns=True)
    run_experiment(create_experiment(snapshot, config), config, directory / "fraud/study")
    workspace = Workspace.from_config(config)
    service = ModelService(workspace, config.graph, read_new_payments)
    service.scoring_service = FraudScoringService(directory / "fraud/study", workspace, config.graph)
    return service


def build_payment(card="c1", merchant=MERCHANT_IDS[0], day=16, channel="web"):
    fields = {"source": card, "source_type": "c", "target": merchant, "target_type": "m", "amount": day}
    return fields | {"timestamp": f"1970-03-{day}", "columns": {"channel": channel}}


def post_bodies(service, *bodies):
    """Return the response or the exception of each of `bodies`, which are sent concurrently."""

    async def send_body(handler, body):
        return json.loads(await handler.answer_request(json.dumps(body).encode()))

    async def send_bodies():
        handler = ScoreHandler(service)
        return await asyncio.gather(*(send_body(handler, body) for body in bodies), return_exceptions=True)

    return asyncio.run(send_bodies())


def generate_overlapping_elements():
    """Return requests that share roots, new nodes and decision times, but have different new payments."""
    rng = np.random.default_rng(0)

    def draw_payment():
        card = rng.choice(["c1", "c2", "c-new", "c-other"])
        return build_payment(card, rng.choice([*MERCHANT_IDS, "m-new"]), int(rng.integers(11, 17)))

    elements = [{"payment": draw_payment()} for _ in range(30)]
    for element in elements[:24]:
        element["payments"] = [draw_payment() for _ in range(rng.choice([0, 3, 40]))]
    return elements


def test_list_elements_have_the_features_and_responses_of_single_requests(service, monkeypatch):
    study = service.scoring_service.study
    predict_probabilities = study.predict_probabilities
    feature_rows = []

    def record_features(feature_store, inputs):
        levels = feature_store.sample_levels(inputs.seeds, study.scorers[0].known_bad)
        neighbor_features = build_neighbor_features(inputs.seeds, levels, feature_store.aggregates)
        feature_rows.extend(np.c_[inputs.tabular.values, neighbor_features.values])
        return predict_probabilities(feature_store, inputs)

    monkeypatch.setattr(study, "predict_probabilities", record_features)
    elements = generate_overlapping_elements()
    expected = [post_bodies(service, element)[0] for element in elements]
    [actual] = post_bodies(service, elements)
    np.testing.assert_allclose(feature_rows[len(elements) :], feature_rows[: len(elements)], rtol=1e-5, atol=1e-6)
    assert actual == [response | {"score": pytest.approx(response["score"], rel=1e-5)} for response in expected]


def test_invalid_request_fails_no_concurrent_request(service):
    valid = {"payment": build_payment(), "payments": []}
    invalid = {"payment": build_payment() | {"relationship": "OWNS"}, "payments": []}
    [expected] = post_bodies(service, valid)
    expected["score"] = pytest.approx(expected["score"], rel=1e-5)
    first, error, pair, list_error, empty = post_bodies(service, valid, invalid, [valid] * 2, [valid, invalid], [])
    assert (first, pair, empty) == (expected, [expected] * 2, [])
    assert str(error).startswith("The model never saw the edge type")
    assert str(list_error) == f"Element 1: {error}"


@pytest.mark.parametrize(
    ("element", "expected_message"),
    [
        ({"payment": build_payment() | {"columns": {}}}, "payment.columns lacks 'channel'"),
        ({"payment": build_payment(), "payments": [build_payment() | {"columns": {}}]}, "payments.0.columns lacks"),
        ({"payment": build_payment() | {"timestamp": "9999-01-01"}}, "payment.timestamp: '9999-01-01' is not between"),
        ({"payment": build_payment() | {"colour": 1}}, "payment.colour: Extra inputs"),
        ({"id": "c1"}, "This study scores payments"),
    ],
)
def test_first_invalid_element_fails_the_list_with_its_index(service, element, expected_message):
    [error] = post_bodies(service, [{"payment": build_payment()}] * 5 + [element] * 2)
    assert isinstance(error, InputError)
    assert str(error).startswith(f"Element 5: {expected_message}")


def test_list_above_the_limit_is_rejected(service):
    [error] = post_bodies(service, [{"id": "c1"}] * (MAX_LIST_LENGTH + 1))
    assert isinstance(error, InputError)
    assert "more than 1000 elements" in str(error)


def test_padding_is_ignored_and_an_unseen_category_is_reported(service):
    elements = [{"payment": build_payment(channel=channel)} for channel in ("web", "WEB", None)]
    elements.append({"payment": build_payment(" c1 ", channel=" web ")})
    elements.append({"payment": build_payment(), "payments": [build_payment(day=15, channel="app")]})
    [[web, capitalized, missing, padded, with_history]] = post_bodies(service, elements)
    assert padded == web | {"score": pytest.approx(web["score"], rel=1e-5)}
    assert (web["unseen"], missing["unseen"]) == ({}, {})
    assert (capitalized["unseen"], with_history["unseen"]) == ({"channel": ["WEB"]}, {"channel": ["app"]})
