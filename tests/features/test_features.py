"""Aggregate features, column encoders, scaling and the positional encoding."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from conftest import DAY_MILLISECONDS, build_payment_table, write_test_snapshot
from hypothesis import given
from hypothesis import strategies as st

from graphsage_dist.config import FeaturesConfig, ModelConfig
from graphsage_dist.errors import InputError
from graphsage_dist.features.aggregates import get_aggregate_names
from graphsage_dist.features.column_encoder import ColumnEncoder
from graphsage_dist.features.flows.names import FLOW_INPUT_NAMES
from graphsage_dist.features.node_features import (
    build_behavior_features,
    build_node_inputs,
    build_raw_features,
    fit_feature_scaler,
    get_behavior_feature_names,
)
from graphsage_dist.features.scaling import FeatureScaler
from graphsage_dist.graph.adjacency import NEIGHBOR_CHUNK_SIZE, Adjacency
from graphsage_dist.graph.schema import AGGREGATE_FEATURE_COUNT
from graphsage_dist.graph.snapshot import NO_TIME
from graphsage_dist.graph.view import SnapshotView

FEATURES = FeaturesConfig()


def build_inputs(view, features=FEATURES):
    return build_node_inputs(view, features, ModelConfig(), fit_feature_scaler(view, features))


def test_neighbor_mean_is_correct_for_hub_leaf_and_isolated_nodes(monkeypatch):
    monkeypatch.setitem(NEIGHBOR_CHUNK_SIZE, "cpu", 1024)
    table = torch.randn(5000, 3)
    adjacency = Adjacency(torch.tensor([0, 5000, 5000, 5001, 5001]), torch.tensor([*range(5000), 7], dtype=torch.int32))
    expected = torch.stack([table.mean(0), torch.zeros(3), table[7], torch.zeros(3)])
    torch.testing.assert_close(adjacency.average_neighbors(table), expected)
    torch.testing.assert_close(adjacency.slice_nodes(slice(1, 4)).average_neighbors(table), expected[1:])


def test_aggregates_match_hand_computed_values(tmp_path):
    view = SnapshotView(
        write_test_snapshot(
            tmp_path, build_payment_table(("a1", "m1", 10, 0), ("a1", "m1", 30, 1), ("a1", "m2", -5, 4))
        )
    )
    [sent, received] = build_raw_features(view, FEATURES).aggregates[0].reshape(2, AGGREGATE_FEATURE_COUNT // 2)
    np.testing.assert_allclose(sent[:5], [1, np.log(4), np.log(3), np.log(4 / 3), np.log(36)], rtol=1e-6)
    assert not received.any()


def test_training_inputs_do_not_depend_on_anything_after_the_cutoff(tmp_path, bank_transactions):
    early = bank_transactions.slice(0, 15_000)
    cutoff = early["timestamp"][-1].value // 1000 + 1
    cutoff_view = SnapshotView(write_test_snapshot(tmp_path, bank_transactions), cutoff)
    early_view = SnapshotView(write_test_snapshot(tmp_path, early))
    torch.testing.assert_close(build_inputs(cutoff_view), build_inputs(early_view), rtol=0, atol=0)
    torch.testing.assert_close(cutoff_view.topology.get_adjacency(0), early_view.topology.get_adjacency(0))


def test_positional_encoding_is_stable_when_the_window_grows(bank_snapshot):
    full_view = SnapshotView(bank_snapshot)
    early_view = SnapshotView(bank_snapshot, np.datetime64("2024-12-01", "ms").astype(int))
    before = build_raw_features(early_view, FEATURES).positional_encodings[0]
    after = build_raw_features(full_view, FEATURES).positional_encodings[0][early_view.get_node_indices(0)]
    assert np.median((before * after).mean(1)) > 0.8


def test_inputs_include_only_the_selected_attributes(tmp_path, bank_transactions, bank_snapshot):
    torch.testing.assert_close(
        build_inputs(SnapshotView(bank_snapshot)),
        build_inputs(SnapshotView(write_test_snapshot(tmp_path, bank_transactions))),
    )
    assert (
        build_inputs(SnapshotView(bank_snapshot), FeaturesConfig(attributes=("region",))).structural[0].shape[1]
        == 64 + 4 + 1
    )  # encoding, regions, missing flag
    with pytest.raises(InputError, match="'age'"):
        build_inputs(SnapshotView(bank_snapshot), FeaturesConfig(attributes=("age",)))


def test_fitted_scaler_transforms_unseen_and_missing_values():
    scaler = FeatureScaler.fit(
        [np.zeros((4, 0))], [pa.table({"age": [10, 30, None, None], "kind": ["x", "y", "x", "y"]})]
    )
    scaled = scaler.transform_nodes(0, np.zeros((2, 0)), pa.table({"age": [1000, None], "kind": ["new", "x"]}))
    np.testing.assert_array_equal(scaled, [[1, -1, -1, -1, 0], [0, 1, 1, -1, 0]])


def test_numbers_are_clipped_at_a_percentile_but_a_rare_flag_is_kept():
    income = pa.chunked_array([[*range(999), 10**9]])
    flag = pa.chunked_array([[0] * 999 + [1]])
    assert ColumnEncoder.fit("income", income).encode(income)[:, 0].max() == pytest.approx(994, abs=1)
    assert np.flatnonzero(ColumnEncoder.fit("flag", flag).encode(flag)[:, 0]) == [999]
    sizes = pa.chunked_array([np.random.default_rng(0).lognormal(0, 2, 1000)])
    assert ColumnEncoder.fit("size", sizes).kind == "skewed"
    with pytest.raises(InputError, match="also 'about 5'"):
        ColumnEncoder.fit("size", pa.chunked_array([*sizes.cast(pa.string()).chunks, ["about 5"]]))


def test_time_of_day_and_weekday_are_encoded_cyclically():
    times = pa.chunked_array([["2025-01-05T23:59", "2025-01-12 00:01:00", "2025-01-06T12:00Z[Europe/London]", None]])
    encoder = ColumnEncoder.fit("opened", times)
    late, early, noon, missing = encoder.encode(times)
    assert encoder.output_names[1:3] == ["opened hour cos", "opened hour sin"]
    np.testing.assert_allclose(late[1:], early[1:], atol=0.01)
    assert (noon[1], missing[-1]) == (-1, 1)
    assert np.linalg.norm(noon[3:5] - late[3:5]) == pytest.approx(2 * np.sin(np.pi / 7))


def test_links_without_amount_or_time_change_only_degree_features(tmp_path):
    rows = build_payment_table(("a1", "m1", 10, 0), ("a1", "m1", 30, 1))
    links = rows.set_column(4, "amount", pa.array([np.nan] * 2)).set_column(2, "target", [["m2"] * 2])
    links = links.set_column(5, "timestamp", pa.array([NO_TIME] * 2, rows["timestamp"].type))

    def compute_sender_aggregates(table):
        [sender_row] = build_raw_features(SnapshotView(write_test_snapshot(tmp_path, table)), FEATURES).aggregates[0]
        return dict(zip(get_aggregate_names(), sender_row, strict=True))

    without_links = compute_sender_aggregates(rows)
    with_links = compute_sender_aggregates(pa.concat_tables([rows, links]))
    changed_names = {name for name in without_links if without_links[name] != with_links[name]}
    assert changed_names == {"sent parties", "sent repeats"}


def test_edge_column_means_use_only_transactions_before_the_cutoff(tmp_path):
    rows = build_payment_table(("a1", "m1", 1, 0), ("a1", "m1", 1, 1), ("a1", "m2", 1, 2), ("a1", "m2", 1, 9))
    rows = rows.append_column("channel", [["web", "till", "web", "phone"]]).append_column("fee", [[1, None, 1, 500]])
    features = FeaturesConfig(transactions=("*", "timestamp"))
    snapshot = write_test_snapshot(tmp_path, rows, include_extra_columns=True)
    early = SnapshotView(snapshot, 5 * DAY_MILLISECONDS)
    scaler = fit_feature_scaler(early, features)
    assert scaler == fit_feature_scaler(
        SnapshotView(write_test_snapshot(tmp_path, rows[:3], include_extra_columns=True)), features
    )
    names = get_behavior_feature_names(features, scaler.transactions)
    for view, web_fraction, missing_fraction in ((early, 2 / 3, 1 / 3), (SnapshotView(snapshot), 2 / 4, 1 / 4)):
        sent = dict(zip(names, build_behavior_features(view, features, scaler.transactions)[0][0], strict=True))
        assert [sent[f"sent {name}"] for name in ("channel is web", "fee", "fee missing")] == pytest.approx(
            [web_fraction, 1, missing_fraction]
        )
    assert "sent timestamp weekday sin" in names
    assert all(
        x.isfinite().all()
        for x in build_node_inputs(SnapshotView(snapshot), features, ModelConfig(), scaler).structural
    )


@pytest.mark.parametrize("behaviour_dimensions", [0, 12])
def test_flow_features_follow_the_aggregates_only_if_enabled(tmp_path, behaviour_dimensions):
    rows = build_payment_table(("a1", "a2", 10, 0), ("a2", "a3", 9, 1), ("a3", "a1", 8, 2), ("a3", "a4", 1, 3))
    rows = rows.append_column("fee", [[1, 2, 3, 4]])
    view = SnapshotView(write_test_snapshot(tmp_path, rows, include_extra_columns=True))
    model = ModelConfig(behaviour_dimensions=behaviour_dimensions)

    def build_tables(flows):
        features = FeaturesConfig(transactions=("fee",), flows=flows)
        inputs = build_node_inputs(view, features, model, fit_feature_scaler(view, features))
        return [table.numpy() for table in (*inputs.behavior, *inputs.structural)]

    plain_table, *plain_others = build_tables(flows=False)
    assert not list(view.directory.glob("flows*"))
    table, *others = build_tables(flows=True)
    flow_columns = AGGREGATE_FEATURE_COUNT + np.arange(len(FLOW_INPUT_NAMES))
    np.testing.assert_array_equal(np.delete(table, flow_columns, axis=1), plain_table)
    np.testing.assert_array_equal(others, plain_others)
    triangle_counts = table[:, flow_columns[FLOW_INPUT_NAMES.index("triangle_count")]]
    assert sorted(triangle_counts) == pytest.approx([-(3**0.5), *[3**-0.5] * 3])  # the z-scores of 0, 1, 1 and 1


def test_label_values_do_not_affect_the_inputs(tmp_path, bank_transactions):
    features = FeaturesConfig(attributes=("*",), transactions=("*",), sketch_rounds=1)
    inputs_by_seed = []
    for seed in (0, 1):
        labels = np.random.default_rng(seed).integers(2, size=len(bank_transactions))
        snapshot = write_test_snapshot(
            tmp_path, bank_transactions.append_column("is_fraud", [labels]), include_extra_columns=True
        )
        inputs_by_seed.append(build_inputs(SnapshotView(snapshot), features))
    torch.testing.assert_close(*inputs_by_seed, rtol=0, atol=0)
    assert inputs_by_seed[0].behavior[0].shape[1] > AGGREGATE_FEATURE_COUNT + len(FLOW_INPUT_NAMES)


NODE_IDS = st.sampled_from(["a1", "a2", "a3", "b1", "b2"])


@given(st.lists(st.tuples(NODE_IDS, NODE_IDS, st.floats(-1e90, 1e90), st.integers(0, 3)), min_size=1, max_size=8))
def test_inputs_are_finite_on_any_tiny_graph(tmp_path, rows):
    snapshot = write_test_snapshot(tmp_path, build_payment_table(*rows))
    first_day = min(day for *_, day in rows)
    for view in (SnapshotView(snapshot), SnapshotView(snapshot, first_day * DAY_MILLISECONDS + 1)):
        assert all(x.isfinite().all() for tables in build_inputs(view) for x in tables)
