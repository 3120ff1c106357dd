"""Time the training benchmark's model on PyG, with its compiled sampler and trimmed layers."""

import argparse
import json
import time
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.loader import LinkNeighborLoader
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import to_torch_csr_tensor

BATCH_SIZE = 1024
WARM_UP_STEPS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", help="Read the arrays src, dst and x from this .npz file.")
    parser.add_argument("steps", type=int, help="Train for this many steps.")
    options = parser.parse_args()

    arrays = np.load(options.graph)
    pairs = torch.from_numpy(np.stack([arrays["src"], arrays["dst"]]))
    x = torch.from_numpy(arrays["x"])
    data = Data(x, torch.cat([pairs, pairs.flip(0)], dim=1))
    loader = LinkNeighborLoader(
        data, [20, 10], pairs, batch_size=BATCH_SIZE, shuffle=True, neg_sampling={"mode": "triplet"}
    )
    model = GraphSAGE(32, 128, num_layers=2, out_channels=32)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    step_end_times = []
    for batch in islice(loader, options.steps):
        embeddings = model(
            batch.x,
            batch.edge_index,
            num_sampled_nodes_per_hop=batch.num_sampled_nodes,
            num_sampled_edges_per_hop=batch.num_sampled_edges,
        )
        sources = embeddings[batch.src_index]
        optimizer.zero_grad()
        positive_scores = (sources * embeddings[batch.dst_pos_index]).sum(1)
        negative_scores = (sources * embeddings[batch.dst_neg_index]).sum(1)
        (F.softplus(-positive_scores) + F.softplus(negative_scores)).mean().backward()
        optimizer.step()
        step_end_times.append(time.perf_counter())
    timed_edge_count = (len(step_end_times) - WARM_UP_STEPS) * BATCH_SIZE
    edges_per_second = timed_edge_count / (step_end_times[-1] - step_end_times[WARM_UP_STEPS - 1])

    adjacency = to_torch_csr_tensor(data.edge_index, size=len(x))
    inference_seconds = []
    with torch.no_grad():
        for _ in range(3):
            start_time = time.perf_counter()
            model(x, adjacency)
            inference_seconds.append(time.perf_counter() - start_time)
    result = {"edges_per_second": round(edges_per_second), "inference_seconds": round(min(inference_seconds), 3)}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
