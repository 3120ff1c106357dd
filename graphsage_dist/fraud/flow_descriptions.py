"""Describe the flow features, which features/flows/names.py defines."""

from functools import cache

from graphsage_dist.features.flows.names import FLOW_FEATURE_NAMES
from graphsage_dist.fraud.descriptions import FeatureDescription, Unit

AMOUNT, COUNT, DAYS, FRACTION, NUMBER = Unit.AMOUNT, Unit.COUNT, Unit.DAYS, Unit.FRACTION, Unit.NUMBER

# By topic, each feature's unit and its phrase, which follows the name of the root.
FLOW_PHRASES = {
    "received amounts": {"inflow": (AMOUNT, "has an inflow of {value}")},
    "sent amounts": {"outflow": (AMOUNT, "has an outflow of {value}")},
    "pass-through": {
        "net_inflow": (AMOUNT, "has a net inflow of {value}"),
        "pass_through_amount": (AMOUNT, "both received and sent {value}"),
        "pass_through_fraction": (FRACTION, "has an inflow and an outflow that match to {value}"),
        "forwarded_fraction": (FRACTION, "passed on {value} of inflow"),
        "forwarded_within_day_fraction": (FRACTION, "passed on {value} of inflow within a day"),
        "dwell_days": (DAYS, "held money for {value} before passing it on"),
    },
    "received counterparties": {
        "fan_in": (COUNT, "received money from {value} payer{s}"),
        "inflow_concentration": (FRACTION, "has an inflow that is {value} concentrated on one payer"),
    },
    "sent counterparties": {
        "fan_out": (COUNT, "sent money to {value} payee{s}"),
        "outflow_concentration": (FRACTION, "has an outflow that is {value} concentrated on one payee"),
    },
    "own type": {
        "same_type_inflow_fraction": (FRACTION, "received {value} of inflow from nodes of its own type"),
        "same_type_outflow_fraction": (FRACTION, "sent {value} of outflow to nodes of its own type"),
    },
    "round trips": {
        "reciprocal_count": (COUNT, "both paid and was paid by {value} counterpart{ies}"),
        "reciprocal_amount": (AMOUNT, "sent {value} back and forth with its counterparties"),
        "reciprocal_fraction": (FRACTION, "exchanged {value} of the money that passed through it back and forth"),
        "three_cycle_count": (COUNT, "is on {value} payment cycle{s} of three nodes"),
        "three_cycle_amount": (AMOUNT, "moved {value} around cycles of three nodes"),
        "round_trip_amount": (AMOUNT, "moved {value} on round trips"),
        "round_trip_fraction": (FRACTION, "moved {value} of its turnover on round trips"),
        "four_cycle_count": (COUNT, "is on {value} payment cycle{s} of four nodes"),
        "time_ordered_cycle_count": (COUNT, "got money back through {value} chain{s} of three or four payments"),
    },
    "small counterparties": {
        "exclusive_counterparty_fraction": (FRACTION, "is the only counterparty of {value} of its counterparties"),
        "degree_normalized_amount": (AMOUNT, "has an index of {value} for turnover with small counterparties"),
    },
    "layering": {
        "layered_amount": (AMOUNT, "exchanged {value} with counterparties that pass money on"),
        "layered_fraction": (FRACTION, "exchanged {value} of its turnover with counterparties that pass money on"),
        "main_counterparty_pass_through_fraction": (
            FRACTION,
            "has a main counterparty whose inflow and outflow match to {value}",
        ),
    },
    "main counterparty": {
        "main_counterparty_amount": (AMOUNT, "exchanged {value} with its main counterparty"),
        "main_counterparty_degree": (COUNT, "has a main counterparty that trades with {value} node{s}"),
        "main_counterparty_turnover": (AMOUNT, "has a main counterparty with a turnover of {value}"),
    },
    "rank": {
        "inflow_rank": (NUMBER, "has a PageRank of {value} as a destination of money"),
        "outflow_rank": (NUMBER, "has a PageRank of {value} as a source of money"),
    },
    "triangles": {
        "triangle_count": (COUNT, "has {value} pair{s} of counterparties that also pay each other"),
        "clustering_coefficient": (FRACTION, "has counterparties of which {value} of the pairs also pay each other"),
        "triangle_amount": (AMOUNT, "moved {value} within triangles of nodes that pay each other"),
        "triangle_inflow": (AMOUNT, "received {value} from counterparties that also pay each other"),
        "triangle_outflow": (AMOUNT, "sent {value} to counterparties that also pay each other"),
        "triangle_inflow_fraction": (FRACTION, "received {value} of inflow from counterparties that pay each other"),
        "triangle_outflow_fraction": (FRACTION, "sent {value} of outflow to counterparties that pay each other"),
    },
    "scatter and gather": {
        "scatter_width": (COUNT, "reaches one other node through {value} of its payees"),
        "gather_width": (COUNT, "is reached from one other node through {value} of its payers"),
    },
    "received bursts": {
        "received_burst_count": (COUNT, "received {value} payment{s} within 24 hours"),
        "received_burst_fraction": (FRACTION, "received {value} of inflow within 24 hours"),
    },
    "sent bursts": {
        "sent_burst_count": (COUNT, "sent {value} payment{s} within 24 hours"),
        "sent_burst_fraction": (FRACTION, "sent {value} of outflow within 24 hours"),
    },
}


@cache
def describe_flows(root_name: str) -> tuple[FeatureDescription, ...]:
    """Return the descriptions of a root's FLOW_FEATURE_NAMES."""
    descriptions = {
        name: FeatureDescription(
            group=f"money flows of {root_name}",
            name=f"{name} of {root_name}",
            phrase=f"{root_name} {phrase}",
            unit=unit,
            topic=f"{topic} of {root_name}",
            missing_phrase=f"{root_name} is new",
        )
        for topic, phrases in FLOW_PHRASES.items()
        for name, (unit, phrase) in phrases.items()
    }
    return tuple(descriptions[name] for name in FLOW_FEATURE_NAMES)
