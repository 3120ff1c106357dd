"""Time gensim's skip-gram on random walks. It reads them from a text file, which is its fastest input."""

import argparse
import json
import os
import time

import numpy as np
from gensim.models import Word2Vec


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("walks", help="Read this .npy file, which has one walk of token indices in each row.")
    parser.add_argument("token_count", type=int, help="Write a vector for each of this many tokens.")
    parser.add_argument("dimensions", type=int, help="Give each vector this many dimensions.")
    parser.add_argument("context", type=int, help="Use a context window of this size.")
    parser.add_argument("output", help="Write the vectors to this .npy file.")
    options = parser.parse_args()

    corpus_path = f"{options.walks}.txt"
    np.savetxt(corpus_path, np.load(options.walks), "%d")
    core_count = len(os.sched_getaffinity(0))
    model = Word2Vec(
        vector_size=options.dimensions, window=options.context, sg=1, negative=5, min_count=1, workers=core_count
    )
    model.build_vocab(corpus_file=corpus_path)
    start_time = time.perf_counter()
    model.train(corpus_file=corpus_path, total_words=model.corpus_total_words, epochs=1)
    seconds = time.perf_counter() - start_time
    vectors = np.zeros((options.token_count, options.dimensions), np.float32)
    vectors[np.array(model.wv.index_to_key, int)] = model.wv.vectors
    np.save(options.output, vectors)
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()
