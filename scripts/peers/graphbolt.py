"""Time the training benchmark's model on DGL GraphBolt."""

import argparse
import json
import time
from itertools import islice

import dgl
import numpy as np
import torch
import torch.nn.functional as F
from dgl import graphbolt
from dgl.nn import SAGEConv

BATCH_SIZE = 1024
WARM_UP_STEPS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", help="Read the arrays src, dst and x from this .npz file.")
    parser.add_argument("steps", type=int, help="Train for this many steps.")
    parser.add_argument("output", nargs="?", help="Write every node's embedding to this .npy file.")
    options = parser.parse_args()

    arrays = np.load(options.graph)
    pairs = torch.from_numpy(np.stack([arrays["src"], arrays["dst"]], axis=1))
    x = torch.from_numpy(arrays["x"])
    graph = dgl.graph(tuple(torch.cat([pairs, pairs.flip(1)]).T), num_nodes=len(x))
    sampling_graph = graphbolt.from_dglgraph(graph, is_homogeneous=True)
    datapipe = graphbolt.ItemSampler(graphbolt.ItemSet(pairs, names="node_pairs"), batch_size=BATCH_SIZE, shuffle=True)
    datapipe = datapipe.sample_uniform_negative(sampling_graph, 1)
    datapipe = datapipe.sample_neighbor(sampling_graph, [10, 20])  # the outer hop comes first
    first_layer = SAGEConv(32, 128, "mean")
    second_layer = SAGEConv(128, 32, "mean")
    optimizer = torch.optim.Adam([*first_layer.parameters(), *second_layer.parameters()], lr=3e-3)

    step_end_times = []
    for batch in islice(graphbolt.DataLoader(datapipe), options.steps):
        outer_block, inner_block = batch.blocks
        embeddings = second_layer(inner_block, first_layer(outer_block, x[batch.input_nodes]).relu())
        (sources, targets), labels = batch.node_pairs_with_labels
        scores = (embeddings[sources] * embeddings[targets]).sum(1)
        optimizer.zero_grad()
        (F.binary_cross_entropy_with_logits(scores, labels, reduction="sum") / BATCH_SIZE).backward()
        optimizer.step()
        step_end_times.append(time.perf_counter())
    timed_edge_count = (len(step_end_times) - WARM_UP_STEPS) * BATCH_SIZE
    edges_per_second = timed_edge_count / (step_end_times[-1] - step_end_times[WARM_UP_STEPS - 1])

    inference_seconds = []
    with torch.no_grad():
        for _ in range(3):  # the first pass also builds the adjacency
            start_time = time.perf_counter()
            embeddings = second_layer(graph, first_layer(graph, x).relu_())
            inference_seconds.append(time.perf_counter() - start_time)
    if options.output:
        np.save(options.output, embeddings.numpy())
    result = {"edges_per_second": round(edges_per_second), "inference_seconds": round(min(inference_seconds), 3)}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
