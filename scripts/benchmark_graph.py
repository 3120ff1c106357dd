"""Write an input file for the other benchmarks, from the synthetic bank without its node types.

A .npz file has the edge arrays `src` and `dst`, and `x`: 32 noisy features that are correlated with a node's region.
A .parquet file has one row for each payment.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from graphsage_dist.loaders.simulation.flows import generate_legitimate_flows
from graphsage_dist.loaders.simulation.population import START_DATE, Population

MONTH_COUNT = 12
REGION_COUNT = 200
FEATURE_COUNT = 32
REGION_SIGNAL = 0.3  # the standard deviation of the regions' feature means; that of the noise is 1


def write_graph(path: Path, node_count: int, edge_count: int, seed: int) -> None:
    """Write a graph in the format of the suffix of `path`. `seed` affects the edges, but not the nodes."""
    node_rng = np.random.default_rng(0)
    edge_rng = np.random.default_rng([1, seed])
    population = Population(node_count, MONTH_COUNT, REGION_COUNT, node_rng)
    flows = generate_legitimate_flows(population, edge_rng.integers(population.day_count, size=edge_count), edge_rng)
    if path.suffix == ".npz":
        region_means = REGION_SIGNAL * node_rng.normal(size=(population.region_count, FEATURE_COUNT))
        x = node_rng.normal(region_means[population.region])
        np.savez(path, src=flows.source, dst=flows.target, x=x.astype(np.float32))
    else:
        columns = {
            "source": pa.array(flows.source).cast(pa.string()),
            "target": pa.array(flows.target).cast(pa.string()),
            "amount": flows.amount.round(2),
            "timestamp": START_DATE + flows.time_seconds.astype("timedelta64[s]"),
        }
        pq.write_table(pa.table(columns), path)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark graph", description=__doc__)
    parser.add_argument("output", type=Path, help="Write the graph to this .npz or .parquet file.")
    parser.add_argument("--nodes", type=int, default=1_000_000, help="Generate this many nodes.")
    parser.add_argument("--edges", type=int, default=10_000_000, help="Generate about this many edges.")
    parser.add_argument("--seed", type=int, default=1, help="Another seed gives other edges between the same nodes.")
    options = parser.parse_args()
    write_graph(options.output, options.nodes, options.edges, options.seed)


if __name__ == "__main__":
    main()
