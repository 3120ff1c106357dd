"""The content of the pages, and how a browser displays them."""

import html
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from browser import MARKUP, count_plots, list_plot_labels, render_in_browser
from conftest import write_test_snapshot
from stored_workspaces import STORED_DIRECTORY

from graphsage_dist import pipeline
from graphsage_dist.config import Config, TrainConfig
from graphsage_dist.embeddings.search import find_nearest_neighbors
from graphsage_dist.reporting.page import read_script_data, render_fraud_page
from graphsage_dist.reporting.projection_plot import build_projection_plot
from graphsage_dist.reporting.umap import compute_umap
from graphsage_dist.utils.files import update_symlink

# Changes the colouring, zooms with the wheel and hovers over a point, and appends what it observes to the page.
MAP_PROBE = """<script type="module">
const map = document.getElementById("map");
const getColors = () => [...map.querySelectorAll(".point")].map((point) => point.style.fill).join();
const getWidth = () => map.layout.xaxis.range[1] - map.layout.xaxis.range[0];
const sleep = () => new Promise((resolve) => setTimeout(resolve, 500));
const initialColors = getColors();
const select = document.getElementById("coloring");
select.selectedIndex = 1;
select.dispatchEvent(new Event("change"));
const isRecolored = getColors() !== initialColors;

const initialWidth = getWidth();
const box = map.querySelector(".point").getBoundingClientRect();
const pointer = { clientX: box.x + box.width / 2, clientY: box.y + box.height / 2, bubbles: true };
const dragLayer = map.querySelector(".nsewdrag");
dragLayer.dispatchEvent(new WheelEvent("wheel", { ...pointer, deltaY: -400 }));
await sleep();
dragLayer.dispatchEvent(new MouseEvent("mousemove", pointer));
await sleep();

const hoverLabel = map.querySelector(".hovertext text");
const hoverTitle = (hoverLabel.querySelector(".line") ?? hoverLabel).textContent;
const output = document.createElement("output");
output.textContent = JSON.stringify({ isRecolored, isZoomed: getWidth() < initialWidth, hoverTitle });
document.body.append(output);
</script>"""


def generate_clusters(point_count):
    """Return the cluster labels and the unit vectors of six clusters."""
    rng = np.random.default_rng(0)
    labels = rng.integers(6, size=point_count)
    vectors = rng.normal(size=(6, 32))[labels] + 0.5 * rng.normal(size=(point_count, 32))
    return labels, (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def append_markup(table, *column_names):
    for name in column_names:
        column = pc.binary_join_element_wise(table[name], MARKUP, "")
        table = table.set_column(table.schema.get_field_index(name), name, column)
    return table


def append_script(page_path, script):
    content, closing_tag, remainder = page_path.read_text().rpartition("</body>")
    page_path.write_text(content + script + closing_tag + remainder)


def test_umap_separates_clusters_and_preserves_neighbors():
    labels, vectors = generate_clusters(600)
    points = compute_umap(vectors)
    projected_neighbors = np.linalg.norm(points[:, None] - points, axis=2).argsort(1)[:, 1:11]
    assert (labels[projected_neighbors] == labels[:, None]).mean() > 0.99
    nearest_neighbors = find_nearest_neighbors(vectors, np.arange(600), 1).indices
    assert (projected_neighbors == nearest_neighbors).any(1).mean() > 0.4  # 0.1 by chance
    np.testing.assert_array_equal(points, compute_umap(vectors))


def test_agreement_exceeds_chance_only_for_an_informative_attribute():
    labels, vectors = generate_clusters(600)
    nodes = pa.table({"id": list(map(str, range(600))), "type": ["a"] * 600, "real": labels, "random": np.arange(600)})
    colorings = build_projection_plot([nodes], [vectors])["colourings"]
    _, informative, random = (coloring["agreement"] for coloring in colorings)
    assert informative["shared"] > 0.99 and informative["chance"] < 0.2
    assert abs(random["shared"] - random["chance"]) < 0.03


def test_report_works_offline_and_displays_markup_as_text(tmp_path, bank, bank_transactions):
    rows = append_markup(bank_transactions, "source", "target", "source_type", "target_type")
    attributes = append_markup(bank.attributes(), "id", "region").rename_columns({"region": MARKUP})
    update_symlink(
        tmp_path / "snapshots/latest", write_test_snapshot(tmp_path / "snapshots", rows, attributes).directory
    )
    config = Config(workspace=str(tmp_path), train=TrainConfig(max_steps=20, validate_every=10))
    pipeline.train(config)
    pipeline.embed(config)
    page_path = Path(pipeline.report(config)["report"])
    plot = read_script_data(page_path.read_text(), "report")["map"]
    append_script(page_path, MAP_PROBE)

    elements = render_in_browser(page_path, tmp_path)

    probe = json.loads(html.unescape(re.search("<output>(.*)</output>", elements)[1]))
    assert probe["isRecolored"] and probe["isZoomed"]
    assert probe["hoverTitle"] in map(" ".join, zip(plot["ids"], plot["types"], strict=True))
    assert "<title>Embedding report</title>" in elements
    assert elements.count("&lt;/script&gt;&lt;img") > 50
    assert f"merchant{MARKUP}" in list_plot_labels(elements)
    panel_count = len(plot["colourings"][1]["values"])
    assert count_plots(elements) == 1 + panel_count + 5  # the map, its panels and the charts
    assert "20,000" in elements
    metrics = read_script_data(page_path.read_text(), "report")["metrics"]
    assert f"<b>{100 * metrics['recall_at_100']:.3g}%</b>recall at 100 of {metrics['candidates']:,}" in elements
    assert elements.count("<td>Held out, ") == 1 + sum(
        bool(item["new_pairs"]) for item in metrics["edge_types"].values()
    )


def test_fraud_page_draws_opened_alerts_and_displays_markup_as_text(tmp_path):
    study_text = (STORED_DIRECTORY / "2-fraud/fraud/latest/fraud.json").read_text()
    study = json.loads(study_text.replace('"c33"', json.dumps(MARKUP)))
    page_path = tmp_path / "report.html"
    page_path.write_text(render_fraud_page(study))
    append_script(page_path, '<script type="module">document.querySelectorAll("details")[1].open = true</script>')

    elements = render_in_browser(page_path, tmp_path)

    assert count_plots(elements) == 2
    assert f"{MARKUP[:9]}…{MARKUP[-9:]}" in list_plot_labels(elements)
    assert {"58.69", "8.13"} <= set(list_plot_labels(elements))  # the amounts of the payment and of a cited edge
    assert elements.count("annotation-arrow-g") > len(study["explanations"][0]["edges"])
    assert f"<summary>1. card {html.escape(MARKUP, quote=False)}" in elements
    assert study["verdict"] in elements


def test_fraud_page_groups_alerts_by_ring_and_names_each_population():
    study = json.loads((STORED_DIRECTORY / "2-fraud/fraud/latest/fraud.json").read_text())
    explanation = study["explanations"][0] | {"reasons": [{"text": MARKUP, "contribution": 1.5}]}
    rings = [{"ring_id": 1, "ring_size": 7}, {"ring_id": 2, "ring_size": 1}, {"ring_id": 1, "ring_size": 7}]
    metrics = study["models"]["tabular"]
    calibration_bin = {"from": 0, "to": 0.5, "cases": 9, "mean_score": 0.25, "fraud_rate": 0.125}
    study |= {
        "explanations": [explanation | {"alert": explanation["alert"] | ring} for ring in rings],
        "model": "tabular",
        "selected": metrics,
        "validation": {"method": "a later period", "cases": 80, "frauds": 8, "pr_auc": {"tabular": 0.5}},
        "reviewed": {"cases": 60, "frauds": 6, "models": {"tabular": metrics, "selected": metrics}},
        "calibration_report": {"mean_score": 0.25, "fraud_rate": 0.125, "brier": 0.1, "bins": [calibration_bin]},
    }

    page_text = render_fraud_page(study)

    assert re.findall(r"<summary>(\d)\. ", page_text) == ["1", "3", "2"]
    assert re.findall(r"<h4>Ring \d: \d", page_text) == ["<h4>Ring 1: 7"]
    assert MARKUP not in page_text and "<td>+1.50</td>" in page_text
    assert page_text.count("<td>scores of the alerts</td>") == 2
    assert (
        "without a label counts as no fraud" in page_text and "6 frauds among 60 cases that have a label" in page_text
    )
    assert "<td>tabular (selected)</td><td>0.500</td>" in page_text
    assert "<td>0% to 50%</td><td>9</td><td>25%</td><td>12.5%</td>" in page_text
