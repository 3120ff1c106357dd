"""The determinism of the synthetic bank, and the patterns that it is meant to contain."""

import pyarrow as pa
import pytest
from graphsage_dist.loaders import synthetic
from graphsage_dist.loaders.synthetic import SyntheticBank

from graphsage_dist.models.ranking import compute_auc
from graphsage_dist.source import TRANSACTIONS


def generate_batches(bank):
    return [batch for batch, _skipped_count in bank.transactions()]


@pytest.fixture(scope="module")
def payments():
    return pa.concat_tables(generate_batches(SyntheticBank())).to_pandas()


@pytest.fixture(scope="module")
def attributes():
    return SyntheticBank().attributes().to_pandas().set_index("id")


@pytest.fixture(scope="module")
def card_payments(payments, attributes):
    """The card payments, joined with their merchants' attributes."""
    return payments[payments.channel == "card"].join(attributes, on="target")


def test_batches_are_determined_by_seed_and_ordered_by_time(monkeypatch):
    monkeypatch.setattr(synthetic, "BATCH_ROWS", 1000)
    batches = generate_batches(SyntheticBank(nodes=500, payments=5000, seed=1))
    assert batches == generate_batches(SyntheticBank(nodes=500, payments=5000, seed=1))
    assert batches != generate_batches(SyntheticBank(nodes=500, payments=5000, seed=2))
    assert max(map(len, batches)) < 1200
    table = pa.concat_tables(batches)
    assert len(table) == 5000
    assert table["timestamp"].to_pandas().is_monotonic_increasing


def test_payments_have_seven_edge_types_and_no_ground_truth_columns(payments):
    expected_type_pairs = {("core", "core")}
    for node_type in ("non_core", "foreign", "merchant"):
        expected_type_pairs |= {("core", node_type), (node_type, "core")}
    assert set(zip(payments.source_type, payments.target_type, strict=True)) == expected_type_pairs
    assert list(payments.columns) == [*TRANSACTIONS.names, "channel"]
    assert {"salary", "refund"} < set(payments.channel)


def test_accounts_transact_only_while_open(payments, attributes):
    # As strings, "0" sorts before every ISO date, and "9" after every one.
    opening_dates = attributes.opened.fillna("0")
    closing_dates = attributes.closed.fillna("9")
    payment_dates = payments.timestamp.dt.strftime("%Y-%m-%d").to_numpy()
    for node_ids in (payments.source, payments.target):
        assert (opening_dates[node_ids].to_numpy() <= payment_dates).all()
        assert (payment_dates < closing_dates[node_ids].to_numpy()).all()
    assert attributes.opened.notna().any()
    assert attributes.closed.notna().any()


def test_only_current_accounts_pay_by_card(card_payments, attributes):
    assert set(attributes["product"][card_payments.source]) == {"current"}


def test_ten_busiest_merchants_are_chains(card_payments, attributes):
    busiest_merchants = card_payments.target.value_counts().index[:10]
    assert attributes.chain[busiest_merchants].all()


def test_median_price_rises_with_tier(card_payments):
    median_prices = card_payments.groupby("tier").amount.median()
    assert median_prices.budget < median_prices.standard < median_prices.premium


def test_dining_fraction_halves_only_in_shock_month(payments, card_payments):
    first_midnight = payments.timestamp.min().normalize()
    month_indices = (card_payments.timestamp - first_midnight).dt.days // 30
    dining_fractions = (card_payments.category == "dining").groupby(month_indices).mean()
    is_below_half_median = dining_fractions < dining_fractions.median() / 2
    assert list(dining_fractions.index[is_below_half_median]) == [8]


def test_mules_have_report_dates_share_devices_and_have_ordinary_aggregates(payments, attributes):
    accounts = attributes[attributes["product"] == "current"]
    is_mule = accounts.mule.astype(bool)
    assert (accounts.mule_known.notna() == is_mule).all()

    shares_device = accounts.device.duplicated(keep=False)
    assert shares_device[is_mule].mean() > 1.5 * shares_device[~is_mule].mean() > 0

    for endpoint in ("source", "target"):
        aggregates = payments.groupby(endpoint).amount.agg(["size", "sum"]).reindex(accounts.index, fill_value=0)
        for _name, values in aggregates.items():
            assert compute_auc(values[is_mule].to_numpy(), values[~is_mule].to_numpy()) < 0.8
