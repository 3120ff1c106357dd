"""Describe the columns of `build_history_features` and `build_neighbor_features`, in their order."""

from dataclasses import replace
from functools import cache

import numpy as np

from graphsage_dist.features.aggregates import SIDE_NAMES
from graphsage_dist.fraud.aggregates import SIDE_AGGREGATE_NAMES
from graphsage_dist.fraud.descriptions import (
    Decoder,
    FeatureDescription,
    Unit,
    decode_identity,
    invert_signed_log,
)
from graphsage_dist.fraud.event_graph import LOG_AMOUNT_SCALE
from graphsage_dist.fraud.temporal_sampler import RelationGroup

MAX_AMOUNT_RATIO = 1000  # a mean amount of 0 gives an arbitrarily large ratio
WINDOW_PHRASES = {"1d": "in the last day", "7d": "in the last 7 days", "30d": "in the last 30 days"}
# Each aggregate's topic, unit and phrase. The phrase follows "sent" or "received".
AGGREGATE_PHRASES = {
    **{f"count {key}": ("count", Unit.COUNT, f"{{value}} payment{{s}} {text}") for key, text in WINDOW_PHRASES.items()},
    **{
        f"mean {key}": ("amounts", Unit.AMOUNT, f"{{value}} per payment {text}") for key, text in WINDOW_PHRASES.items()
    },
    "count": ("count", Unit.COUNT, "{value} earlier payment{s}"),
    "mean": ("amounts", Unit.AMOUNT, "{value} per payment"),
    "total": ("amounts", Unit.AMOUNT, "{value} in total"),
    "standard deviation": ("amounts", Unit.AMOUNT, "amounts with a standard deviation of {value}"),
    "counterparties": ("counterparties", Unit.COUNT, "payments involving {value} counterpart{ies}"),
    "max": ("amounts", Unit.AMOUNT, "a largest payment of {value}"),
    "min": ("amounts", Unit.AMOUNT, "a smallest payment of {value}"),
    "days since first": ("timing", Unit.DAYS, "its first payment {value} earlier"),
    "days since last": ("timing", Unit.DAYS, "its latest payment {value} earlier"),
}
# What a root's sampled edges are called, and what the nodes at their other ends are called.
RELATION_NOUNS = {
    RelationGroup.SENT: ("latest outgoing payments", "recent payee"),
    RelationGroup.RECEIVED: ("latest incoming payments", "recent payer"),
    RelationGroup.LINKS: ("links", "linked node"),
    RelationGroup.REPORTS: ("reported payments", "fraud counterparty"),
}
PAYMENT_AMOUNT = FeatureDescription(
    "amount", "amount", "the amount is {value}", Unit.AMOUNT, "amount", "the payment has no amount"
)
SCALED_PAYMENT_AMOUNT = replace(PAYMENT_AMOUNT, phrase=None)


@cache
def describe_history(root_name: str) -> tuple[FeatureDescription, ...]:
    """Return the descriptions of a root's `TemporalAggregates`."""
    descriptions = []
    for side_name in SIDE_NAMES:
        for name in SIDE_AGGREGATE_NAMES:
            topic, unit, phrase = AGGREGATE_PHRASES[name]
            description = FeatureDescription(
                group=f"history of {root_name}",
                name=f"{side_name} {name} of {root_name}",
                phrase=f"{root_name} {side_name} {phrase}",
                unit=unit,
                topic=f"{side_name} {topic} of {root_name}",
                missing_phrase=f"{root_name} {side_name} no {_name_payments(name)}",
            )
            descriptions.append(description)
    return tuple(descriptions)


@cache
def describe_amount_comparisons(root_name: str, side: int) -> tuple[FeatureDescription, ...]:
    """Return the descriptions of the amount's ratios to a root's 30-day mean and overall mean, and of its z-score."""
    verb = SIDE_NAMES[side]
    recent_ratio, ratio = (
        FeatureDescription(
            group="amount",
            name=f"amount relative to {verb} {name} of {root_name}",
            phrase=f"the amount is {{value}} times the mean of the {_name_payments(name)} that {root_name} {verb}",
            unit=Unit.NUMBER,
            topic="relative amount",
            missing_phrase=f"{root_name} {verb} no {_name_payments(name)}",
            bounds=(-MAX_AMOUNT_RATIO, MAX_AMOUNT_RATIO),
        )
        for name in ("mean 30d", "mean")
    )
    return recent_ratio, ratio, replace(ratio, phrase=None)


@cache
def describe_known_frauds(root_names: tuple[str, ...], has_second_hop: bool) -> tuple[FeatureDescription, ...]:
    """Return the descriptions of the statistics of known frauds, by root and then by `RelationGroup`."""
    descriptions = []
    for root_name in root_names:
        for group in RelationGroup:
            descriptions += _describe_first_hop_frauds(root_name, group)
            if has_second_hop:
                descriptions += _describe_second_hop_frauds(root_name, group)
    return tuple(descriptions)


@cache
def describe_neighbor_means(root_names: tuple[str, ...], has_second_hop: bool) -> tuple[FeatureDescription, ...]:
    """Return the descriptions of the neighbors' means, by root and then by `RelationGroup`."""
    descriptions = []
    for root_name in root_names:
        for group in RelationGroup:
            descriptions += _describe_first_hop_means(root_name, group)
            if has_second_hop:
                descriptions += _describe_second_hop_means(root_name, group, root_names[0])
    return tuple(descriptions)


def _name_payments(aggregate_name: str) -> str:
    window_phrase = WINDOW_PHRASES.get(aggregate_name.split()[-1])
    return f"payments {window_phrase}" if window_phrase else "earlier payments"


def _name_second_hop_edges(root_name: str, group: RelationGroup, side: int) -> str:
    neighbors = f"{RELATION_NOUNS[group][1]}s".replace("tys", "ties")
    return f"latest payments {SIDE_NAMES[side]} by {root_name}'s {neighbors}"


def _describe_first_hop_frauds(root_name: str, group: RelationGroup) -> list[FeatureDescription]:
    noun = RELATION_NOUNS[group][0]
    edges = f"{root_name}'s {noun}"
    bad_topic, fraud_topic = f"bad neighbours of {root_name}", f"frauds of {root_name}"

    def describe(
        name: str, topic: str, unit: Unit, phrase: str, absent: str = "", decode: Decoder = decode_identity
    ) -> FeatureDescription:
        missing_phrase = f"{edges} include no {absent}" if absent else f"{root_name} has no {noun}"
        missing_phrase = missing_phrase.replace("no latest", "no earlier")
        name = f"{name} among {edges}"
        return FeatureDescription(f"known frauds near {root_name}", name, phrase, unit, topic, missing_phrase, decode)

    return [
        describe("known bad count", bad_topic, Unit.COUNT, f"{edges} include {{value}} with a known bad account"),
        describe("fraud count", fraud_topic, Unit.COUNT, f"{edges} include {{value}} known fraud{{s}}"),
        describe("fraud streak", fraud_topic, Unit.COUNT, f"{edges} end in a streak of {{value}} known fraud{{s}}"),
        describe(
            "age of the last clean payment",
            fraud_topic,
            Unit.DAYS,
            f"the last of {edges} to have no fraud report after the label delay was {{value}} earlier",
            "unreported payment that is old enough to have a label",
            _decode_logarithm,
        ),
        describe("known bad fraction", bad_topic, Unit.FRACTION, f"{{value}} of {edges} are with a known bad account"),
        describe(
            "fraud rate",
            fraud_topic,
            Unit.FRACTION,
            f"{{value}} of {edges} with a known outcome were frauds",
            "payment with a known outcome",
        ),
        describe(
            "age of the last fraud",
            fraud_topic,
            Unit.DAYS,
            f"the last known fraud among {edges} was {{value}} earlier",
            "known fraud",
            _decode_logarithm,
        ),
        describe(
            "age of the fraud streak",
            fraud_topic,
            Unit.DAYS,
            f"a streak of known frauds among {edges} began {{value}} earlier",
            "current streak of frauds",
            _decode_negated_logarithm,
        ),
        describe(
            "smallest amount of the fraud streak",
            fraud_topic,
            Unit.AMOUNT,
            f"a streak of known frauds among {edges} has amounts from {{value}}",
            "current streak of frauds",
            _decode_scaled_amount,
        ),
    ]


def _describe_second_hop_frauds(root_name: str, group: RelationGroup) -> list[FeatureDescription]:
    descriptions = []
    for statistic, unit in (("count", Unit.COUNT), ("fraction", Unit.FRACTION)):
        for side in range(len(SIDE_NAMES)):
            edges = _name_second_hop_edges(root_name, group, side)
            for name, predicate in (("known bad", "involved a known bad account"), ("fraud", "turned out to be fraud")):
                description = FeatureDescription(
                    group=f"known frauds near {root_name}",
                    name=f"{name} {statistic} among the {edges}",
                    phrase=f"{{value}} of the {edges} {predicate}",
                    unit=unit,
                    topic=f"{name} two hops from {root_name}",
                    missing_phrase=f"there are no {edges.replace('latest', 'other')}",
                )
                descriptions.append(description)
    return descriptions


def _describe_first_hop_means(root_name: str, group: RelationGroup) -> list[FeatureDescription]:
    """The means are of signed logarithms, so a decoded mean is close to a geometric mean."""
    edge_noun, neighbor = RELATION_NOUNS[group]
    group_name = f"neighbours of {root_name}"
    aggregate_means = [
        replace(
            description,
            group=group_name,
            topic=f"{neighbor} of {root_name}",
            missing_phrase=f"{root_name} has no {neighbor} that {side_name} {_name_payments(name)}",
            decode=_decode_logarithm,
        )
        for description, (side_name, name) in zip(
            describe_history(f"{root_name}'s average {neighbor}"),
            [(side_name, name) for side_name in SIDE_NAMES for name in SIDE_AGGREGATE_NAMES],
            strict=True,
        )
    ]
    amount_mean = FeatureDescription(
        group=group_name,
        name=f"mean amount of {root_name}'s {edge_noun}",
        phrase=f"{root_name}'s {edge_noun} have amounts around {{value}}",
        unit=Unit.AMOUNT,
        topic=f"{group.name.lower()} amounts of {root_name}",
        missing_phrase=f"{root_name} has no {edge_noun.replace('latest', 'earlier')}",
        decode=_decode_logarithm_of_scaled_amount,
    )
    return [*aggregate_means, amount_mean]


def _describe_second_hop_means(root_name: str, group: RelationGroup, first_root_name: str) -> list[FeatureDescription]:
    descriptions = []
    for side in range(len(SIDE_NAMES)):
        edges = _name_second_hop_edges(root_name, group, side)
        amount_mean = FeatureDescription(
            group=f"neighbours of {root_name}",
            name=f"mean amount of the {edges}",
            phrase=f"the {edges} have amounts around {{value}}",
            unit=Unit.AMOUNT,
            topic=f"{RELATION_NOUNS[group][1]} of {root_name}",
            missing_phrase=f"there are no {edges.replace('latest', 'other')}",
            decode=_decode_scaled_amount,
        )
        return_fraction = replace(
            amount_mean,
            name=f"fraction of the {edges} that involve {first_root_name}",
            phrase=f"{{value}} of the {edges} involve {first_root_name}",
            unit=Unit.FRACTION,
            topic=f"paths from {root_name} to {first_root_name}",
            decode=decode_identity,
        )
        descriptions += [amount_mean, return_fraction]
    return descriptions


def _decode_logarithm(values: np.ndarray) -> float:
    return invert_signed_log(values[0])


def _decode_negated_logarithm(values: np.ndarray) -> float:
    return invert_signed_log(-values[0])


def _decode_scaled_amount(values: np.ndarray) -> float:
    return invert_signed_log(values[0] * LOG_AMOUNT_SCALE)


def _decode_logarithm_of_scaled_amount(values: np.ndarray) -> float:
    return invert_signed_log(invert_signed_log(values[0]) * LOG_AMOUNT_SCALE)
