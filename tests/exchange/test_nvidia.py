"""Export to NVIDIA's directory layout, and ingest from it."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from conftest import run_cli, write_test_snapshot
from graphsage_dist.loaders.formats import delimited
from graphsage_dist.loaders.nvidia import NvidiaFolder

from graphsage_dist import pipeline
from graphsage_dist.config import ExportConfig, FeaturesConfig
from graphsage_dist.config.compose import compose_settings
from graphsage_dist.errors import InputError
from graphsage_dist.exchange.nvidia import write_nvidia_dataset
from graphsage_dist.graph.view import build_training_view
from graphsage_dist.utils import arrays

EDGE_TABLE = "edges/user_to_merchant"


def write_example_layout(directory):
    """Write a layout with both periods. The last user has no edge, and many edges share their endpoints."""
    rng = np.random.default_rng(0)
    for period, user_count, edge_count in ((directory, 120, 900), (directory / "test_gnn", 30, 100)):
        tables = {
            "nodes/user": {"age": rng.normal(size=user_count), "flag": rng.integers(2, size=user_count)},
            "nodes/merchant": {"size": rng.normal(size=11) * 1e-7},
            EDGE_TABLE: {"src": rng.integers(user_count - 1, size=edge_count), "dst": np.arange(edge_count) % 11},
            f"{EDGE_TABLE}_attr": {"Amount": rng.normal(size=edge_count), "chip": rng.random(edge_count) < 0.5},
            f"{EDGE_TABLE}_label": {"Fraud": rng.integers(2, size=edge_count)},
        }
        for name, columns in tables.items():
            (period / name).parent.mkdir(parents=True, exist_ok=True)
            pyarrow.csv.write_csv(pa.table(columns), period / f"{name}.csv")
    (directory / "test_gnn/nodes/user_feature_mask.csv").write_text("0\n1\n")
    return directory


def read_csv_array(directory, name):
    text = (directory / f"{name}.csv").read_text().replace("true", "1").replace("false", "0")
    return np.loadtxt(text.splitlines()[1:], delimiter=",", ndmin=2)


def count_edges(directory):
    """Count the edges by their endpoints' features, their attributes and their label."""
    user_rows, merchant_rows = read_csv_array(directory, EDGE_TABLE).astype(int).T
    columns = [
        read_csv_array(directory, "nodes/user")[user_rows],
        read_csv_array(directory, "nodes/merchant")[merchant_rows],
        read_csv_array(directory, f"{EDGE_TABLE}_attr"),
        read_csv_array(directory, f"{EDGE_TABLE}_label"),
    ]
    return Counter(map(tuple, np.hstack(columns)))


def test_ingest_and_export_round_trip_preserves_every_node_and_edge(config, database, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 2048)
    monkeypatch.setattr(arrays, "CHUNK_ROW_COUNT", 200)
    original = write_example_layout(tmp_path / "in")
    preset = compose_settings(["data=nvidia"]).config
    config = replace(config, features=replace(preset.features, sketch_rounds=1))
    for source, target in ((original, tmp_path / "out"), (tmp_path / "out", tmp_path / "again")):
        database.query("MATCH (n) DETACH DELETE n")
        assert pipeline.ingest(config, NvidiaFolder(str(source)))["added"] == 1000
        assert pipeline.snapshot(config)["nodes"] == 120 + 30 + 22
        result = run_cli(
            "export", "data=nvidia", "features.sketch_rounds=1", f"export.to={target}", f"workspace={config.workspace}"
        )
        assert json.loads(result.stdout)["label"] == "Fraud"
        for period in (".", "test_gnn"):
            assert count_edges(target / period) == count_edges(original / period)
            np.testing.assert_array_equal(
                read_csv_array(target / period, "nodes/user"), read_csv_array(original / period, "nodes/user")
            )
    assert build_training_view(pipeline.open_snapshot(config), 0.05).topology.node_counts == [11, 119]
    selected_columns = pipeline.open_snapshot(config).select_feature_columns(config.features)
    assert selected_columns.transaction_column_names == ["Amount", "chip"]


def test_export_splits_by_time_and_reads_back_as_the_same_payments(tmp_path, bank, bank_transactions):
    rows = bank_transactions.append_column("is_fraud", pa.compute.greater(bank_transactions["amount"], 100))
    snapshot = write_test_snapshot(tmp_path, rows, bank.attributes(), include_extra_columns=True)
    features = FeaturesConfig(attributes=("region",), transactions=("channel",))
    output_directory = tmp_path / "out"
    with pytest.raises(InputError, match=r"export\.labelled=core-PAID->merchant"):
        write_nvidia_dataset(snapshot, features, ExportConfig(), output_directory)
    export = ExportConfig(labelled="core-PAID->merchant", test_from="2024-10-01")
    write_nvidia_dataset(snapshot, features, export, output_directory)
    with pytest.raises(InputError, match="exists already"):
        write_nvidia_dataset(snapshot, features, export, output_directory)

    assert {path.stem for path in (output_directory / "nodes").iterdir()} == {"core", "noncore", "foreign", "merchant"}
    for period, is_test in ((output_directory, False), (output_directory / "test_gnn", True)):
        id_table = pq.read_table(period / "ids/core_PAID_merchant.parquet")
        assert set(id_table["timestamp"].to_numpy() >= np.datetime64("2024-10-01")) == {is_test}
        assert (
            read_csv_array(period, "edges/core_PAID_merchant_label")[:, 0] == (id_table["amount"].to_numpy() > 100)
        ).all()
        assert (
            np.corrcoef(read_csv_array(period, "edges/core_PAID_merchant_attr")[:, 0], np.log1p(id_table["amount"]))[
                0, 1
            ]
            > 0.95
        )
    assert abs(read_csv_array(output_directory, "nodes/core").mean(0)).max() < 0.1
    mask = np.loadtxt(output_directory / "test_gnn/edges/core_PAID_merchant_feature_mask.csv")
    assert len(mask) == read_csv_array(output_directory, "edges/core_PAID_merchant_attr").shape[1] > len(set(mask)) == 2
    assert not any(
        "fraud" in path.read_text()[:9999] for path in output_directory.rglob("*.csv") if "label" not in path.name
    )

    def count_payments(tables):
        columns = ["source", "source_type", "target", "target_type", "relationship", "amount", "timestamp"]
        return Counter(row for batch in tables for row in zip(*batch.select(columns).to_pydict().values(), strict=True))

    assert count_payments(batch for batch, _ in NvidiaFolder(str(output_directory)).transactions()) == count_payments(
        [rows]
    )


@pytest.mark.parametrize(
    ("name", "edit_text", "message"),
    [
        (f"{EDGE_TABLE}_label", lambda text: text[:-2], "label.csv has fewer rows"),
        (EDGE_TABLE, lambda text: text.replace(",0\n", ",11\n", 1), "edge 1: dst is no row"),
        ("nodes/user", lambda text: text.replace("\n", "\n\n", 1), "blank row"),
        ("nodes/merchant", lambda text: text + "big\n", "row 13, column 'size'"),
    ],
)
def test_inconsistent_or_malformed_tables_are_rejected(tmp_path, name, edit_text, message):
    path = write_example_layout(tmp_path) / f"{name}.csv"
    path.write_text(edit_text(path.read_text()))
    with pytest.raises(InputError, match=message):
        pipeline.inspect(NvidiaFolder(str(tmp_path)))


def test_parquet_table_and_trailing_blank_line_do_not_change_the_inspection(tmp_path):
    before = pipeline.inspect(NvidiaFolder(str(write_example_layout(tmp_path))))
    path = tmp_path / f"{EDGE_TABLE}_attr.csv"
    pq.write_table(pyarrow.csv.read_csv(path), path.with_suffix(".parquet"))
    path.unlink()
    with (tmp_path / "nodes/merchant.csv").open("a") as file:
        file.write("\n")
    assert pipeline.inspect(NvidiaFolder(str(tmp_path))) == before
