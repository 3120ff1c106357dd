"""DeepTrax: its random walks, training, warm start and brand queries."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from conftest import (
    DAY_MILLISECONDS,
    build_payment_table,
    parse_csv_output,
    read_code_blocks,
    run_cli,
    write_test_snapshot,
)
from graphsage_dist.loaders.table import Table
from hypothesis import given
from hypothesis import strategies as st

from graphsage_dist import pipeline
from graphsage_dist.config import Config, ModelConfig, TrainConfig
from graphsage_dist.config.compose import compose_settings
from graphsage_dist.deeptrax.walks import Projection
from graphsage_dist.embeddings.search import find_nearest_neighbors
from graphsage_dist.embeddings.table import Embeddings, find_node_rows
from graphsage_dist.errors import InputError
from graphsage_dist.utils.files import update_symlink
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import RunFile

MODEL = ModelConfig(method="deeptrax")


def generate_town_payments(days=range(60), seed=0):
    """Return payments in which account k and merchant k are in town k % 4, and no payment leaves its town."""
    rng = np.random.default_rng(seed)
    accounts = rng.integers(200, size=100 * len(days))
    merchants = 4 * rng.integers(25, size=len(accounts)) + accounts % 4
    return [
        (f"a{account}", f"m{merchant}", 1, day)
        for account, merchant, day in zip(accounts, merchants, np.repeat(days, 100), strict=True)
    ]


def embed_payments(config, rows):
    """Embed a snapshot of `rows` with the latest model, without training."""
    link_latest_snapshot(config, rows)
    return read_embeddings(config, pipeline.embed(config)["run"])


def train_and_embed(config, rows, **train_settings):
    """Train on a snapshot of `rows`, and return the run's name and its embeddings."""
    link_latest_snapshot(config, rows)
    pipeline.train(replace(config, train=TrainConfig(**train_settings)))
    run_name = pipeline.embed(config)["run"]
    return run_name, read_embeddings(config, run_name)


def link_latest_snapshot(config, rows):
    workspace = Workspace.from_config(config)
    update_symlink(
        workspace.snapshots / "latest", write_test_snapshot(workspace.snapshots, build_payment_table(*rows)).directory
    )


def read_embeddings(config, run_name):
    return Embeddings.read(Workspace.from_config(config).get_run(run_name).directory / RunFile.EMBEDDINGS)


def compute_same_town_fraction(embeddings):
    """Return the fraction of each node's ten nearest neighbors that have its own id prefix and town."""
    towns = np.array([node_id[0] + str(int(node_id[1:]) % 4) for node_id in embeddings.nodes["id"].to_pylist()])
    neighbors = find_nearest_neighbors(embeddings.vectors, np.arange(len(towns)), 10)
    return (towns[neighbors.indices] == towns[:, None]).mean()


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 2, st.integers(0, 12)), min_size=1, max_size=12), st.booleans())
def test_walks_follow_exactly_the_edges_of_the_projection(rows, uses_calendar_day):
    def is_within_window(half_day, other_half_day):
        if uses_calendar_day:
            return half_day // 2 == other_half_day // 2
        return abs(half_day - other_half_day) <= 2

    expected_edges = set()
    for token, counterparty, half_day in rows:
        for other_token, other_counterparty, other_half_day in rows:
            if (
                token != other_token
                and counterparty == other_counterparty
                and is_within_window(half_day, other_half_day)
            ):
                expected_edges.add((token, other_token))

    tokens, counterparties, half_days = np.array(rows).T
    window_days = None if uses_calendar_day else 1
    projection = Projection.from_payments(tokens, 5, counterparties, half_days * (DAY_MILLISECONDS // 2), window_days)
    walks = projection.sample_walks(np.flatnonzero(projection.linked_mask).repeat(2000), 2, 0)
    assert {(start, end) for start, end in walks.tolist() if start != end} == expected_edges


def test_projection_memory_is_linear_in_the_payments_of_a_hub():
    count = 300_000
    projection = Projection.from_payments(np.arange(count), count, np.zeros(count, int), np.zeros(count, int), None)
    assert sum(array.nbytes for array in projection) < 24 * count
    assert len(np.unique(projection.sample_walks(np.zeros(1000, int), 2, 0))) > 990


def test_deeptrax_separates_towns_reproducibly_and_continues_from_a_previous_model(tmp_path):
    config = Config(str(tmp_path), model=MODEL)
    rows = generate_town_payments()
    run_name, original = train_and_embed(config, rows)
    assert compute_same_town_fraction(original) > 0.99
    assert pipeline.repeat(config)["identical"]

    later_rows = [*rows, ("a0", "m400", 1, 70), ("a0", "m4", 1, 70), ("a400", "m4", 1, 70)]
    assert compute_same_town_fraction(embed_payments(config, later_rows)) > 0.99
    _, warm_started = train_and_embed(config, later_rows, previous=run_name, warm=True)
    is_changed = (warm_started.vectors[find_node_rows(warm_started.nodes, original.nodes)] != original.vectors).any(1)
    assert set(original.nodes["id"].filter(is_changed).to_pylist()) == {"a0", "m4"}

    _, aligned = train_and_embed(replace(config, seed=1), generate_town_payments(seed=1), previous=run_name)
    assert np.median((aligned.vectors * original.vectors).sum(1)) > 0.9
    with pytest.raises(InputError, match="No two nodes"):
        train_and_embed(config, [("a1", "m1", 1, 0), ("a2", "m2", 1, 0)])


def test_deeptrax_separates_towns_when_senders_and_receivers_have_one_node_type(tmp_path):
    rows = [
        (account, f"a{1000 + int(merchant[1:])}", amount, day)
        for account, merchant, amount, day in generate_town_payments()
    ]
    _, embeddings = train_and_embed(Config(str(tmp_path), model=MODEL), rows)
    assert compute_same_town_fraction(embeddings) > 0.99


def test_brand_names_in_pairs_are_parsed_as_verbatim_strings():
    assert compose_settings(["pairs=[[007,premier inn],[1.50,'a, b']]"]).options.pairs == (
        ("007", "premier inn"),
        ("1.50", "a, b"),
    )


def test_brand_shares_one_embedding_and_documented_cypher_matches_the_commands(config, database, tmp_path):
    rows = build_payment_table(*generate_town_payments())
    rows = rows.set_column(3, "target_type", pa.repeat("merchant", len(rows)))
    rows = rows.set_column(5, "timestamp", pc.add(rows[5], pa.scalar(20_000 * DAY_MILLISECONDS, pa.duration("ms"))))
    pq.write_table(rows, tmp_path / "rows.parquet")
    (tmp_path / "brands.csv").write_text("id,brand\n" + "".join(f"m{index},b{index % 20}\n" for index in range(96)))
    config = replace(config, model=replace(MODEL, brand="brand"))
    result = pipeline.refresh(config, Table(str(tmp_path / "rows.parquet"), nodes=str(tmp_path / "brands.csv")))
    assert result["gap"] > 0.2
    same_brand_nodes = pipeline.similar(config, "m1", top=4)
    assert {node.id for node in same_brand_nodes} == {"m21", "m41", "m61", "m81"}
    assert same_brand_nodes[-1].cosine > 0.99999

    commands = [("brands", "id=b1"), ("analogy", "names=[b0,b1,b4]"), ("direction", "pairs=[[b0,b1],[b4,b5]]")]
    outputs = [parse_csv_output(run_cli(*command, f"workspace={config.workspace}")) for command in commands]
    queries = [text for _, text in read_code_blocks("docs/cypher.md", "cypher")[5:8]]
    parameters = {"id": "b1", "names": ["b0", "b1", "b4"], "pairs": [["b0", "b1"], ["b4", "b5"]]}
    for output, query in zip(outputs, queries, strict=True):
        query_rows = pipeline.cypher(config, query, parameters).rows
        expected = {row["name"]: float(row.get("cosine") or row["place"]) for row in output}
        assert {name: score for name, _, score in query_rows} == pytest.approx(expected, abs=1e-4)
    assert all(int(output[0]["name"][1:]) % 4 == 1 for output in outputs)
    with pytest.raises(InputError, match="'a1' is no brand"):
        pipeline.brands(config, "m1").analogy(["m1", "m2", "a1"], 3)
