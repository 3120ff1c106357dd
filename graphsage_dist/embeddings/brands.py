"""Queries on the embeddings of merchants or of their brands: nearest neighbors, analogies and directions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.embeddings.table import SCORE_DECIMALS, normalize_vectors
from graphsage_dist.errors import InputError

MIN_SQUARED_AXIS_LENGTH = 1e-10

# The column names, and one row per brand: its name, its number of merchants and its score, highest score first.
BrandRanking = tuple[list[str], list[list[Any]]]


class Brands:
    """One unit vector per brand: the normalized mean of its merchants' embeddings.

    A merchant without a brand is its own brand, named by its id. In every query, a merchant's id stands for its brand.
    """

    def __init__(
        self, vectors: np.ndarray, nodes: pa.Table, brand_column: str, example: str, node_type: str | None
    ) -> None:
        """Group the nodes of one type by brand.

        `vectors` is (nodes, dimensions), and `nodes` has the `id`, `type` and `brand_column` of each of its rows. The
        merchants are the nodes of `node_type`. Without one, they have the type of `example`, a brand name or a node id.
        """
        ids = nodes["id"].cast(pa.large_string())
        names = pc.coalesce(nodes[brand_column].cast(ids.type), ids)
        if not node_type:
            is_example = pc.or_(pc.equal(names, example), pc.equal(ids, example))
            node_type = _get_only_node_type(nodes["type"].filter(is_example), example)
        is_merchant = pc.equal(nodes["type"], node_type).to_numpy()
        encoded_names = names.filter(is_merchant).combine_chunks().dictionary_encode()
        self.names = encoded_names.dictionary
        self._merchant_ids = ids.filter(is_merchant)
        self._brand_indices = encoded_names.indices.to_numpy()  # of each merchant
        self._merchant_counts = np.bincount(self._brand_indices)
        sums = np.zeros((len(self.names), vectors.shape[1]), np.float32)
        np.add.at(sums, self._brand_indices, vectors[is_merchant])
        self.vectors = normalize_vectors(sums)

    def nearest(self, name: str, top: int) -> BrandRanking:
        """Return the `top` other brands with the highest cosine similarity to the brand `name`."""
        index = self._find_brand_index(name)
        return self._rank_brands("cosine", self.vectors[index], [index], top)

    def analogy(self, names: Sequence[str], top: int) -> BrandRanking:
        """For the three `names` A, B and C, return the `top` answers to "A is to B as C is to what?".

        These are the other brands with the highest cosine similarity to B - A + C.
        """
        indices = [self._find_brand_index(name) for name in names]
        first, second, third = self.vectors[indices]
        return self._rank_brands("cosine", normalize_vectors(second - first + third), indices, top)

    def direction(self, pairs: Sequence[Sequence[str]]) -> BrandRanking:
        """Return every brand's coordinate, in the column `place`, along the mean difference of `pairs` of brands.

        The first brands of the pairs have a mean coordinate of 0, and the second ones of 1.
        """
        pair_indices = [[self._find_brand_index(name) for name in pair] for pair in pairs]
        start, end = self.vectors[pair_indices].mean(0)
        axis = end - start
        squared_length = axis @ axis
        if squared_length < MIN_SQUARED_AXIS_LENGTH:
            raise InputError("The pairs' differences cancel. Give each pair in one order, such as the cheaper first.")
        origin = start @ axis / squared_length
        return self._rank_brands("place", axis / squared_length, [], len(self.names), origin)

    def _find_brand_index(self, name: str) -> int:
        """Return the index of the brand `name`, or of the brand of the merchant whose id is `name`."""
        brand_index = pc.index(self.names, name).as_py()
        if brand_index >= 0:
            return brand_index
        merchant_index = pc.index(self._merchant_ids, name).as_py()
        if merchant_index >= 0:
            return int(self._brand_indices[merchant_index])
        raise InputError(
            f"{name!r} is no brand or id with an embedding, or its node type differs from that of the other names. "
            "Check the spelling and type=NAME."
        )

    def _rank_brands(
        self, score_name: str, query: np.ndarray, excluded_indices: list[int], top: int, origin: float = 0
    ) -> BrandRanking:
        scores = (self.vectors @ query - origin).astype(float).round(SCORE_DECIMALS)
        order = np.argsort(-scores, kind="stable")
        indices = order[~np.isin(order, excluded_indices)][:top]
        names = self.names.take(indices).to_pylist()
        rows = zip(names, self._merchant_counts[indices].tolist(), scores[indices].tolist(), strict=True)
        return ["name", "merchants", score_name], [list(row) for row in rows]


def _get_only_node_type(node_types: pa.ChunkedArray, example: str) -> str:
    """Return the one value in `node_types`, which are those of the nodes that match `example`, or "" if it is empty."""
    distinct_types = pc.unique(node_types).to_pylist()
    if len(distinct_types) > 1:
        raise InputError(f"{example!r} belongs to {' and '.join(map(repr, distinct_types))}. Choose with type=NAME.")
    return distinct_types[0] if distinct_types else ""
