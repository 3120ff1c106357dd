"""Group accounts into rings: the connected components of the graph among those accounts."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from graphsage_dist.fraud.account_activity import compute_link_mask
from graphsage_dist.graph.snapshot import Transactions

MAX_SHARED_NODE_LINKS = 20  # a device or an address with more links is public, and connects nobody


def find_rings(transactions: Transactions, is_member: np.ndarray) -> np.ndarray:
    """Return a component index for each node. `is_member` and the endpoints of `transactions` use global indices.

    Two members are connected by a transaction between them, or by links (transactions without an amount or a time) to
    the same node, such as a device, unless that node has more than MAX_SHARED_NODE_LINKS links. Only the members'
    indices are meaningful.
    """
    source, target, _, _ = transactions
    node_count = len(is_member)
    is_link = compute_link_mask(transactions)
    link_counts = np.bincount(np.r_[source[is_link], target[is_link]], minlength=node_count)
    is_shared = link_counts <= MAX_SHARED_NODE_LINKS
    is_source_member, is_target_member = is_member[source], is_member[target]
    is_connecting = is_source_member & is_target_member
    is_connecting |= is_link & (is_source_member & is_shared[target] | is_target_member & is_shared[source])
    edges = np.ones(is_connecting.sum(), bool), (source[is_connecting], target[is_connecting])
    return connected_components(coo_array(edges, shape=(node_count, node_count)), directed=False)[1]
