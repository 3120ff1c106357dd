"""The names and definitions of the flow features, in column order."""

import numpy as np

FLOW_FEATURE_DESCRIPTIONS = {
    # pair_statistics.py
    "inflow": "The amount received from other nodes, net of refunds.",
    "outflow": "The amount sent to other nodes, net of refunds.",
    "net_inflow": "The inflow minus the outflow, as an amount.",
    "pass_through_amount": "The amount that was both received and sent: the smaller of inflow and outflow.",
    "pass_through_fraction": "The smaller of inflow and outflow as a fraction of the larger.",
    "fan_in": "The number of nodes that money was received from.",
    "fan_out": "The number of nodes that money was sent to.",
    "inflow_concentration": "The sum of the squares of each sender's fraction of the inflow, from 0 to 1.",
    "outflow_concentration": "The sum of the squares of each receiver's fraction of the outflow, from 0 to 1.",
    "same_type_inflow_fraction": "The fraction of the inflow that came from nodes of the node's own type.",
    "same_type_outflow_fraction": "The fraction of the outflow that went to nodes of the node's own type.",
    "reciprocal_count": "The number of counterparties that money was both sent to and received from.",
    "reciprocal_amount": "The amount that went both ways: the smaller direction, summed over the counterparties.",
    "reciprocal_fraction": "The reciprocal amount as a fraction of the pass-through amount.",
    # counterparties.py
    "exclusive_counterparty_fraction": "The fraction of the counterparties that have no other counterparty.",
    "degree_normalized_amount": (
        "The sum of each pair's amount, divided by the geometric mean of its two nodes' numbers of counterparties."
    ),
    "layered_amount": "The sum of each pair's amount, multiplied by the counterparty's pass-through fraction.",
    "layered_fraction": "The layered amount as a fraction of the inflow plus the outflow.",
    "main_counterparty_amount": "The largest amount that was exchanged with one counterparty, in both directions.",
    "main_counterparty_degree": "The number of counterparties of the counterparty with the largest amount.",
    "main_counterparty_pass_through_fraction": "The pass-through fraction of the counterparty with the largest amount.",
    "main_counterparty_turnover": "The inflow plus the outflow of the counterparty with the largest amount.",
    # rank.py
    "inflow_rank": "The amount-weighted PageRank along the payments, which is 0.15 without inflow.",
    "outflow_rank": "The amount-weighted PageRank against the payments, which is 0.15 without outflow.",
    # triangles.py
    "triangle_count": "The number of pairs of counterparties with payments between them, in any direction.",
    "clustering_coefficient": "The triangle count as a fraction of all pairs of counterparties.",
    "triangle_amount": "The amount on each triangle's smallest side, summed over the triangles.",
    "triangle_inflow": "The amount received from counterparties that share a triangle with the node.",
    "triangle_outflow": "The amount sent to counterparties that share a triangle with the node.",
    "triangle_inflow_fraction": "The triangle inflow as a fraction of the inflow.",
    "triangle_outflow_fraction": "The triangle outflow as a fraction of the outflow.",
    "three_cycle_count": "The number of directed cycles of three nodes through the node.",
    "three_cycle_amount": "The smallest amount along each directed cycle of three nodes, summed over those cycles.",
    "round_trip_amount": "The amount on cycles of two or three nodes: the reciprocal plus the three-cycle amount.",
    "round_trip_fraction": "The round-trip amount as a fraction of the inflow plus the outflow, at most 1.",
    # paths.py
    "four_cycle_count": "The number of directed cycles of four nodes through the node, along major payments.",
    "time_ordered_cycle_count": (
        "The number of cycles of three or four major payments that leave the node and return to it in time order."
    ),
    "scatter_width": (
        "The largest number of the node's receivers whose major payments go on to one other node, up to 8."
    ),
    "gather_width": "The largest number of the node's senders whose major payments come from one other node, up to 8.",
    # timing.py
    "forwarded_fraction": "The fraction of the received amount that was sent on, at the same time or later.",
    "forwarded_within_day_fraction": "The fraction of the received amount that was sent on at most 24 hours later.",
    "dwell_days": "The amount-weighted mean of the days from receiving money to sending it on, last in first out.",
    "received_burst_count": "The largest number of payments received in less than 24 hours.",
    "sent_burst_count": "The largest number of payments sent in less than 24 hours.",
    "received_burst_fraction": "The largest fraction of the received amount that arrived in less than 24 hours.",
    "sent_burst_fraction": "The largest fraction of the sent amount that left in less than 24 hours.",
}
FLOW_FEATURE_NAMES = tuple(FLOW_FEATURE_DESCRIPTIONS)
# One node's features. The kernels fill an array of these records, which starts as zeros.
FLOW_RECORD = np.dtype([(name, np.float32) for name in FLOW_FEATURE_NAMES])

# The inputs of a model with `features.flows`. Stored models depend on this order and on these features' definitions.
FLOW_INPUT_NAMES = (
    "pass_through_fraction",
    "layered_amount",
    "layered_fraction",
    "main_counterparty_pass_through_fraction",
    "round_trip_amount",
    "round_trip_fraction",
    "triangle_count",
    "clustering_coefficient",
    "triangle_inflow_fraction",
)
# The features that are also coordinates of an embedding. Stored models depend on them in the same way.
FLOW_COORDINATE_AMOUNT_NAMES = ("layered_amount", "round_trip_amount", "triangle_inflow")
FLOW_COORDINATE_FRACTION_NAMES = ("main_counterparty_pass_through_fraction",)
FLOW_COORDINATE_NAMES = (*FLOW_COORDINATE_AMOUNT_NAMES, *FLOW_COORDINATE_FRACTION_NAMES)
