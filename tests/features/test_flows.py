"""Flow features, against hand-computed motifs and a brute-force reference."""

import math
from collections import Counter, defaultdict
from itertools import combinations, permutations

import numpy as np
import pyarrow as pa
import pytest

from graphsage_dist.features.aggregates import build_aggregates, compute_signed_log, get_aggregate_names
from graphsage_dist.features.flows import paths, triangles
from graphsage_dist.features.flows.neighbor_means import FLOW_NEIGHBOR_MEAN_NAMES, iter_flow_neighbor_means
from graphsage_dist.features.flows.table import FLOW_FEATURE_NAMES, build_flow_features
from graphsage_dist.features.node_features import read_node_columns
from graphsage_dist.graph.schema import Schema
from graphsage_dist.graph.snapshot import NO_TIME, Transactions
from graphsage_dist.graph.time_range import DAY_MILLISECONDS
from graphsage_dist.graph.view import SnapshotView
from graphsage_dist.graph.writer import GraphData, write_snapshot
from graphsage_dist.utils import arrays

START_DAY = 19_800


def write_rows(directory, rows):
    """Write (source, target, amount, day[, relationship]) rows. A node's type is the first letter of its id."""
    ids = sorted({node for row in rows for node in row[:2]})
    index_by_id = {node: index for index, node in enumerate(ids)}
    rows_by_relationship = defaultdict(list)
    for source, target, amount, day, *relationship in rows:
        time = NO_TIME if day is None else round((START_DAY + day) * DAY_MILLISECONDS)
        amount = np.nan if amount is None else float(amount)
        rows_by_relationship["".join(relationship) or "PAID"].append(
            (index_by_id[source], index_by_id[target], amount, time)
        )
    chunks = [
        (name, Transactions(*map(np.array, zip(*group, strict=True)))) for name, group in rows_by_relationship.items()
    ]
    return write_snapshot(directory, GraphData(pa.table({"id": ids, "type": [i[0] for i in ids]}), lambda: chunks))


def index_by_node(view, tables):
    return {
        node: row
        for index, table in enumerate(tables)
        for node, row in zip(read_node_columns(view, index, ["id"])["id"].to_pylist(), table, strict=True)
    }


def read_features(view):
    rows = index_by_node(view, build_flow_features(view))
    return {node: dict(zip(FLOW_FEATURE_NAMES, row.tolist(), strict=True)) for node, row in rows.items()}


@pytest.fixture
def compute_features(tmp_path):
    return lambda rows: read_features(SnapshotView(write_rows(tmp_path, rows)))


def assert_features(features, **expected):
    assert {name: features[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def generate_rows(seed, row_count=220):
    """Return random rows of three node types, with refunds, self-payments, links, and missing and equal times."""
    rng = np.random.default_rng(seed)
    nodes = [f"{node_type}{index}" for node_type, count in (("a", 9), ("m", 5), ("p", 3)) for index in range(count)]
    rows = []
    for amount in rng.permutation(row_count) + 1:  # distinct, so that the major payments have no ties
        source, target = rng.choice(nodes, 2).tolist()
        day = None if rng.random() < 0.1 else int(rng.integers(24)) / 4
        if rng.random() < 0.1:
            rows.append((source, target, None, None, "OWNS"))
        else:
            sign = -1 if rng.random() < 0.1 else 1
            rows.append((source, target, sign * int(amount), day, str(rng.choice(["PAID", "WIRED"]))))
    return [*rows, ("a99", "a0", 7, 1), ("p99", "a0", None, None, "OWNS")]


def divide(numerator, denominator):
    return numerator / denominator if denominator else 0


def select_payments(rows):
    return [row[:4] for row in rows if row[2] and row[0] != row[1]]


def compute_pair_amounts(rows):
    net_amounts = Counter()
    for source, target, amount, _ in select_payments(rows):
        net_amounts[source, target] += amount
    return +net_amounts  # without the negative ones


def compute_pair_reference(node, nodes, amounts):
    def get_total(a, b):
        return amounts[a, b] + amounts[b, a]

    others = [other for other in nodes if get_total(node, other)]
    closed = [pair for pair in combinations(others, 2) if get_total(*pair)]
    cycles = [min(amounts[node, b], amounts[b, c], amounts[c, node]) for b, c in permutations(others, 2)]
    received = {other: amounts[other, node] for other in others}
    sent = {other: amounts[node, other] for other in others}
    smaller, larger = sorted([sum(received.values()), sum(sent.values())])
    reciprocal = [min(received[other], sent[other]) for other in others]
    expected = {
        "net_inflow": sum(received.values()) - sum(sent.values()),
        "pass_through_amount": smaller,
        "pass_through_fraction": divide(smaller, larger),
        "reciprocal_count": np.count_nonzero(reciprocal),
        "reciprocal_amount": sum(reciprocal),
        "reciprocal_fraction": divide(sum(reciprocal), smaller),
        "triangle_count": len(closed),
        "clustering_coefficient": divide(len(closed), math.comb(len(others), 2)),
        "triangle_amount": sum(min(get_total(node, b), get_total(b, c), get_total(c, node)) for b, c in closed),
        "three_cycle_count": np.count_nonzero(cycles),
        "three_cycle_amount": sum(cycles),
        "round_trip_amount": sum(reciprocal) + sum(cycles),
        "round_trip_fraction": min(divide(sum(reciprocal) + sum(cycles), smaller + larger), 1),
    }
    for side, flows in (("in", received), ("out", sent)):
        total = sum(flows.values())
        triangle_flow = sum(flows[other] for other in set().union(*closed))
        expected |= {
            f"{side}flow": total,
            f"fan_{side}": np.count_nonzero(list(flows.values())),
            f"{side}flow_concentration": sum(divide(amount, total) ** 2 for amount in flows.values()),
            f"same_type_{side}flow_fraction": divide(sum(flows[o] for o in others if o[0] == node[0]), total),
            f"triangle_{side}flow": triangle_flow,
            f"triangle_{side}flow_fraction": divide(triangle_flow, total),
        }
    return expected


def compute_counterparty_reference(node, nodes, amounts):
    matrix = np.array([[amounts[source, target] for target in nodes] for source in nodes], float)
    smaller, larger = np.sort([matrix.sum(0), matrix.sum(1)], axis=0)
    pass_through_fractions = smaller / larger.clip(min=1)
    degrees = np.count_nonzero(matrix + matrix.T, axis=0)
    totals = (matrix + matrix.T)[nodes.index(node)]
    degree = np.count_nonzero(totals)
    is_main = np.eye(len(nodes))[totals.argmax()] * (degree > 0)
    return {
        "exclusive_counterparty_fraction": divide((degrees[totals > 0] == 1).sum(), degree),
        "degree_normalized_amount": (totals / np.sqrt(degree * degrees).clip(min=1)).sum(),
        "layered_amount": totals @ pass_through_fractions,
        "layered_fraction": divide(totals @ pass_through_fractions, totals.sum()),
        "main_counterparty_amount": totals.max(),
        "main_counterparty_degree": is_main @ degrees,
        "main_counterparty_pass_through_fraction": is_main @ pass_through_fractions,
        "main_counterparty_turnover": is_main @ (smaller + larger),
    }


def compute_rank_reference(node, nodes, amounts):
    matrix = np.array([[amounts[source, target] for target in nodes] for source in nodes], float)
    expected = {}
    for name, weights in (("inflow_rank", matrix), ("outflow_rank", matrix.T)):
        ranks = np.ones(len(nodes))
        for _ in range(5):
            ranks = 0.15 + 0.85 * ranks @ (weights / weights.sum(1, keepdims=True).clip(min=1))
        expected[name] = ranks[nodes.index(node)]
    return expected


def compute_path_reference(node, payments):
    def get_major_days(center, side):
        days = {}
        for payment in sorted(payments, key=lambda payment: -payment[2]):
            if payment[side] == center and payment[2] > 0:
                days.setdefault(payment[1 - side], payment[3])
        return list(days.items())[: paths.MAJOR_PAYMENT_COUNT]

    outgoing, incoming = (
        [
            (middle, end, [near_day, far_day])
            for middle, near_day in get_major_days(node, side)
            for end, far_day in get_major_days(middle, side)
            if end != node
        ]
        for side in (0, 1)
    )
    three_cycles = [[*days, day] for _, end, days in outgoing for last, day in get_major_days(node, 1) if last == end]
    four_cycles = [a[2] + b[2][::-1] for a in outgoing for b in incoming if a[1] == b[1] and a[0] != b[0]]
    return {
        "four_cycle_count": len(four_cycles),
        "time_ordered_cycle_count": sum(None not in d and d == sorted(d) for d in three_cycles + four_cycles),
        "scatter_width": max(Counter(end for _, end, _ in outgoing).values(), default=0),
        "gather_width": max(Counter(end for _, end, _ in incoming).values(), default=0),
    }


def compute_timing_reference(node, payments):
    """Track each unit of money separately, which needs integer amounts."""
    sent, received = (
        [(p[3], p[2]) for p in payments if p[side] == node and p[2] > 0 and p[3] is not None] for side in (0, 1)
    )
    unit_days = []
    dwell_days = []
    for day, is_sent, amount in sorted([(d, True, a) for d, a in sent] + [(d, False, a) for d, a in received]):
        if is_sent:
            dwell_days += [day - unit_days.pop() for _ in range(min(amount, len(unit_days)))]
        else:
            unit_days += [day] * amount
    received_amount = sum(amount for _, amount in received)
    expected = {
        "forwarded_fraction": divide(len(dwell_days), received_amount),
        "forwarded_within_day_fraction": divide(sum(days <= 1 for days in dwell_days), received_amount),
        "dwell_days": divide(sum(dwell_days), len(dwell_days)),
    }
    for name, events in (("sent", sent), ("received", received)):
        windows = [[amount for day, amount in events if start <= day < start + 1] for start, _ in events]
        expected[f"{name}_burst_count"] = max(map(len, windows), default=0)
        expected[f"{name}_burst_fraction"] = divide(max(map(sum, windows), default=0), sum(a for _, a in events))
    return expected


@pytest.mark.parametrize(("seed", "row_count"), [(0, 30), (1, 80), (2, 220), (3, 400)])
def test_features_equal_the_brute_force_reference(compute_features, monkeypatch, seed, row_count):
    monkeypatch.setattr(arrays, "CHUNK_ROW_COUNT", 50)
    monkeypatch.setattr(paths, "TASK_NODE_COUNT", 4)
    rows = generate_rows(seed, row_count)
    features = compute_features(rows)
    nodes = list(features)
    amounts = compute_pair_amounts(rows)
    for node in nodes:
        expected = compute_pair_reference(node, nodes, amounts) | compute_rank_reference(node, nodes, amounts)
        expected |= compute_counterparty_reference(node, nodes, amounts)
        expected |= compute_path_reference(node, select_payments(rows))
        expected |= compute_timing_reference(node, select_payments(rows))
        assert features[node] == pytest.approx(expected, rel=1e-4), node


def test_neighbor_means_are_weighted_by_amount_across_types(tmp_path):
    rows = generate_rows(0, 60)
    view = SnapshotView(write_rows(tmp_path, rows))
    tables = zip(build_flow_features(view), build_aggregates(view), strict=True)
    values = index_by_node(view, [np.hstack([compute_signed_log(flows), aggregates]) for flows, aggregates in tables])
    means = index_by_node(view, [np.vstack(list(iter_flow_neighbor_means(view, index))) for index in range(3)])
    amounts = compute_pair_amounts(rows)
    names = [f"log_{name}" for name in FLOW_FEATURE_NAMES] + [name.replace(" ", "_") for name in get_aggregate_names()]
    mean_names = [f"{side}_mean_{name}" for side in ("senders", "receivers") for name in names]
    columns = [mean_names.index(name) for name in FLOW_NEIGHBOR_MEAN_NAMES]
    for node, actual in means.items():
        weights = np.array([[amounts[other, node] for other in values], [amounts[node, other] for other in values]])
        expected = weights @ np.array(list(values.values())) / weights.sum(1, keepdims=True).clip(min=1)
        np.testing.assert_allclose(actual, expected.ravel()[columns], atol=1e-5)


def test_cycle_through_a_merchant_is_time_ordered_only_at_its_origin(compute_features):
    features = compute_features([("a1", "m1", 100, 0), ("m1", "a2", 90, 0.5), ("a2", "a1", 80, 3, "WIRED")])
    for node in features:
        assert_features(features[node], three_cycle_count=1, three_cycle_amount=80, clustering_coefficient=1)
    assert_features(features["a1"], time_ordered_cycle_count=1, forwarded_fraction=0, same_type_inflow_fraction=1)
    assert_features(features["m1"], time_ordered_cycle_count=0, forwarded_within_day_fraction=0.9, dwell_days=0.5)
    assert_features(features["a2"], forwarded_within_day_fraction=0, dwell_days=2.5, same_type_inflow_fraction=0)


def test_scatter_gather_is_counted_at_both_ends(compute_features):
    mules = [f"a{index}" for index in range(5)]
    rows = [("p1", mule, 100, 0) for mule in mules] + [(mule, "p2", 95, 1) for mule in mules]
    features = compute_features([*rows, ("p2", "a9", 400, 2), ("a9", "p1", 400, 3)])
    assert_features(features["p1"], scatter_width=5, fan_out=5, sent_burst_count=5, time_ordered_cycle_count=5)
    assert_features(features["p2"], gather_width=5, inflow_concentration=0.2, four_cycle_count=5)
    assert_features(features["a0"], pass_through_fraction=0.95, four_cycle_count=1, triangle_count=0)


def test_refunds_links_and_self_payments_are_not_flows(compute_features):
    rows = [("a1", "m1", 10.1, 0), ("a1", "m1", 20.2, 1), ("a1", "m1", -30.3, 2), ("a1", "m2", 50, 0)]
    rows += [("a1", "m2", -20, 1), ("a1", "a1", 999, 0), ("p1", "a1", None, None, "OWNS"), ("p1", "m2", 5, 0)]
    features = compute_features([*rows, ("a1", "m3", -5, 0)])
    assert_features(features["a1"], outflow=30, inflow=0, fan_out=1, reciprocal_count=0, triangle_count=0)


def test_graph_with_only_negative_amounts_equals_the_positive_one(compute_features):
    rows = [("a1", "a2", 10, 0), ("a2", "a3", 9, 1), ("a3", "a1", 8, 2)]
    assert compute_features([(a, b, -amount, day) for a, b, amount, day in rows]) == compute_features(rows)


def test_graph_without_amounts_counts_each_transaction_as_one(compute_features):
    features = compute_features([(a, b, None, None) for a, b in (("a1", "a2"), ("a2", "a3"), ("a3", "a1"))])
    assert_features(features["a1"], inflow=1, three_cycle_count=1, time_ordered_cycle_count=0, sent_burst_count=0)


@pytest.mark.parametrize("amounts", [(1e308, 1e308), (1e308, 1e-300), (1e-19, 1e30), (np.inf, -np.inf), (0, 0)])
@pytest.mark.parametrize("days", [(0, 0), (-700_000, 2_900_000)])
def test_extreme_amounts_and_times_give_finite_values(compute_features, amounts, days):
    pairs = permutations(["a1", "a2", "a3", "m1"], 2)
    features = compute_features([(*pair, amounts[index % 2], days[index % 2]) for index, pair in enumerate(pairs)])
    for row in features.values():
        assert np.isfinite(list(row.values())).all()
        assert all(0 <= value <= 1 for name, value in row.items() if name.endswith(("fraction", "concentration")))


def test_empty_node_type_and_view_without_payments_give_tables(tmp_path):
    snapshot = write_rows(tmp_path, [("a1", "a1", 5, 0)])
    view = SnapshotView(snapshot, schema=Schema(("a", "m"), snapshot.schema.edge_types))
    accounts, merchants = build_flow_features(view)
    assert set(np.array(FLOW_FEATURE_NAMES)[accounts[0] != 0]) == {"inflow_rank", "outflow_rank"}
    assert merchants.shape == (0, len(FLOW_FEATURE_NAMES))
    assert [len(list(iter_flow_neighbor_means(view, index))) for index in range(2)] == [1, 0]


def test_later_transactions_change_no_value(tmp_path, compute_features):
    rows = generate_rows(4)
    view = SnapshotView(write_rows(tmp_path, rows), cutoff=(START_DAY + 3) * DAY_MILLISECONDS)
    assert read_features(view) == compute_features([row for row in rows if row[3] is None or row[3] < 3])


def test_unrelated_nodes_and_row_order_change_no_value(compute_features):
    rows = generate_rows(5)
    unrelated_rows = [(source + "x", target + "x", *rest) for source, target, *rest in generate_rows(6)]
    assert compute_features(rows).items() <= compute_features(unrelated_rows + rows[::-1]).items()


def test_triangles_at_hubs_are_exact(compute_features):
    leaves = [f"a{index}" for index in range(5000)]
    rows = [("m1", "m2", 1, 0)] + [row for leaf in leaves for row in ((leaf, "m1", 2, 0), ("m2", leaf, 2, 0))]
    features = compute_features(rows)
    assert_features(features["m1"], triangle_count=5000, three_cycle_count=5000, triangle_inflow=10_000)
    assert {features[leaf]["triangle_count"] for leaf in leaves} == {1}


def test_triangles_in_a_dense_core_are_capped(compute_features):
    size = triangles.MAX_FORWARD_PAIRS + 20
    features = compute_features([(f"a{a}", f"a{b}", 1, 0) for a, b in combinations(range(size), 2)])
    assert 0.5 < sum(row["triangle_count"] for row in features.values()) / (3 * math.comb(size, 3)) < 1
