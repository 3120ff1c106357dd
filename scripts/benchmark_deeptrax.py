"""Compare DeepTrax's skip-gram with gensim's, alternately, on the same random walks among merchants.

The data directory and the accuracy are those of `scripts/benchmark quality categories`. Gensim uses every core, and
DeepTrax uses one.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from benchmark_compare import SCRIPTS_DIRECTORY, run_json_command
from benchmark_quality import read_labels, score_categories

from graphsage_dist import pipeline
from graphsage_dist.config.compose import compose_settings
from graphsage_dist.deeptrax.fit import count_token_visits, iter_walk_batches
from graphsage_dist.deeptrax.model import ProjectionVocabulary
from graphsage_dist.deeptrax.skipgram import SkipGram
from graphsage_dist.graph.view import SnapshotView

MERCHANT_RELATION_INDEX = 1  # the relation of the first edge type's targets


def run_benchmark(options: argparse.Namespace, workspace: Path) -> dict[str, dict[str, float]]:
    """Return each implementation's median training seconds and category accuracy over the seeds."""
    transactions_path = options.data / "transactions.parquet"
    settings = compose_settings(
        [f"workspace={workspace}", f"data.path={transactions_path}", "model=deeptrax", *options.overrides]
    )
    config = settings.config
    pipeline.ingest(config, settings.source)
    pipeline.snapshot(config)
    snapshot = pipeline.open_snapshot(config)
    dimensions = config.model.dimensions
    vocabulary = ProjectionVocabulary(SnapshotView(snapshot), MERCHANT_RELATION_INDEX, config.model)
    projection = vocabulary.build_projection()
    node_ids = snapshot.read_nodes(vocabulary.node_type)["id"].to_numpy()
    labels = read_labels(options.data)

    # Both trainers return the vector of each token, and the seconds that training took.
    def train_deeptrax(walks: np.ndarray, seed: int) -> tuple[np.ndarray, float]:
        start_time = time.perf_counter()
        initial_vectors = vocabulary.build_initial_vectors(dimensions)
        learning_rate_scale = np.ones(len(initial_vectors))
        visit_counts = count_token_visits(projection, config.model, seed)
        model = SkipGram(initial_vectors, np.zeros_like(initial_vectors), learning_rate_scale, visit_counts)
        model.train_on_walks(walks, config.model.context, seed, (0, 1))
        return model.tables[0].copy(), time.perf_counter() - start_time

    def train_gensim(walks: np.ndarray, seed: int) -> tuple[np.ndarray, float]:
        walks_path = workspace / "walks.npy"
        vectors_path = workspace / "vectors.npy"
        np.save(walks_path, walks)
        program = [options.peers / "gensim/bin/python", SCRIPTS_DIRECTORY / "peers/word2vec.py"]
        arguments = [walks_path, len(vocabulary.token_names), dimensions, config.model.context, vectors_path]
        seconds = run_json_command(program + arguments)["seconds"]
        return np.load(vectors_path), seconds

    results = defaultdict(list)
    for seed in range(options.seeds):
        walk_batches = iter_walk_batches(projection, np.flatnonzero(projection.linked_mask), config.model, seed)
        walks = np.concatenate([batch for batch, _ in walk_batches])
        train_deeptrax(walks[:1], seed)  # keeps Numba's compilation out of the timed call
        for name, train_vectors in (("ours", train_deeptrax), ("gensim", train_gensim)):
            vectors, seconds = train_vectors(walks, seed)
            vocabulary.estimate_untrained_vectors(vectors, projection.linked_mask, ~projection.linked_mask)
            embeddings = pd.DataFrame(vectors[vocabulary.node_tokens], node_ids)
            scores = score_categories(pd.read_parquet(transactions_path), embeddings, labels)
            results[name].append({"seconds": seconds, **scores})
            if options.save:
                output = pd.DataFrame({"id": node_ids, "embedding": list(embeddings.to_numpy())})
                output.to_parquet(options.save / f"{name}-{seed}.parquet")
    return {name: pd.DataFrame(runs).median().round(4).to_dict() for name, runs in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark deeptrax", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="Apply these KEY=VALUE settings, as for graphsage-dist.")
    parser.add_argument(
        "--data", type=Path, required=True, help="Read transactions.parquet and labels.csv from this directory."
    )
    parser.add_argument("--peers", type=Path, required=True, help="Use the peers that are installed in this directory.")
    parser.add_argument("--seeds", type=int, default=9, help="Repeat the comparison with this many seeds.")
    parser.add_argument("--save", type=Path, help="Write the embeddings to this directory.")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as workspace:
        print(json.dumps(run_benchmark(options, Path(workspace))))


if __name__ == "__main__":
    main()
