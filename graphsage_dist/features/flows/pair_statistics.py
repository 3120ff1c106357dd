"""Features of a node's own pairs: pass-through, fan-in and fan-out, concentration and reciprocity."""

import numpy as np

from graphsage_dist.features.flows.payments import compile_kernel, compute_fraction


@compile_kernel
def fill_pair_statistics(
    features: np.ndarray, offsets: np.ndarray, pairs: np.ndarray, type_start: int, type_stop: int
) -> None:
    """Fill the `features` of one node type, which is the nodes from `type_start` to `type_stop`, from a `PairGraph`."""
    for node in range(type_start, type_stop):
        inflow = outflow = squared_inflow = squared_outflow = same_type_inflow = same_type_outflow = 0.0
        reciprocal_amount = 0.0
        fan_in = fan_out = 0
        for index in range(offsets[node], offsets[node + 1]):
            pair = pairs[index]
            received = np.float64(pair["received"])
            sent = np.float64(pair["sent"])
            inflow += received
            outflow += sent
            squared_inflow += received * received
            squared_outflow += sent * sent
            fan_in += int(received > 0)
            fan_out += int(sent > 0)
            reciprocal_amount += min(received, sent)
            if type_start <= pair["counterparty"] < type_stop:
                same_type_inflow += received
                same_type_outflow += sent
        pass_through = min(inflow, outflow)
        row = features[node]
        row["inflow"] = inflow
        row["outflow"] = outflow
        row["net_inflow"] = inflow - outflow
        row["pass_through_amount"] = pass_through
        row["pass_through_fraction"] = compute_fraction(pass_through, max(inflow, outflow))
        row["fan_in"] = fan_in
        row["fan_out"] = fan_out
        row["inflow_concentration"] = compute_fraction(squared_inflow, inflow * inflow)
        row["outflow_concentration"] = compute_fraction(squared_outflow, outflow * outflow)
        row["same_type_inflow_fraction"] = compute_fraction(same_type_inflow, inflow)
        row["same_type_outflow_fraction"] = compute_fraction(same_type_outflow, outflow)
        row["reciprocal_count"] = fan_in + fan_out - (offsets[node + 1] - offsets[node])
        row["reciprocal_amount"] = reciprocal_amount
        row["reciprocal_fraction"] = compute_fraction(reciprocal_amount, pass_through)
