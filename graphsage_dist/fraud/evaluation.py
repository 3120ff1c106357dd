"""Evaluate an experiment's models on its test examples, as keys of fraud.json."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphsage_dist.fraud.metrics import compare_models, summarize_calibration
from graphsage_dist.fraud.model_names import TABULAR_MODEL
from graphsage_dist.fraud.scorer_training import Validation

SELECTED = "selected"  # the name under which the final scores are compared with the models


class ScoredTestExamples(NamedTuple):
    """The test examples. Each array has a row for each."""

    scores_by_model: dict[str, np.ndarray]
    probabilities: np.ndarray  # from the selected model
    is_fraud: np.ndarray
    has_label: np.ndarray  # whether the row was reviewed
    accounts: np.ndarray


def evaluate_experiment(examples: ScoredTestExamples, alert_fraction: float, seed: int) -> dict[str, Any]:
    """Return the metrics on the whole population, and under "reviewed" on the rows with a label if those differ."""

    def evaluate_rows(rows: np.ndarray | slice) -> dict[str, Any]:
        all_scores = examples.scores_by_model | {SELECTED: examples.probabilities}
        scores_by_model = {name: scores[rows] for name, scores in all_scores.items()}
        labels = examples.is_fraud[rows]
        models = compare_models(scores_by_model, labels, examples.accounts[rows], alert_fraction, seed)
        return {"cases": len(labels), "frauds": int(labels.sum()), "models": models}

    population = evaluate_rows(slice(None))
    selected_metrics = population["models"].pop(SELECTED)
    has_cleared_rows = (examples.has_label & ~examples.is_fraud).any()
    unlabeled_count = int((~examples.has_label).sum())
    description = f"all test cases, of which {unlabeled_count:,} have no label and count as no fraud"
    return {
        "population": description if unlabeled_count else "all test cases, each of which has a label",
        **population,
        SELECTED: selected_metrics,
        "reviewed": evaluate_rows(examples.has_label) if has_cleared_rows and unlabeled_count else None,
        "verdict": _format_conclusion(selected_metrics, population["models"][TABULAR_MODEL]),
        "calibration_report": summarize_calibration(examples.probabilities, examples.is_fraud),
    }


def summarize_validation(validations: Sequence[Validation]) -> dict[str, Any]:
    """Return the model that most splits selected, and the validation results, averaged over the splits."""
    [(model_name, _)] = Counter(validation.selected_model for validation in validations).most_common(1)
    first = validations[0]
    summary = {
        "method": "the end of the training period" if first.is_later_period else "cross-validation in the training set",
        "cases": round(np.mean([validation.example_count for validation in validations])),
        "frauds": round(np.mean([validation.fraud_count for validation in validations])),
        "pr_auc": {
            name: float(np.mean([validation.pr_auc_by_model[name] for validation in validations]))
            for name in first.pr_auc_by_model
        },
        "selected_by_split": [validation.selected_model for validation in validations],
    }
    return {"model": model_name, "validation": summary}


def _format_conclusion(selected_metrics: dict[str, Any], tabular_metrics: dict[str, Any]) -> str:
    """Return a sentence that compares the selected model with the tabular one, which isolates the graph's effect."""
    gain = selected_metrics["pr_auc"] - tabular_metrics["pr_auc"]
    lower_bound, upper_bound = selected_metrics["gains"][TABULAR_MODEL]["pr_auc"]
    change = f"PR-AUC changes by {gain:+.3f} (95% interval {lower_bound:+.3f} to {upper_bound:+.3f})"
    if lower_bound == upper_bound == 0:
        return "The graph adds nothing to the scores, which are those of the tabular model."
    if lower_bound > 0:
        return f"The graph helps: {change}."
    return f"The graph adds nothing that this test can show: {change}."
