"""The loader for a simulated bank, whose data is determined by a seed and is streamed in time order."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphsage_dist.config import declare_setting
from graphsage_dist.config.validation import check_settings
from graphsage_dist.graph.schema import Size
from graphsage_dist.source import TRANSACTIONS, Batches, Reading

from .simulation.flows import CHANNELS, PaymentArrays, concatenate_flows, generate_legitimate_flows, generate_ring_flows
from .simulation.population import (
    CATEGORIES,
    CORE,
    FOREIGN,
    MERCHANT,
    NODE_TYPES,
    SECONDS_PER_DAY,
    START_DATE,
    TIERS,
    Population,
)

BATCH_ROWS = 500_000  # approximate, because a batch holds whole days
DEFAULT_PAYMENTS_PER_NODE = 10
MIN_PAYMENTS_PER_RING_PAYMENT = 10  # at most a tenth of the payments belong to money-laundering rings
MEAN_RELATIONS_PER_NODE = 5.6
MIN_AMOUNT = 0.01
LABEL_COLUMNS = ("mule", "mule_known")
POPULATION_STREAM, RING_STREAM, PAYMENT_STREAM = range(3)  # independent random streams of one seed


@dataclass(frozen=True)
class SyntheticBank:
    """A `Source` that simulates a bank with regions, merchants, a month of disruption, and rings of money mules."""

    nodes: int = declare_setting(
        20_000, "The number of accounts and merchants. A few never transact.", at_least=500, below=2**31
    )
    payments: int | None = declare_setting(
        None, "The number of transactions. The default is ten for each node.", at_least=1000
    )
    months: int = declare_setting(12, "The number of 30-day months, starting in January 2024.", at_least=2, below=1200)
    regions: int = declare_setting(
        12, "The number of regions that accounts and merchants are in.", at_least=1, below=10_000
    )
    seed: int = declare_setting(0, "The random seed of the simulation.", at_least=0)

    def __post_init__(self) -> None:
        check_settings(self, "data.")

    @property
    def size(self) -> Size:
        """The size of the graph, which is known without generating it."""
        payment_count = self.payments or DEFAULT_PAYMENTS_PER_NODE * self.nodes
        return Size(self.nodes, payment_count, relations=MEAN_RELATIONS_PER_NODE)

    def generate_population(self) -> Population:
        """Generate the population. It is not cached, because a large one would occupy gigabytes during training."""
        return Population(self.nodes, self.months, self.regions, np.random.default_rng([self.seed, POPULATION_STREAM]))

    def reading(self) -> Reading:
        """Return the transactions as one load, with the attributes and the names of the label columns."""
        return Reading([("the synthetic bank", self.transactions())], self.attributes(), LABEL_COLUMNS)

    def transactions(self) -> Batches:
        """Yield the payments in time order, with the extra column `channel`. No row is ever skipped."""
        population = self.generate_population()
        payment_count = self.size.transactions
        ring_flows = generate_ring_flows(population, np.random.default_rng([self.seed, RING_STREAM]))
        ring_flows = ring_flows.select_rows(slice(payment_count // MIN_PAYMENTS_PER_RING_PAYMENT))
        ring_days = ring_flows.time_seconds // SECONDS_PER_DAY

        # Rounding the cumulative counts makes the daily counts sum to exactly the requested total.
        legitimate_count = payment_count - len(ring_days)
        cumulative_fractions = np.r_[0, population.daily_volume.cumsum()] / population.daily_volume.sum()
        daily_counts = np.diff(np.rint(cumulative_fractions * legitimate_count).astype(int))

        days_per_batch = max(BATCH_ROWS * population.day_count // payment_count, 1)
        for start_day in range(0, population.day_count, days_per_batch):
            end_day = min(start_day + days_per_batch, population.day_count)
            days = np.repeat(np.arange(start_day, end_day), daily_counts[start_day:end_day])
            rng = np.random.default_rng([self.seed, PAYMENT_STREAM, start_day])
            legitimate_flows = generate_legitimate_flows(population, days, rng)
            batch_ring_flows = ring_flows.select_rows((ring_days >= start_day) & (ring_days < end_day))
            flows = concatenate_flows([legitimate_flows, batch_ring_flows])
            flows = flows.select_rows(flows.time_seconds.argsort(kind="stable"))
            yield _build_transaction_table(population, flows), 0

    def attributes(self) -> pa.Table:
        """Return the ground truth for each node, with null where an attribute does not apply.

        It is stored in Neo4j, and the model sees a column only if `features.attributes` names it.
        """
        population = self.generate_population()
        ids, types = _format_node_keys(population, np.arange(self.nodes))
        is_core = population.node_type == CORE
        is_merchant = population.node_type == MERCHANT
        is_mule = population.ring >= 0
        has_region = (population.node_type != FOREIGN) & ~population.is_chain
        has_moved = population.move_day < population.day_count
        region_names = [f"region-{index + 1:02}" for index in range(self.regions)]
        return pa.table(
            {
                "id": ids,
                "type": types,
                "region": _decode_categories(region_names, population.region, has_region),
                "new_region": _decode_categories(region_names, population.new_region, has_moved),
                "moved": _format_dates(population.move_day, has_moved),
                "product": _decode_categories(["current", "savings"], population.is_savings.astype(int), is_core),
                "category": _decode_categories(list(CATEGORIES), population.category, is_merchant),
                "tier": _decode_categories(TIERS, population.tier, is_merchant),
                "chain": pa.array(population.is_chain, mask=~is_merchant),
                "opened": _format_dates(population.opening_day, population.opening_day > 0),
                "closed": _format_dates(population.closing_day, population.closing_day < population.day_count),
                "device": pa.array(population.device, mask=~is_core),
                "mule": pa.array(is_mule, mask=~is_core),
                "mule_known": _format_dates(population.report_day, is_mule),
            }
        )


def _build_transaction_table(population: Population, flows: PaymentArrays) -> pa.Table:
    source_ids, source_types = _format_node_keys(population, flows.source)
    target_ids, target_types = _format_node_keys(population, flows.target)
    timestamps = pa.array(START_DATE + flows.time_seconds.astype("timedelta64[s]"))
    columns = {
        "source": source_ids,
        "source_type": source_types,
        "target": target_ids,
        "target_type": target_types,
        "relationship": pa.repeat("PAID", len(timestamps)),
        "amount": pa.array(flows.amount.round(2).clip(min=MIN_AMOUNT)),
        "timestamp": timestamps.cast(TRANSACTIONS.field("timestamp").type),
    }
    return pa.table(columns, schema=TRANSACTIONS).append_column("channel", pa.array(CHANNELS).take(flows.channel))


def _format_node_keys(population: Population, nodes: np.ndarray) -> tuple[pa.Array, pa.Array]:
    """Return the ids of the `nodes`, such as merchant-17, and the names of their types."""
    type_indices = population.node_type[nodes]
    type_names = pa.array(NODE_TYPES).take(type_indices)
    indices_within_type = pa.array(nodes - population.type_offsets[type_indices])
    ids = pc.binary_join_element_wise(type_names, indices_within_type.cast(pa.string()), "-")
    return ids, type_names


def _decode_categories(names: list[str], codes: np.ndarray, is_valid: np.ndarray) -> pa.Array:
    """Return `names[code]` for each of the `codes`, or null where `is_valid` is false."""
    return pa.array(names).take(pa.array(codes, mask=~is_valid))


def _format_dates(days: np.ndarray, is_valid: np.ndarray) -> pa.Array:
    """Return `days` since `START_DATE` as ISO 8601 dates, or null where `is_valid` is false."""
    return pa.array(START_DATE + days.astype("timedelta64[D]"), mask=~is_valid).cast(pa.string())
