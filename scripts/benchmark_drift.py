"""Measure how well a backfill of the synthetic bank recovers three effects that the simulation contains.

They are the shock (a month in which spending changes), the movers (accounts that change region) and the merchants'
price tiers.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from graphsage_dist.loaders.simulation.population import CATEGORIES, DAYS_PER_MONTH, START_DATE
from graphsage_dist.loaders.synthetic import SyntheticBank
from sklearn.metrics import roc_auc_score

from graphsage_dist import pipeline
from graphsage_dist.config import Config
from graphsage_dist.config.compose import compose_settings

DEFAULT_OVERRIDES = [
    "data=synthetic",
    "data.nodes=5000",
    "data.payments=500000",
    # Each version covers one simulated month.
    "refresh.every=30d",
    "refresh.window=30d",
    "refresh.start=2024-01-01",
]
MAX_PAIRS_PER_CATEGORY = 20


def compute_tier_auc(config: Config, merchants: pd.DataFrame) -> dict[str, float]:
    """Return the mean and the lowest AUC, over the categories, of separating premium from budget merchants.

    The budget-to-premium direction is fitted on half of the categories and evaluated on the other half, both ways.
    """
    brands = pipeline.brands(config, merchants.id.iloc[0], "merchant")
    auc_by_category = {}
    for training_categories in (list(CATEGORIES)[::2], list(CATEGORIES)[1::2]):
        is_training = merchants.category.isin(training_categories)
        pairs: list[tuple[str, str]] = []
        for _, group in merchants[is_training].groupby("category"):
            budget_ids = group.id[group.tier == "budget"]
            premium_ids = group.id[group.tier == "premium"]
            pairs += list(zip(budget_ids, premium_ids, strict=False))[:MAX_PAIRS_PER_CATEGORY]
        _, rows = brands.direction(pairs)
        positions = merchants.id.map({name: position for name, _, position in rows})
        for category, group in merchants[~is_training & (merchants.tier != "standard")].groupby("category"):
            auc_by_category[str(category)] = roc_auc_score(group.tier == "premium", positions[group.index])
    aucs = list(auc_by_category.values())
    return {"mean": round(float(np.mean(aucs)), 3), "lowest": round(min(aucs), 3)}


def run_benchmark(overrides: list[str], workspace: Path) -> dict[str, Any]:
    """Run `backfill` and `drift`, and return their results scored against the simulation's ground truth."""
    settings = compose_settings([f"workspace={workspace}", *DEFAULT_OVERRIDES, *overrides])
    config = settings.config
    bank: SyntheticBank = settings.source
    pipeline.backfill(config, bank)
    study = pipeline.drift(replace(config, drift=replace(config.drift, property=None)))
    periods = pd.read_parquet(f"{study['folder']}/periods.parquet")
    node_scores = pd.read_parquet(f"{study['folder']}/nodes.parquet")[["id", "score"]]

    shock_date = (START_DATE + DAYS_PER_MONTH * bank.generate_population().shock_month).item()
    is_shock_period = periods.since.dt.date == shock_date
    shock_ranks = {
        name: int(periods[name].rank(ascending=False)[is_shock_period].item()) for name in ("shift", "departure")
    }
    nodes = node_scores.merge(bank.attributes().to_pandas(), on="id")
    accounts = nodes[(nodes.type == "core") & nodes.score.notna()]
    moved_during_study = pd.to_datetime(accounts.moved, utc=True) >= periods.since.min()
    evaluated_accounts = accounts[moved_during_study | accounts.moved.isna()]
    merchants = nodes[nodes.type == "merchant"].sort_values("id")
    return {
        **{name: periods[name].round(4).tolist() for name in ("shift", "expected", "departure")},
        "shock_rank": shock_ranks,
        "movers": int(moved_during_study.sum()),
        "mover_auc": round(roc_auc_score(evaluated_accounts.moved.notna(), evaluated_accounts.score), 3),
        "mover_auc_with_earlier_moves": round(roc_auc_score(accounts.moved.notna(), accounts.score), 3),
        "tier_auc": compute_tier_auc(replace(config, run=study["run"]), merchants),
    }


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark drift", description=__doc__)
    parser.add_argument("overrides", nargs="*", help=f"Apply these settings after {' '.join(DEFAULT_OVERRIDES)}.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as workspace:
        print(json.dumps(run_benchmark(options.overrides, Path(workspace))))


if __name__ == "__main__":
    main()
