"""The node-type part of an embedding: a fixed point for each type, so that a node's nearest neighbors have its type.

For two given node types it adds a constant to every cosine. That changes no ranking among those pairs, so training
omits it.
"""

import math
from itertools import combinations, count, product
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from graphsage_dist.config import ModelConfig

MAX_CIRCLE_TYPES = 4  # more points on a circle are less than 90° apart


class TypeEncoding(NamedTuple):
    """Maps an embedding z of type t to [√(1 − weight) · unit(z), √weight · points[t]]."""

    points: list[list[float]]  # a unit vector for each type; the vectors are empty if types are not encoded
    weight: float

    @classmethod
    def from_config(cls, config: ModelConfig, type_count: int, max_dimensions: int) -> Self:
        """Return the encoding of `type_count` types. It uses more than 2 dimensions only if `max_dimensions` allows.

        With `model.type_encoding=spread`, the weight rises with the number of types, so that the two closest types are
        as far apart, relative to the rest of the embedding, as two types are at the weight `model.type_share`.
        """
        if type_count == 1 or not config.type_share:
            return cls([[]] * type_count, 0.0)
        points = _list_circle_points(type_count)
        if config.type_encoding == "circle" or type_count == 2:
            return cls(points, config.type_share)
        if type_count > MAX_CIRCLE_TYPES:
            lattice_points = _list_lattice_points(type_count)
            if len(lattice_points[0]) <= max_dimensions:
                points = lattice_points
        max_cosine = max(math.sumprod(first, second) for first, second in combinations(points, 2))
        odds = config.type_share / (1 - config.type_share) * 2 / (1 - max_cosine)
        return cls(points, odds / (1 + odds))

    @property
    def dimensions(self) -> int:
        """The number of columns that `append_to` adds."""
        return len(self.points[0])

    def append_to(self, embeddings: Tensor, type_index: int) -> Tensor:
        """Return the (nodes, width) `embeddings` of one type, followed by that type's point."""
        if not self.dimensions:
            return embeddings
        point = embeddings.new_tensor(self.points[type_index]).expand(len(embeddings), -1)
        return torch.cat([F.normalize(embeddings) * (1 - self.weight) ** 0.5, point * self.weight**0.5], dim=1)


def _list_circle_points(point_count: int) -> list[list[float]]:
    """Return evenly spaced points on the unit circle. Two points need only the first coordinate."""
    angles = [2 * math.pi * index / point_count for index in range(point_count)]
    return [[math.cos(angle), math.sin(angle)][: point_count - 1] for angle in angles]


def _list_lattice_points(point_count: int) -> list[list[float]]:
    """Return unit vectors that are at least 60° apart. Each has two nonzero coordinates, which are ±√½.

    There are 2d(d − 1) such vectors in d dimensions: 12 in three, 24 in four and 112 in eight.
    """
    dimensions = next(dimensions for dimensions in count(3) if 2 * dimensions * (dimensions - 1) >= point_count)
    points = []
    for axes, signs in product(combinations(range(dimensions), 2), product((1, -1), repeat=2)):
        sign_by_axis = dict(zip(axes, signs, strict=True))
        points.append([sign_by_axis.get(axis, 0) * 0.5**0.5 for axis in range(dimensions)])
    return points[:point_count]
