"""The investigation and label recipes of docs/cypher.md, on a small graph with known results."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from conftest import REPOSITORY_ROOT
from graphsage_dist.loaders.table import Columns, EdgeTable, Table

from graphsage_dist import pipeline
from graphsage_dist.config import Config
from graphsage_dist.database.connection import open_database
from graphsage_dist.database.user_query import run_cypher
from graphsage_dist.fraud.rings import MAX_SHARED_NODE_LINKS, find_rings
from graphsage_dist.graph.snapshot import NO_TIME, Transactions
from graphsage_dist.workspace.layout import Workspace

RECIPES = dict(
    re.findall(r"### ([^\n]+)\n.*?```cypher\n(.*?)```", (REPOSITORY_ROOT / "docs/cypher.md").read_text(), re.DOTALL)
)
MAX_DEGREE = 1000

# Source, target, amount and day of March 2024.
PAYMENTS = [
    ("victim", "a", 900, 10),
    ("victim", "a", 30, 9),  # before $since
    ("victim", "late", 40, 11),  # at $until
    ("a", "b", 800, 11),
    ("b", "c", 850, 14),  # exactly max_delay later
    ("c", "d", 700, 15),
    ("d", "fifth", 600, 16),  # beyond max_hops
    ("a", "earlier", 500, 9),
    ("b", "earlier", 500, 10),  # not before the path's first payment, but before the payment to b
    ("a", "simultaneous", 500, 10),
    ("a", "late", 500, 14),
    ("a", "refunded", -500, 11),
    ("a", "victim", 20, 12),
    ("victim", "late", 10, 13),  # would continue the cycle
    ("a", "hub", 50, 11),
    *[("hub", f"customer{index}", 5, 12) for index in range(MAX_DEGREE)],
    ("known", "c", 60, 1),
    ("known", "c", 15, 2),
    ("earlier", "unconnected", 5, 1),
]
LINKS = [
    ("c", "phone"),
    ("sharer", "phone"),
    *[(f"customer{index}", "phone") for index in range(MAX_SHARED_NODE_LINKS - 2)],
    ("b", "kiosk"),
    ("c", "kiosk"),
    ("unconnected", "kiosk"),
    *[(f"customer{index}", "kiosk") for index in range(MAX_SHARED_NODE_LINKS - 2)],
    ("a", "laptop"),
]
FRAUD_SCORES = {"a": 0.9, "b": 0.8, "c": 0.7, "sharer": 0.5, "unconnected": 0.9, "d": 0.4, "earlier": 0.1}
# The positive and the negative value of each label. `ingest` stores them as booleans, integers, floats and text.
LABEL_VALUES = {
    "mule": ("true", "false"),
    "integer_label": ("1", "0"),
    "float_label": ("1.0", "0.0"),
    "word_label": ("Yes", "No"),
    "letter_label": ("Y", "N"),
}


def format_day(day):
    return f"2024-03-{day:02}T00:00:00Z"


def write_csv(path, column_names, rows):
    pyarrow.csv.write_csv(pa.table(list(zip(*rows, strict=True)), column_names), path)
    return str(path)


@pytest.fixture(scope="module")
def run_recipe(external_neo4j, tmp_path_factory):
    """A function that returns a recipe's rows on the graph of PAYMENTS and LINKS, in which only `known` is bad."""
    directory = tmp_path_factory.mktemp("recipes")
    config = Config(workspace=str(directory / "workspace"), neo4j=external_neo4j)
    payments = [(source, target, amount, format_day(day)) for source, target, amount, day in PAYMENTS]
    positive_values, negative_values = zip(*LABEL_VALUES.values(), strict=True)
    labels = [("known", "core", *positive_values), ("a", "core", *negative_values), ("d", "core", *negative_values)]
    links_path = write_csv(directory / "links.csv", ["source", "target"], LINKS)
    link_columns = Columns(amount=None, timestamp=None)
    source = Table(
        write_csv(directory / "payments.csv", ["source", "target", "amount", "timestamp"], payments),
        source_type="core",
        target_type="core",
        tables={
            "links": EdgeTable(links_path, link_columns, source_type="core", target_type="device", relationship="USES")
        },
        nodes=write_csv(directory / "labels.csv", ["id", "type", *LABEL_VALUES], labels),
        labels=tuple(LABEL_VALUES),
    )
    with open_database(config.neo4j, Workspace(config.workspace)) as database:
        database.query("MATCH (n) DETACH DELETE n")
        database.query("DROP INDEX embedding IF EXISTS")
        pipeline.ingest(config, source)
        database.query("MATCH (n:core) SET n.fraud_score = $scores[n.id]", scores=FRAUD_SCORES)
        database.query(
            "MATCH (n:core) SET n.embedding = $vectors[n.id], n.embedding_version = 'run'",
            vectors={"known": [1.0, 0.0], "a": [0.8, 0.6], "b": [0.6, 0.8]},
        )
        database.query(
            "CREATE VECTOR INDEX embedding FOR (n:Entity) ON n.embedding "
            "OPTIONS {indexConfig: {`vector.dimensions`: 2, `vector.similarity_function`: 'cosine'}}"
        )
        database.query("CALL db.awaitIndexes()")

        def run_recipe(title, label_name="mule", **parameters):
            return run_cypher(database, re.sub(r"\.mule\b", f".{label_name}", RECIPES[title]), parameters).rows

        yield run_recipe


def test_money_is_followed_forward_in_time_and_stops_at_hubs_and_cycles(run_recipe):
    assert run_recipe("Follow the money", id="victim", since="2024-03-10", until="2024-03-11") == [
        [1, 1, "victim", "a", 900, format_day(10)],
        [1, 2, "a", "b", 800, format_day(11)],
        [1, 3, "b", "c", 850, format_day(14)],
        [1, 4, "c", "d", 700, format_day(15)],
        [2, 1, "victim", "a", 900, format_day(10)],
        [2, 2, "a", "hub", 50, format_day(11)],
        [3, 1, "victim", "a", 900, format_day(10)],
        [3, 2, "a", "victim", 20, format_day(12)],
    ]


def test_money_paths_from_a_hub_are_limited(run_recipe):
    assert len(run_recipe("Follow the money", id="hub", since="2024-03-01", until="2024-04-01")) == 100


@pytest.mark.parametrize("label_name", LABEL_VALUES)
def test_look_alikes_exclude_known_mules_for_each_label_type(run_recipe, label_name):
    rows = run_recipe("Look-alikes of known mules", label_name)
    assert [row[:2] for row in rows] == [["a", 1], ["b", 1]]


@pytest.mark.parametrize("label_name", LABEL_VALUES)
def test_ring_includes_known_bad_accounts_and_device_sharers_for_each_label_type(run_recipe, label_name):
    assert run_recipe("Members of a ring", label_name, ids=["a"], min_score="0.5") == [
        ["known", "core", None, True],
        ["a", "core", 0.9, False],
        ["b", "core", 0.8, False],
        ["c", "core", 0.7, False],
        ["sharer", "core", 0.5, False],
    ]


@pytest.mark.parametrize("start_ids", [["sharer"], ["a", "b", "a"], ["unconnected"]])
def test_ring_members_agree_with_find_rings(run_recipe, start_ids):
    rows = [*PAYMENTS, *((source, target, np.nan, NO_TIME) for source, target in LINKS)]
    sources, targets, amounts, times = map(np.array, zip(*rows, strict=True))
    ids, endpoints = np.unique([sources, targets], return_inverse=True)
    is_member = np.array([node_id == "known" or FRAUD_SCORES.get(node_id, 0) >= 0.5 for node_id in ids])
    ring_indices = find_rings(Transactions(*endpoints, amounts, times), is_member)
    expected_ids = ids[is_member & (ring_indices == ring_indices[ids == start_ids[0]])].tolist()
    assert sorted(row[0] for row in run_recipe("Members of a ring", ids=start_ids, min_score=0.5)) == expected_ids


def test_ring_connections_have_totals_and_only_shared_private_devices(run_recipe):
    assert run_recipe("Connections within a ring", ids=["known", "a", "b", "c", "sharer"]) == [
        ["known", "PAID", "c", 2, 75, format_day(1), format_day(2)],
        ["a", "PAID", "b", 1, 800, format_day(11), format_day(11)],
        ["b", "PAID", "c", 1, 850, format_day(14), format_day(14)],
        ["c", "USES", "phone", 1, 0, None, None],
        ["sharer", "USES", "phone", 1, 0, None, None],
    ]
