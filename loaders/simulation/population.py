"""The accounts and merchants of the synthetic bank.

Every draw consumes the same random stream, so reordering draws changes the generated data.
"""

from typing import NamedTuple

import numpy as np

START_DATE = np.datetime64("2024-01-01")  # day 0
SECONDS_PER_DAY = 86_400
DAYS_PER_MONTH = 30

NODE_TYPES = ["core", "non_core", "foreign", "merchant"]
CORE, NON_CORE, FOREIGN, MERCHANT = range(len(NODE_TYPES))
NODE_TYPE_FRACTIONS = [0.6, 0.25, 0.05, 0.1]
TIERS = ["budget", "standard", "premium"]
TIER_PROBABILITIES = [0.35, 0.45, 0.2]

# Probabilities for each core account.
SAVINGS_PROBABILITY = 0.2
MOVE_PROBABILITY = 0.03
LATE_OPENING_PROBABILITY = 0.12
CLOSURE_PROBABILITY = 0.06
SHARED_DEVICE_PROBABILITY = 0.1

EMPLOYER_PROBABILITY = 0.04  # for each non-core account
MERCHANTS_PER_EXTRA_CHAIN = 20_000  # each segment has one chain, and one more for this many merchants
SHOCK_VOLUME_FACTOR = 0.65
WEEKEND_VOLUME_FACTOR = 0.85

ACCOUNTS_PER_MULE = 100
RING_SIZE = 6  # the minimum number of mules in a ring; the mean is about the same
MULE_SHARED_DEVICE_PROBABILITY = 0.4
MIN_REPORT_DELAY_DAYS = 5
MAX_REPORT_DELAY_DAYS = 45  # exclusive


class Category(NamedTuple):
    """The card payments to one category of merchants."""

    fraction: float  # of all card payments
    median_price: float  # in the standard tier
    mean_hour: float
    shock_factor: float  # multiplies `fraction` in `Population.shock_month`, a simulated lockdown


CATEGORIES = {
    "groceries": Category(0.28, 25, 15, 1.5),
    "dining": Category(0.20, 22, 19, 0.1),
    "fuel": Category(0.10, 45, 10, 0.4),
    "transport": Category(0.10, 8, 8, 0.1),
    "clothing": Category(0.08, 50, 14, 0.3),
    "home": Category(0.07, 70, 12, 2.0),
    "health": Category(0.05, 18, 11, 1.5),
    "leisure": Category(0.06, 30, 20, 0.05),
    "electronics": Category(0.03, 180, 15, 2.0),
    "travel": Category(0.03, 260, 13, 0.05),
}
SEGMENT_COUNT = len(CATEGORIES) * len(TIERS)  # a segment is a pair of a category and a tier


class WeightedSampler:
    """Samples a node from a given group, with a probability proportional to the node's weight."""

    def __init__(
        self, is_member: np.ndarray, weights: np.ndarray, groups: np.ndarray | None = None, group_count: int = 1
    ) -> None:
        """Each array has one entry for each node of the bank. Without `groups`, all members are in group 0."""
        members = np.flatnonzero(is_member)
        member_groups = np.zeros(len(members), int) if groups is None else groups[members]
        order = member_groups.argsort(kind="stable")
        self._nodes = members[order]
        self._cumulative_weights = np.r_[0, weights[self._nodes].cumsum()]
        group_starts = member_groups[order].searchsorted(np.arange(group_count + 1))
        self._group_bounds = self._cumulative_weights[group_starts]

    def sample_nodes(self, quantiles: np.ndarray, groups: np.ndarray | int = 0) -> np.ndarray:
        """Return a node for each of the `quantiles` in [0, 1). An empty group uses the next non-empty group."""
        lower_bounds = self._group_bounds[groups]
        upper_bounds = self._group_bounds[groups + 1]
        search_values = lower_bounds + quantiles * (upper_bounds - lower_bounds)
        order = search_values.argsort()  # sorted searches have far fewer cache misses
        indices = np.empty(len(search_values), np.int64)
        indices[order] = self._cumulative_weights.searchsorted(search_values[order], "right") - 1
        return self._nodes[indices.clip(max=len(self._nodes) - 1)]


class Population:
    """The hidden attributes of all nodes, and samplers of counterparties.

    Nodes are numbered consecutively, in the order of `NODE_TYPES`. Unless a comment says otherwise, each array has one
    entry for each node, even if the attribute applies to only one node type. Days are indices in
    `range(day_count)`, counted from `START_DATE`.
    """

    def __init__(self, node_count: int, month_count: int, region_count: int, rng: np.random.Generator) -> None:
        self.node_count = node_count
        self.day_count = DAYS_PER_MONTH * month_count
        self.region_count = region_count
        self.hash_salt = int(rng.integers(2**62))

        type_offsets = np.r_[0, np.cumsum(NODE_TYPE_FRACTIONS[:-1])] * node_count
        self.type_offsets = type_offsets.round().astype(int)  # the first node of each type
        self.node_type = (self.type_offsets.searchsorted(np.arange(node_count), "right") - 1).astype(np.int8)

        # In the shock month, the volume falls and spending shifts between categories, as in a lockdown.
        self.shock_month = 2 * month_count // 3
        day_indices = np.arange(self.day_count)
        shock_factors = np.where(day_indices // DAYS_PER_MONTH == self.shock_month, SHOCK_VOLUME_FACTOR, 1)
        is_weekend = day_indices % 7 >= 5  # START_DATE is a Monday
        self.daily_volume = shock_factors * np.where(is_weekend, WEEKEND_VOLUME_FACTOR, 1)  # a weight for each day

        self._generate_accounts(rng)
        self._generate_merchants(rng)
        self._build_samplers(rng)

        shares_device = self._draw_mask(SHARED_DEVICE_PROBABILITY, rng)
        device_owners = self.friends.sample_nodes(rng.random(node_count), self.region)
        self.device = np.where(shares_device, device_owners, np.arange(node_count))
        self._generate_mule_rings(rng)
        self.device = self.device[self.owner]

    def get_region(self, accounts: np.ndarray, days: np.ndarray) -> np.ndarray:
        """Return the region of each of the `accounts` on the corresponding day."""
        return np.where(days < self.move_day[accounts], self.region[accounts], self.new_region[accounts])

    def is_open(self, accounts: np.ndarray, days: np.ndarray) -> np.ndarray:
        """Return whether each of the `accounts` is open on the corresponding day."""
        return (self.opening_day[accounts] <= days) & (days < self.closing_day[accounts])

    def _generate_accounts(self, rng: np.random.Generator) -> None:
        is_core = self.node_type == CORE
        self.is_savings = is_core & self._draw_mask(SAVINGS_PROBABILITY, rng)
        self.is_current = is_core & ~self.is_savings

        # A savings account has the region, dates, wealth and device of the current account that owns it.
        self.owner = np.arange(self.node_count)
        self.owner[self.is_savings] = rng.choice(np.flatnonzero(self.is_current), self.is_savings.sum(), replace=False)

        region_sizes = 1 / np.sqrt(1 + np.arange(self.region_count))
        self.region = rng.choice(self.region_count, self.node_count, p=region_sizes / region_sizes.sum())[self.owner]
        region_shifts = rng.integers(1, max(self.region_count, 2), self.node_count)
        self.new_region = ((self.region + region_shifts) % self.region_count)[self.owner]

        # `day_count`, which is outside the simulated range, marks an account that never moves or never closes.
        moves = is_core & self._draw_mask(MOVE_PROBABILITY, rng)
        self.move_day = np.where(moves, self._draw_days(rng), self.day_count)[self.owner]
        opens_late = is_core & self._draw_mask(LATE_OPENING_PROBABILITY, rng)
        self.opening_day = np.where(opens_late, self._draw_days(rng), 0)[self.owner]
        closes = is_core & self._draw_mask(CLOSURE_PROBABILITY, rng)
        closing_days = np.maximum(self._draw_days(rng), self.opening_day + DAYS_PER_MONTH)
        self.closing_day = np.where(closes, closing_days, self.day_count)[self.owner]

        self.activity = rng.lognormal(mean=0, sigma=0.6, size=self.node_count)
        self.wealth = rng.normal(size=self.node_count)[self.owner]

    def _generate_merchants(self, rng: np.random.Generator) -> None:
        """Draw categories and tiers. The first merchants are nationwide chains, equally many for each segment."""
        self.category = rng.integers(len(CATEGORIES), size=self.node_count)
        self.tier = rng.choice(len(TIERS), self.node_count, p=TIER_PROBABILITIES)

        is_merchant = self.node_type == MERCHANT
        merchant_indices = np.arange(self.node_count) - self.type_offsets[MERCHANT]
        chain_count = SEGMENT_COUNT * (1 + is_merchant.sum() // MERCHANTS_PER_EXTRA_CHAIN)
        self.is_chain = is_merchant & (merchant_indices < chain_count)
        chain_segments = merchant_indices[self.is_chain] % SEGMENT_COUNT
        self.category[self.is_chain] = chain_segments // len(TIERS)
        self.tier[self.is_chain] = chain_segments % len(TIERS)

    def _build_samplers(self, rng: np.random.Generator) -> None:
        """Build a sampler for each kind of counterparty. People are weighted by activity, and businesses by size."""
        is_non_core = self.node_type == NON_CORE
        is_employer = is_non_core & self._draw_mask(EMPLOYER_PROBABILITY, rng)
        business_sizes = 1 + rng.pareto(1.5, self.node_count)
        segments = self.category * len(TIERS) + self.tier

        is_local_shop = (self.node_type == MERCHANT) & ~self.is_chain
        regional_segments = self.region * SEGMENT_COUNT + segments
        self.shops = WeightedSampler(
            is_local_shop, business_sizes, regional_segments, self.region_count * SEGMENT_COUNT
        )
        self.chains = WeightedSampler(self.is_chain, business_sizes, segments, SEGMENT_COUNT)
        self.current_accounts = WeightedSampler(self.is_current, self.activity)
        self.savings_accounts = WeightedSampler(self.is_savings, self.activity)
        self.friends = WeightedSampler(self.is_current, self.activity, self.region, self.region_count)
        self.payees = WeightedSampler(is_non_core & ~is_employer, self.activity, self.region, self.region_count)
        self.employers = WeightedSampler(is_employer, business_sizes, self.region, self.region_count)
        self.foreign_accounts = WeightedSampler(self.node_type == FOREIGN, business_sizes)

    def _generate_mule_rings(self, rng: np.random.Generator) -> None:
        """Group some ordinary accounts into rings, each of which is active for a month and is reported weeks later."""
        is_always_open = (self.opening_day == 0) & (self.closing_day == self.day_count)
        eligible_accounts = np.flatnonzero(self.is_current & is_always_open)
        mule_count = max(len(eligible_accounts) // ACCOUNTS_PER_MULE, RING_SIZE)
        ring_count = mule_count // RING_SIZE
        self.mules = rng.choice(eligible_accounts, mule_count, replace=False)  # node indices, ordered by ring
        mule_rings = np.arange(mule_count) * ring_count // mule_count

        self.ring = np.full(self.node_count, -1)  # -1 for a node that is not a mule
        self.ring[self.mules] = mule_rings
        self.ring_start_days = rng.integers(0, self.day_count - DAYS_PER_MONTH, ring_count)  # one for each ring
        report_delays = rng.integers(MIN_REPORT_DELAY_DAYS, MAX_REPORT_DELAY_DAYS, mule_count)
        self.report_day = np.zeros(self.node_count, int)
        self.report_day[self.mules] = self.ring_start_days[mule_rings] + DAYS_PER_MONTH + report_delays

        # Some mules use the device of their ring's first member.
        shares_device = rng.random(mule_count) < MULE_SHARED_DEVICE_PROBABILITY
        first_members = self.mules[mule_rings.searchsorted(mule_rings[shares_device])]
        self.device[self.mules[shares_device]] = first_members

    def _draw_mask(self, probability: float, rng: np.random.Generator) -> np.ndarray:
        return rng.random(self.node_count) < probability

    def _draw_days(self, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(1, self.day_count, self.node_count)
