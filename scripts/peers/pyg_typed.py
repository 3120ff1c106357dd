"""Time a model of the default model's size on PyG's heterogeneous loader and HeteroConv.

A step takes 512 edges of one edge type, which is sampled in proportion to its edge count, and 256 uniform negatives.
The model has fan-out 10 and 10 for each relation, widths 64 → 128 → 18 and a softmax loss. It lacks the default
model's behavior embedding, which favors PyG.
"""

import argparse
import json
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.data import HeteroData
from torch_geometric.loader import LinkNeighborLoader
from torch_geometric.nn import HeteroConv, SAGEConv
from torch_geometric.sampler import NegativeSampling, NeighborSampler
from torch_geometric.utils import trim_to_layer

BATCH_SIZE = 512
NEGATIVE_COUNT = 256
FAN_OUT = [10, 10]
LAYER_WIDTHS = ((64, 128), (128, 18))
TEMPERATURE = 0.25
WARM_UP_STEPS = 5


def read_graph(path: str) -> tuple[HeteroData, list[tuple[str, str, str]]]:
    """Return the graph with a reverse for each edge type, and the forward edge types.

    The file's arrays are named `x-TYPE` for features, and `SOURCE-NAME-TARGET` for edges.
    """
    data = HeteroData()
    forward_types = []
    for key, array in np.load(path).items():
        if key.startswith("x-"):
            data[key.removeprefix("x-")].x = torch.from_numpy(array)
            continue
        source_type, name, target_type = key.split("-")
        edge_index = torch.from_numpy(array.T.astype(np.int64, order="C"))
        data[source_type, name, target_type].edge_index = edge_index
        data[target_type, f"{name}_by", source_type].edge_index = edge_index.flip(0)
        forward_types.append((source_type, name, target_type))
    return data, forward_types


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", help="Read this .npz file, which `scripts/benchmark bank --export` writes.")
    parser.add_argument("steps", type=int, help="Train for this many steps.")
    options = parser.parse_args()

    data, forward_types = read_graph(options.graph)
    loader_options = {
        "neighbor_sampler": NeighborSampler(data, FAN_OUT),
        "batch_size": BATCH_SIZE,
        "shuffle": True,
        "neg_sampling": NegativeSampling("binary", NEGATIVE_COUNT / BATCH_SIZE),
    }
    loaders = [iter(LinkNeighborLoader(data, FAN_OUT, edge_type, **loader_options)) for edge_type in forward_types]
    layers = torch.nn.ModuleList(
        HeteroConv({edge_type: SAGEConv(*widths) for edge_type in data.edge_types}) for widths in LAYER_WIDTHS
    )
    optimizer = torch.optim.Adam(layers.parameters(), lr=3e-3)
    edge_counts = np.array([data[edge_type].num_edges for edge_type in forward_types])
    rng = np.random.default_rng(0)

    step_end_times = []
    for edge_type_index in rng.choice(len(forward_types), options.steps, p=edge_counts / edge_counts.sum()):
        batch = next(loaders[edge_type_index])
        hidden = {node_type: F.dropout(x) for node_type, x in batch.x_dict.items()}
        edges = batch.edge_index_dict
        for depth, layer in enumerate(layers):
            hidden, edges, _ = trim_to_layer(
                depth, batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict, hidden, edges
            )
            if depth > 0:
                hidden = {node_type: x.relu() for node_type, x in hidden.items()}
            hidden = layer(hidden, edges)
        edge_type = forward_types[edge_type_index]
        source_type, _, target_type = edge_type
        sources, targets = batch[edge_type].edge_label_index
        scores = F.normalize(hidden[source_type][sources[:BATCH_SIZE]]) @ F.normalize(hidden[target_type][targets]).T
        optimizer.zero_grad()
        F.cross_entropy(scores / TEMPERATURE, torch.arange(len(scores))).backward()
        optimizer.step()
        step_end_times.append(time.perf_counter())
    timed_seconds = step_end_times[-1] - step_end_times[WARM_UP_STEPS - 1]
    print(json.dumps({"edges_per_second": round((options.steps - WARM_UP_STEPS) * BATCH_SIZE / timed_seconds)}))


if __name__ == "__main__":
    main()
