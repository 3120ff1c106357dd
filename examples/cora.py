"""Train a supervised GraphSAGE in plain PyG, on a graph that graphsage-dist loads into Neo4j and samples.

Usage: python examples/cora.py planetoid.npz
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from graphsage_dist.loaders.table import Columns, Table
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE

from graphsage_dist import pipeline
from graphsage_dist.config import Config, FeaturesConfig
from graphsage_dist.exchange.pyg import Graph

CITES = ("paper", "CITES", "paper")
SPLITS = ("train", "val", "test")
EPOCH_COUNT = 100


def write_tables(arrays: dict[str, np.ndarray], directory: Path) -> Table:
    """Write the papers and the citations as Parquet files, and return the loader that reads them."""
    split = np.full(len(arrays["y"]), "none", object)
    for name in SPLITS:
        split[arrays[f"{name}_idx"]] = name
    papers = {"id": range(len(split)), "topic": arrays["y"], "split": split}
    for index, column in enumerate(arrays["x"].T.astype(float)):
        papers[f"word {index}"] = pa.array(column, mask=column == 0)  # null if the paper lacks the word
    pq.write_table(pa.table(papers), directory / "papers")
    pq.write_table(pa.table(list(arrays["edge_index"]), ["source", "target"]), directory / "citations")
    return Table(
        str(directory / "citations"),
        Columns(amount=None, timestamp=None),
        source_type="paper",
        target_type="paper",
        relationship="CITES",
        nodes=str(directory / "papers"),
        labels=("topic",),
    )


def load_graph(path: str, directory: Path) -> Graph:
    """Load the .npz file into a new Neo4j database under `directory`, and return its snapshot as a PyG graph."""
    config = Config(workspace=str(directory / "workspace"), features=FeaturesConfig(attributes=("word *",)))
    pipeline.start_database(config)
    try:
        pipeline.ingest(config, write_tables(dict(np.load(path)), directory))
        pipeline.snapshot(config)
    finally:
        pipeline.stop_database(config)
    return Graph(pipeline.open_snapshot(config), config.features, raw=True)


def train_classifier(graph: Graph) -> float:
    """Train a topic classifier, and return its test accuracy at the epoch with the best validation accuracy."""
    papers = graph.nodes("paper")
    data = graph.data
    data["paper"].y = torch.tensor(papers["topic"].to_numpy())
    data["paper"].x = F.normalize(data["paper"].x, p=1)
    masks = {name: torch.tensor(papers["split"].to_numpy() == name) for name in SPLITS}

    torch.manual_seed(0)
    topic_count = int(data["paper"].y.max()) + 1
    model = GraphSAGE(data["paper"].x.shape[1], 64, 2, topic_count, dropout=0.5, root_weight=False)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)

    def compute_logits(subgraph: HeteroData) -> torch.Tensor:
        return model(subgraph["paper"].x, subgraph[CITES].edge_index)  # the file has each citation in both directions

    loader = graph.loader("paper", masks["train"], num_neighbors=[10, 5], batch_size=140, shuffle=True)
    accuracies = []
    for _ in range(EPOCH_COUNT):
        model.train()
        for batch in loader:
            seed_count = batch["paper"].batch_size
            optimizer.zero_grad()
            F.cross_entropy(compute_logits(batch)[:seed_count], batch["paper"].y[:seed_count]).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            is_correct = (compute_logits(data).argmax(1) == data["paper"].y).float()
        accuracies.append({name: is_correct[mask].mean().item() for name, mask in masks.items()})
    return max(accuracies, key=lambda accuracy: accuracy["val"])["test"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="Read x, y, edge_index, train_idx, val_idx and test_idx from this .npz file.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        graph = load_graph(options.path, Path(temporary_directory))
        print(f"test accuracy {train_classifier(graph):.3f}")


if __name__ == "__main__":
    main()
