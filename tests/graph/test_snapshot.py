"""Snapshot fingerprints and formats, and the views of a snapshot."""

import json

import numpy as np
import pytest
from conftest import DAY_MILLISECONDS, build_payment_table, write_test_snapshot

from graphsage_dist.errors import InputError
from graphsage_dist.graph.snapshot import Snapshot
from graphsage_dist.graph.view import SnapshotView, build_training_view
from graphsage_dist.utils.hashing import hash_text_rows

EARLY_PAYMENTS = [("a1", "a2", 1, 0), ("a1", "a2", 2, 1), ("a2", "a3", 3, 1), ("a3", "a3", 4, 1)]
LATE_PAYMENTS = [("a1", "a3", 5, 9), ("a2", "a1", 6, 9), ("a1", "a2", 7, 9), ("a4", "a1", 8, 9)]


def get_id_pairs(view, pair_set_name):
    ids = view.snapshot.read_nodes("a")["id"].take(view.get_node_indices(0)).to_pylist()
    return sorted((ids[source], ids[target]) for source, target in view.topology.get_pairs(pair_set_name, 0))


def test_fingerprint_depends_on_the_rows_but_not_on_their_order(tmp_path, bank_transactions):
    shuffled = bank_transactions.take(np.random.default_rng(0).permutation(len(bank_transactions)))
    first = write_test_snapshot(tmp_path / "1", bank_transactions)
    second = write_test_snapshot(tmp_path / "2", shuffled)
    assert (
        first.fingerprint == second.fingerprint != write_test_snapshot(tmp_path, bank_transactions.slice(1)).fingerprint
    )


def test_row_hashes_keep_their_stored_values():
    table = build_payment_table(("a1", "bé", 0, 0), ("a", "1bé", 0, 0))
    assert hash_text_rows(table["source"], table["target"]).tolist() == [4231668452439164239, 6125970416847251940]


def test_view_merges_parallel_edges_and_holds_out_only_new_pairs_of_its_nodes(tmp_path):
    view = SnapshotView(
        write_test_snapshot(tmp_path, build_payment_table(*EARLY_PAYMENTS, *LATE_PAYMENTS)), cutoff=5 * DAY_MILLISECONDS
    )
    assert view.topology.node_counts == [3]
    assert get_id_pairs(view, "edges") == [("a1", "a2"), ("a2", "a3")]
    assert get_id_pairs(view, "later") == [("a1", "a3")]


def test_training_view_has_no_cutoff_without_validation_pairs(tmp_path):
    assert build_training_view(write_test_snapshot(tmp_path, build_payment_table(*EARLY_PAYMENTS)), 0.2).cutoff is None
    assert (
        build_training_view(
            write_test_snapshot(tmp_path, build_payment_table(*EARLY_PAYMENTS, *LATE_PAYMENTS)), 0.2
        ).cutoff
        == 9 * DAY_MILLISECONDS
    )


def test_snapshot_with_newer_format_version_is_rejected(tmp_path):
    manifest_path = write_test_snapshot(tmp_path, build_payment_table(*EARLY_PAYMENTS)).directory / "manifest.json"
    manifest_path.write_text(json.dumps({**json.loads(manifest_path.read_text()), "format_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        Snapshot(manifest_path.parent)
