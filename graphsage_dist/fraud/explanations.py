"""Explain an example's score by its features, and by the transactions whose removal lowers it most.

A drop is the decrease of the final logit when transactions are excluded from neighbor sampling. That changes the
neighbor features and the GNN outputs, but not the aggregates, the flow features or the embeddings.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from graphsage_dist.config import GraphConfig
from graphsage_dist.database.read.subgraph_query import build_subgraph_query
from graphsage_dist.fraud.feature_store import FeatureStore
from graphsage_dist.fraud.labels import FraudLabels
from graphsage_dist.fraud.reasons import list_reasons
from graphsage_dist.fraud.relevant_payments import select_relevant_payments
from graphsage_dist.fraud.scorer import ExampleInputs, FeatureContributions, FraudScorer
from graphsage_dist.fraud.temporal_sampler import NEVER, NO_TRANSACTION
from graphsage_dist.graph.snapshot import NO_TIME, Transactions
from graphsage_dist.utils.time import format_iso_timestamp

MAX_CITED_EDGES = 20
MIN_SHOWN_EDGES = 10  # if fewer are cited, the roots' most relevant payments are added
DROP_TOLERANCE = 0.2  # the fraction of the largest drop that may be given up to cite fewer edges
SHAPLEY_PERMUTATION_COUNT = 2  # each is also used in reverse
MAX_SHAPLEY_TRIALS = 128  # if the permutations need more predictions than this, only the first is used
# More orders are tried, up to this many times, while the ranking gives less than this fraction of the total drop.
MAX_REFINEMENT_COUNT = 4
MIN_EXPLAINED_FRACTION = 0.5

# Maps a (trials, any number) array of transaction indices to the logit without each row's transactions.
type LogitFunction = Callable[[np.ndarray], np.ndarray]


class EdgeAttribution(NamedTuple):
    """How an example's logit depends on the transactions at its first hop."""

    cited_indices: list[int]  # transaction indices, the most important first
    shapley_values: dict[int, float]  # by transaction index
    faithfulness: dict[str, float] | None  # the drops for the "cited" and for equally many "random" transactions


NO_ATTRIBUTION = EdgeAttribution([], {}, None)


def explain_example(
    scorer: FraudScorer,
    feature_store: FeatureStore,
    example: ExampleInputs,
    graph_config: GraphConfig,
    labels: FraudLabels,
) -> dict[str, Any]:
    """Return the explanation of one example, as in fraud.json and in the response of /explain.

    An edge's "selected_by" is "model" if it is cited, and else the criterion of `select_relevant_payments`.
    """
    [roots], [decision_time] = example.seeds.roots, example.seeds.decision_time

    def predict_without(excluded_transactions: np.ndarray) -> np.ndarray:
        copies = example.take(np.zeros(len(excluded_transactions), int))
        seeds = copies.seeds._replace(excluded_transactions=excluded_transactions)
        return scorer.predict_logits(feature_store, copies._replace(seeds=seeds))

    def describe_node(node_index: int) -> dict[str, Any]:
        [is_known_bad] = is_known_bad_account(labels, np.array([node_index]), decision_time)
        return feature_store.get_node(node_index) | {"known_bad": bool(is_known_bad)}

    sampled_indices = np.unique(feature_store.sample_levels(example.seeds, scorer.known_bad)[1].transaction_index)
    attribution = attribute_to_edges(predict_without, sampled_indices)
    criteria = dict.fromkeys(attribution.cited_indices, "model")
    for index, criterion in _find_relevant_payments(feature_store, labels, roots, decision_time, sampled_indices):
        if len(criteria) < MIN_SHOWN_EDGES:
            criteria.setdefault(index, criterion)

    edges = []
    for transaction_index, criterion in criteria.items():
        transaction = feature_store.get_transaction(transaction_index)
        edges.append(
            {
                "source": describe_node(transaction.source),
                "relationship": transaction.relationship,
                "target": describe_node(transaction.target),
                "amount": None if np.isnan(transaction.amount) else transaction.amount,
                "time": None if transaction.time == NO_TIME else format_iso_timestamp(transaction.time),
                "known_fraud": bool(transaction.known_time < decision_time),
                "drop": attribution.shapley_values.get(transaction_index, 0.0),
                "selected_by": criterion,
            }
        )
    contributions = scorer.compute_contributions(feature_store, example)
    return {
        "roots": [describe_node(node_index) for node_index in roots.tolist()],
        "reasons": list_reasons(contributions),
        "edges": edges,
        "contributions": _sum_contributions_by_group(contributions),
        "faithfulness": attribution.faithfulness,
        "cypher": build_subgraph_query(edges, graph_config),
    }


def is_known_bad_account(labels: FraudLabels, node_indices: np.ndarray, times: np.ndarray | int) -> np.ndarray:
    """Return whether each node was labelled as fraud strictly before its time. A label without a date always was.

    With labels on payments no node is known to be bad, since either endpoint of a fraudulent payment may be the victim.
    """
    if labels.is_on_payments:
        return np.zeros(len(node_indices), bool)
    is_stored = node_indices < len(labels.is_fraud)  # a request may add nodes
    if labels.known_times is None:
        return is_stored & labels.is_fraud.take(node_indices, mode="clip")
    return is_stored & (labels.known_times.take(node_indices, mode="clip") < times)


def attribute_to_edges(predict_without: LogitFunction, candidates: np.ndarray) -> EdgeAttribution:
    """Cite the fewest of the transactions `candidates`, in order of Shapley value, that give nearly the largest drop.

    A Shapley value is the mean marginal drop over random removal orders. Leave-one-out would miss redundant evidence:
    among several known frauds, removing any single one may change nothing.
    """
    candidate_count = len(candidates)
    if not candidate_count:
        return NO_ATTRIBUTION
    full_logit, empty_logit = predict_without(np.stack([np.full_like(candidates, NO_TRANSACTION), candidates]))
    if full_logit == empty_logit:  # the model uses no sampled edges
        return NO_ATTRIBUTION

    def compute_cumulative_drops(orders: np.ndarray) -> np.ndarray:
        """Return the drop without the first candidate of each row of `orders`, without the first two, and so on."""
        length = orders.shape[1]
        prefixes = np.where(np.tri(length, dtype=bool), candidates[orders][:, None], NO_TRANSACTION)
        return full_logit - predict_without(prefixes.reshape(-1, length)).reshape(orders.shape)

    rng = np.random.default_rng(0)
    is_affordable = 2 * SHAPLEY_PERMUTATION_COUNT * candidate_count <= MAX_SHAPLEY_TRIALS
    permutations = [rng.permutation(candidate_count) for _ in range(SHAPLEY_PERMUTATION_COUNT if is_affordable else 1)]
    orders = np.concatenate([permutations, np.fliplr(permutations)])
    drops = random_drops = compute_cumulative_drops(orders)
    for refinement_count in range(MAX_REFINEMENT_COUNT + 1):
        shapley_values = np.bincount(orders.ravel(), np.diff(drops, prepend=0).ravel()) / len(orders)
        positive_count = np.clip((shapley_values > 0).sum(), 1, MAX_CITED_EDGES)
        ranked_rows, other_rows = np.split(np.argsort(-shapley_values, kind="stable"), [positive_count])
        [ranked_drops] = compute_cumulative_drops(ranked_rows[None])
        is_sufficient = ranked_drops.max() >= MIN_EXPLAINED_FRACTION * (full_logit - empty_logit)
        if is_sufficient or positive_count == MAX_CITED_EDGES or refinement_count == MAX_REFINEMENT_COUNT:
            break
        # An order reveals only the last of several redundant transactions, so remove the revealed ones first.
        new_orders = np.stack([np.r_[ranked_rows, other_rows], np.r_[ranked_rows, other_rows[::-1]]])
        orders = np.concatenate([orders, new_orders])
        drops = np.concatenate([drops, compute_cumulative_drops(new_orders)])

    values_by_index = dict(zip(candidates.tolist(), shapley_values.tolist(), strict=True))
    if ranked_drops.max() <= 0:  # no transaction raises the score
        return EdgeAttribution([], values_by_index, None)
    last_row = np.argmax(ranked_drops >= (1 - DROP_TOLERANCE) * ranked_drops.max())
    faithfulness = {"cited": float(ranked_drops[last_row]), "random": float(random_drops[:, last_row].mean())}
    return EdgeAttribution(candidates[ranked_rows[: last_row + 1]].tolist(), values_by_index, faithfulness)


def _find_relevant_payments(
    feature_store: FeatureStore, labels: FraudLabels, roots: np.ndarray, decision_time: int, sampled_indices: np.ndarray
) -> list[tuple[int, str]]:
    """Return the transaction index and the criterion of the roots' most relevant payments before `decision_time`."""
    event_graph = feature_store.event_graph
    source, target, _, time = event_graph.transactions
    indices = np.flatnonzero(np.logical_or.reduce([ends == root for ends in (source, target) for root in roots]))
    indices = indices[time[indices] < decision_time]
    transactions = event_graph.transactions.take(indices)
    # A request may add transactions, which only the sampler finds.
    new_indices = sampled_indices[sampled_indices >= event_graph.transaction_count]
    if len(new_indices):
        new_rows = [feature_store.get_transaction(index)[: len(transactions)] for index in new_indices.tolist()]
        transactions = Transactions(*map(np.append, transactions, zip(*new_rows, strict=True)))
    known_times = np.r_[event_graph.known_times[indices], np.full(len(new_indices), NEVER)]
    counterparties = np.where(np.isin(transactions.source, roots), transactions.target, transactions.source)
    is_known_bad = (known_times < decision_time) | is_known_bad_account(labels, counterparties, decision_time)
    criteria = select_relevant_payments(transactions, is_known_bad, roots, MIN_SHOWN_EDGES)
    return list(zip(np.r_[indices, new_indices][list(criteria)].tolist(), criteria.values(), strict=True))


def _sum_contributions_by_group(contributions: FeatureContributions) -> dict[str, float]:
    """Return each feature group's contribution to the logit, the largest first."""
    unique_names, group_indices = np.unique(contributions.features.group_names, return_inverse=True)
    group_sums = np.bincount(group_indices, contributions.shap_values)
    order = np.argsort(-group_sums, kind="stable")
    return dict(zip(unique_names[order].tolist(), group_sums[order].tolist(), strict=True))
