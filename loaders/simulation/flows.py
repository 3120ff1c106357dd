"""The payments of the synthetic bank.

Every draw consumes the same random stream, so reordering draws changes the generated data.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from .population import CATEGORIES, DAYS_PER_MONTH, SECONDS_PER_DAY, SEGMENT_COUNT, TIERS, Population

CHANNELS = ["card", "refund", "transfer", "salary", "international"]
CARD, REFUND, TRANSFER, SALARY, INTERNATIONAL = range(len(CHANNELS))

SECONDS_PER_HOUR = 3600
TIME_OF_DAY_SIGMA_HOURS = 3

# A purpose selects one of an account's lists of preferred counterparties. Card payments use the CATEGORIES index.
FRIEND_PURPOSE, PAYEE_PURPOSE, EMPLOYER_PURPOSE, FOREIGN_PURPOSE = range(20, 24)
KEYS_PER_PURPOSE = 64
KEYS_PER_ACCOUNT = 4096
HASH_MULTIPLIERS = (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 0xD6E8FEB86659FD93)

TIER_WEALTH_THRESHOLDS = [-0.45, 1.0]
TIER_PRICE_RATIO = 1.8  # between adjacent tiers
CHAIN_PROBABILITY = 0.25
SHOCK_CHAIN_PROBABILITY = 0.55

RING_MEDIAN_AMOUNT = 250
RING_HOP_FRACTIONS = [1, 0.95, 0.9]  # of the victim's payment, because each mule keeps a commission
RING_HOP_CHANNELS = [TRANSFER, TRANSFER, INTERNATIONAL]
RING_START_WINDOW_DAYS = 27  # leaves three days of the ring's month for the three hops
MIN_HOP_DELAY_SECONDS = 600


class PaymentArrays(NamedTuple):
    """Payments as parallel arrays, with one entry for each payment."""

    source: np.ndarray  # node indices
    target: np.ndarray
    amount: np.ndarray
    time_seconds: np.ndarray  # since START_DATE
    channel: np.ndarray  # indices into CHANNELS

    def select_rows(self, rows: np.ndarray | slice) -> "PaymentArrays":
        """Return the payments that `rows` selects, which is a boolean mask, an array of indices or a slice."""
        return PaymentArrays(*(column[rows] for column in self))


def concatenate_flows(batches: Sequence[PaymentArrays]) -> PaymentArrays:
    """Return the payments of all `batches`, in order."""
    return PaymentArrays(*(np.concatenate(columns) for columns in zip(*batches, strict=True)))


class PaymentSampler:
    """Draws one current account for each entry of `days`, and then the details of one payment for each account."""

    def __init__(self, population: Population, days: np.ndarray, rng: np.random.Generator) -> None:
        self.population = population
        self.days = days
        self.rng = rng
        self.accounts = population.current_accounts.sample_nodes(self.draw_uniform())
        self.home_regions = population.get_region(self.accounts, days)

    def draw_uniform(self) -> np.ndarray:
        """Return an independent uniform number in [0, 1) for each payment."""
        return self.rng.random(len(self.days))

    def draw_preference(self, purpose: np.ndarray | int, loyalty: float) -> np.ndarray:
        """Return a quantile in [0, 1) for each payment, which tends to recur for the same account and `purpose`.

        The quantile is a hash of the account, the purpose and a geometrically distributed rank. An account therefore
        picks its favorite counterparty with the probability `loyalty`, and each further one less often.
        """
        ranks = self.rng.geometric(loyalty, len(self.days))
        keys = self.accounts * KEYS_PER_ACCOUNT + purpose * KEYS_PER_PURPOSE + ranks
        hashes = (keys + self.population.hash_salt).astype(np.uint64)
        for multiplier in HASH_MULTIPLIERS:
            hashes = (hashes ^ (hashes >> np.uint64(32))) * np.uint64(multiplier)
        return (hashes >> np.uint64(11)) / 2**53  # the top 53 bits fill a float64's significand

    def draw_regions(self, home_probability: float) -> np.ndarray:
        """Return each account's home region with `home_probability`, and otherwise a uniformly random region."""
        is_home = self.draw_uniform() < home_probability
        random_regions = self.rng.integers(self.population.region_count, size=len(self.days))
        return np.where(is_home, self.home_regions, random_regions)

    def draw_flows(
        self,
        counterparties: np.ndarray,
        *,
        is_outgoing: np.ndarray | bool,
        median_amount: np.ndarray | float,
        amount_sigma: float,
        mean_hour: np.ndarray | float,
        channel: int,
    ) -> PaymentArrays:
        """Return the payments, with log-normal amounts and normally distributed times of day.

        Where `is_outgoing` is true, the account pays its counterparty. Elsewhere the counterparty pays the account.
        """
        count = len(self.days)
        hours = self.rng.normal(mean_hour, TIME_OF_DAY_SIGMA_HOURS, count)
        seconds_of_day = (hours * SECONDS_PER_HOUR).astype(int) % SECONDS_PER_DAY
        return PaymentArrays(
            source=np.where(is_outgoing, self.accounts, counterparties),
            target=np.where(is_outgoing, counterparties, self.accounts),
            amount=median_amount * self.rng.lognormal(0, amount_sigma, count),
            time_seconds=self.days * SECONDS_PER_DAY + seconds_of_day,
            channel=np.full(count, channel),
        )


def _sample_categories(weights: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Return a category index for each quantile, with a probability proportional to the category's weight."""
    cumulative_fractions = weights.cumsum() / weights.sum()
    return cumulative_fractions[:-1].searchsorted(quantiles)


def _generate_card_payments(sampler: PaymentSampler, is_refund: bool = False) -> PaymentArrays:
    """Return payments to local shops and chains, whose price tier correlates with the account's wealth.

    A segment is a (category, tier) pair. The shock month simulates a sudden change in spending.
    """
    population = sampler.population
    fractions, median_prices, mean_hours, shock_factors = np.array(list(CATEGORIES.values())).T
    is_shock_month = sampler.days // DAYS_PER_MONTH == population.shock_month
    normal_categories = _sample_categories(fractions, sampler.draw_uniform())
    shock_categories = _sample_categories(fractions * shock_factors, sampler.draw_uniform())
    categories = np.where(is_shock_month, shock_categories, normal_categories)

    noisy_wealth = population.wealth[sampler.accounts] + sampler.rng.normal(loc=0, scale=0.6, size=len(categories))
    segments = categories * len(TIERS) + np.digitize(noisy_wealth, TIER_WEALTH_THRESHOLDS)
    preferences = sampler.draw_preference(purpose=categories, loyalty=0.5)
    regions = sampler.draw_regions(home_probability=0.92)
    local_shops = population.shops.sample_nodes(preferences, regions * SEGMENT_COUNT + segments)
    chains = population.chains.sample_nodes(preferences, segments)
    is_chain = sampler.draw_uniform() < np.where(is_shock_month, SHOCK_CHAIN_PROBABILITY, CHAIN_PROBABILITY)
    merchants = np.where(is_chain, chains, local_shops)

    # Sampling an empty segment returns a merchant of the next segment, so use the drawn merchant's category and tier.
    merchant_categories = population.category[merchants]
    tier_factors = TIER_PRICE_RATIO ** (population.tier[merchants] - TIERS.index("standard"))
    return sampler.draw_flows(
        merchants,
        is_outgoing=not is_refund,
        median_amount=median_prices[merchant_categories] * tier_factors,
        amount_sigma=0.6,
        mean_hour=mean_hours[merchant_categories],
        channel=REFUND if is_refund else CARD,
    )


def _generate_friend_transfers(sampler: PaymentSampler) -> PaymentArrays:
    """Return transfers to and from other current accounts of the bank."""
    regions = sampler.draw_regions(home_probability=0.85)
    preferences = sampler.draw_preference(FRIEND_PURPOSE, loyalty=0.4)
    friends = sampler.population.friends.sample_nodes(preferences, regions)
    is_outgoing = sampler.draw_uniform() < 0.6
    return sampler.draw_flows(
        friends, is_outgoing=is_outgoing, median_amount=60, amount_sigma=1.1, mean_hour=17, channel=TRANSFER
    )


def _generate_payee_transfers(sampler: PaymentSampler) -> PaymentArrays:
    """Return transfers to and from accounts at other domestic banks."""
    regions = sampler.draw_regions(home_probability=0.85)
    preferences = sampler.draw_preference(PAYEE_PURPOSE, loyalty=0.4)
    payees = sampler.population.payees.sample_nodes(preferences, regions)
    is_outgoing = sampler.draw_uniform() < 0.65
    return sampler.draw_flows(
        payees, is_outgoing=is_outgoing, median_amount=110, amount_sigma=1.2, mean_hour=14, channel=TRANSFER
    )


def _generate_salaries(sampler: PaymentSampler) -> PaymentArrays:
    """Return payments from employers in the home region, which rise with the account's wealth."""
    preferences = sampler.draw_preference(EMPLOYER_PURPOSE, loyalty=0.97)
    employers = sampler.population.employers.sample_nodes(preferences, sampler.home_regions)
    salaries = 2100 * np.exp(0.4 * sampler.population.wealth[sampler.accounts])
    return sampler.draw_flows(
        employers, is_outgoing=False, median_amount=salaries, amount_sigma=0.05, mean_hour=6, channel=SALARY
    )


def _generate_savings_transfers(sampler: PaymentSampler) -> PaymentArrays:
    """Return transfers between savings accounts and their owners. This sets `sampler.accounts` to the owners."""
    population = sampler.population
    savings_accounts = population.savings_accounts.sample_nodes(sampler.draw_uniform())
    sampler.accounts = population.owner[savings_accounts]
    is_deposit = sampler.draw_uniform() < 0.7
    amounts = 250 * np.exp(0.5 * population.wealth[savings_accounts])
    return sampler.draw_flows(
        savings_accounts,
        is_outgoing=is_deposit,
        median_amount=amounts,
        amount_sigma=0.7,
        mean_hour=12,
        channel=TRANSFER,
    )


def _generate_international_transfers(sampler: PaymentSampler) -> PaymentArrays:
    preferences = sampler.draw_preference(FOREIGN_PURPOSE, loyalty=0.7)
    accounts = sampler.population.foreign_accounts.sample_nodes(preferences)
    is_outgoing = sampler.draw_uniform() < 0.7
    return sampler.draw_flows(
        accounts, is_outgoing=is_outgoing, median_amount=220, amount_sigma=1.1, mean_hour=13, channel=INTERNATIONAL
    )


class PaymentType(NamedTuple):
    fraction: float  # of all legitimate payments
    generate_flows: Callable[[PaymentSampler], PaymentArrays]


PAYMENT_TYPES = [
    PaymentType(0.57, _generate_card_payments),
    PaymentType(0.015, partial(_generate_card_payments, is_refund=True)),
    PaymentType(0.09, _generate_friend_transfers),
    PaymentType(0.15, _generate_payee_transfers),
    PaymentType(0.08, _generate_salaries),
    PaymentType(0.065, _generate_savings_transfers),
    PaymentType(0.03, _generate_international_transfers),
]


def generate_legitimate_flows(population: Population, days: np.ndarray, rng: np.random.Generator) -> PaymentArrays:
    """Return one legitimate payment for each entry of `days`, in no particular order.

    A payment to the sender itself, or one that involves an account that is not open on that day, is drawn again.
    """
    fractions = [payment_type.fraction for payment_type in PAYMENT_TYPES]
    empty_flows = _generate_card_payments(PaymentSampler(population, days[:0], rng))
    valid_batches = [empty_flows]  # provides the dtypes if `days` is empty
    pending_days = days
    while len(pending_days):
        type_indices = rng.choice(len(PAYMENT_TYPES), len(pending_days), p=fractions)
        batches = []
        for type_index, payment_type in enumerate(PAYMENT_TYPES):
            sampler = PaymentSampler(population, pending_days[type_indices == type_index], rng)
            batches.append(payment_type.generate_flows(sampler))
        flows = concatenate_flows(batches)

        flow_days = flows.time_seconds // SECONDS_PER_DAY
        is_open = population.is_open(flows.source, flow_days) & population.is_open(flows.target, flow_days)
        is_valid = is_open & (flows.source != flows.target)
        valid_batches.append(flows.select_rows(is_valid))
        pending_days = flow_days[~is_valid]
    return concatenate_flows(valid_batches)


def generate_ring_flows(population: Population, rng: np.random.Generator) -> PaymentArrays:
    """Return laundering paths of three payments: from a victim to a mule, to another mule, to a foreign account.

    Each mule starts one path on average, with an ordinary amount, so its aggregate features hardly stand out.
    """
    mule_rings = population.ring[population.mules]  # each mule's fraud ring; sorted, so a ring is a contiguous range
    path_count = len(mule_rings)
    first_indices = rng.integers(len(mule_rings), size=path_count)
    rings = mule_rings[first_indices]

    # A non-zero cyclic shift within the ring selects a different member.
    ring_offsets = mule_rings.searchsorted(rings)
    ring_sizes = mule_rings.searchsorted(rings, "right") - ring_offsets
    shifts = rng.integers(1, ring_sizes)
    second_indices = ring_offsets + (first_indices - ring_offsets + shifts) % ring_sizes

    victim_regions = rng.integers(population.region_count, size=path_count)
    victims = population.payees.sample_nodes(rng.random(path_count), victim_regions)
    foreign_account_by_ring = population.foreign_accounts.sample_nodes(rng.random(len(population.ring_start_days)))
    path_nodes = np.column_stack(  # [path_count, 4]
        [victims, population.mules[first_indices], population.mules[second_indices], foreign_account_by_ring[rings]]
    )

    initial_amounts = rng.lognormal(mean=np.log(RING_MEDIAN_AMOUNT), sigma=0.8, size=path_count)
    start_seconds = population.ring_start_days[rings] * SECONDS_PER_DAY
    start_seconds += rng.integers(RING_START_WINDOW_DAYS * SECONDS_PER_DAY, size=path_count)
    hop_delays = rng.integers(MIN_HOP_DELAY_SECONDS, SECONDS_PER_DAY, (len(RING_HOP_CHANNELS), path_count))
    hop_seconds = start_seconds + hop_delays.cumsum(axis=0)  # [3, path_count]
    return PaymentArrays(
        source=path_nodes[:, :-1].ravel(),
        target=path_nodes[:, 1:].ravel(),
        amount=np.outer(initial_amounts, RING_HOP_FRACTIONS).ravel(),
        time_seconds=hop_seconds.T.ravel(),
        channel=np.tile(RING_HOP_CHANNELS, path_count),
    )
