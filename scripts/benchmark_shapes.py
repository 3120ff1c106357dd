"""Write a year of seeded random payments whose graph has one of several shapes, as files like a user's exports.

The output directory gets payments.parquet, the two following weeks as week-1.parquet and week-2.parquet, and
nodes.parquet.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

SHAPES = {
    "plain": "ten payments for each account, to merchants of power-law sizes and to other accounts",
    "hub": "half of all payments going to one merchant",
    "types": "20 node types and 95 edge types",
    "sparse": "as many nodes as payments",
    "wide": "300 numeric attributes for each node",
}
START_TIME = np.datetime64("2024-01-01T00:00:00")
SECONDS_PER_WEEK = 7 * 86_400
WEEK_COUNT = 54
PAYMENT_FILES = ("payments", "week-1", "week-2")  # each file after the first has one of the last weeks
REGION_COUNT = 20
PAYMENTS_PER_NODE = 10
NODES_PER_MERCHANT = 10
MERCHANTS_PER_BRAND = 3
MERCHANT_PAYMENT_PROBABILITY = 0.7
MULE_PROBABILITY = 0.01
ACCOUNT_TYPE_COUNT = 19  # of the shape `types`
TARGET_TYPES_PER_ACCOUNT_TYPE = 4  # of the shape `types`, in addition to merchants
ATTRIBUTE_COUNT = 300  # of the shape `wide`


def write_dataset(directory: Path, shape: str, payment_count: int, seed: int) -> None:
    """Write the payment files and nodes.parquet for `shape`, which is a key of SHAPES.

    The merchants have the lowest node indices. A node's region is its index modulo REGION_COUNT.
    """
    rng = np.random.default_rng(seed)
    node_count = payment_count if shape == "sparse" else payment_count // PAYMENTS_PER_NODE
    node_count -= node_count % (NODES_PER_MERCHANT * REGION_COUNT)
    merchant_count = node_count // NODES_PER_MERCHANT
    node_indices = np.arange(node_count)
    is_merchant = node_indices < merchant_count

    source = rng.integers(merchant_count, node_count, payment_count)
    target = np.where(
        rng.random(payment_count) < MERCHANT_PAYMENT_PROBABILITY,
        merchant_count * rng.random(payment_count) ** 3,
        rng.integers(node_count, size=payment_count),
    ).astype(int)
    target = target // REGION_COUNT * REGION_COUNT + source % REGION_COUNT  # in the source's region
    if shape == "hub":
        target[::2] = 0
    type_names = np.where(is_merchant, "merchant", "core")
    if shape == "types":
        type_index = node_indices // REGION_COUNT % ACCOUNT_TYPE_COUNT
        type_names = np.where(is_merchant | (type_index == 0), type_names, np.char.add("kind", type_index.astype(str)))
        # Move each target within its region, to an account of a type that the source's type pays.
        target_type_index = type_index[source] + rng.integers(TARGET_TYPES_PER_ACCOUNT_TYPE, size=payment_count)
        moved_target = target + REGION_COUNT * ((target_type_index - type_index[target]) % ACCOUNT_TYPE_COUNT)
        pays_merchant = (target < merchant_count) | (moved_target >= node_count)
        target = np.where(pays_merchant, target % merchant_count, moved_target)

    node_ids = pc.binary_replace_slice(pa.array(node_indices).cast(pa.string()), 0, 0, "n")
    node_types = pa.array(type_names)
    time_seconds = rng.integers(WEEK_COUNT * SECONDS_PER_WEEK, size=payment_count)
    # One target in 50 is compromised, for four weeks out of every twelve.
    is_compromised = (target % 50 == 1) & (time_seconds // (4 * SECONDS_PER_WEEK) % 3 == target % 3)
    payments = pa.table(
        {
            "source": node_ids.take(source),
            "source_type": node_types.take(source),
            "target": node_ids.take(target),
            "target_type": node_types.take(target),
            "amount": rng.lognormal(2 + target % 4, 1).round(2) + 0.01,
            "timestamp": START_TIME + time_seconds.astype("timedelta64[s]"),
            "is_fraud": rng.random(payment_count) < np.where(is_compromised, 0.7, 0.002),
        }
    )
    directory.mkdir(parents=True, exist_ok=True)
    file_indices = (time_seconds // SECONDS_PER_WEEK - (WEEK_COUNT - len(PAYMENT_FILES))).clip(min=0)
    for file_index, name in enumerate(PAYMENT_FILES):
        pq.write_table(payments.filter(file_indices == file_index), directory / f"{name}.parquet")

    nodes = {
        "id": node_ids,
        "type": node_types,
        "brand": pa.array(np.char.add("brand", (node_indices // MERCHANTS_PER_BRAND).astype(str)), mask=~is_merchant),
        "mule": pa.array(rng.random(node_count) < MULE_PROBABILITY, mask=is_merchant),
    }
    if shape == "wide":
        for index in range(ATTRIBUTE_COUNT):
            nodes[f"x{index}"] = rng.normal(node_indices % REGION_COUNT == index % REGION_COUNT).round(3)
    pq.write_table(pa.table(nodes), directory / "nodes.parquet")


def add_dataset_options(parser: argparse.ArgumentParser) -> None:
    """Add --shape, --payments and --seed, which are the arguments of `write_dataset`."""
    shape_help = " ".join(f"`{name}` has {description}." for name, description in SHAPES.items())
    parser.add_argument("--shape", choices=SHAPES, default="plain", help=f"Generate this shape. {shape_help}")
    parser.add_argument("--payments", type=int, default=200_000, help="Generate this many payments.")
    parser.add_argument("--seed", type=int, default=0, help="Generate the data from this random seed.")


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark shapes", description=__doc__)
    parser.add_argument("directory", type=Path, help="Write the files to this directory.")
    add_dataset_options(parser)
    options = parser.parse_args()
    write_dataset(options.directory, options.shape, options.payments, options.seed)


if __name__ == "__main__":
    main()
