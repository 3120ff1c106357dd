"""Grid sweeps, adaptive searches, and the repetition of a run."""

import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from conftest import parse_csv_output, run_cli, write_test_snapshot

from graphsage_dist import pipeline
from graphsage_dist.config import Config, TrainConfig
from graphsage_dist.errors import Failure, InputError
from graphsage_dist.sweeps.space import Space
from graphsage_dist.sweeps.sweep import METRIC_COLUMNS, sweep
from graphsage_dist.training.checkpoints import MetricsHistoryCallback
from graphsage_dist.utils.files import update_symlink

SHORT_TRAINING_OVERRIDES = ["train.max_steps=10", "train.validate_every=5", "train.batch_size=64", "train.negatives=32"]


@pytest.fixture
def workspace(tmp_path, bank_transactions):
    update_symlink(
        tmp_path / "w/snapshots/latest",
        write_test_snapshot(tmp_path / "w/snapshots", bank_transactions[:5000]).directory,
    )
    return tmp_path / "w"


def test_grid_sweep_ranks_trials_shares_features_and_publishes_only_a_named_run(config, database, tmp_path):
    overrides = [
        f"workspace={tmp_path}",
        f"neo4j.uri={config.neo4j.uri}",
        f"neo4j.password_file={config.neo4j.password_file}",
    ]
    run_cli("ingest", "data=synthetic", "data.nodes=500", *overrides)
    process = run_cli(
        "train", "-m", "model.hidden=0,16,32", "train.lr=1e-3,3e-3", *SHORT_TRAINING_OVERRIDES, *overrides
    )
    trials = parse_csv_output(process)
    assert [trial["rank"] for trial in trials] == ["1", "2", "3", "4", "", ""]
    scores = [float(trial["score"]) for trial in trials[:4]]
    assert sorted(scores, reverse=True) == scores
    for trial, score in zip(trials, scores, strict=False):
        mean_auc = (float(trial["auc"]) + float(trial["auc_uniform"])) / 2
        assert score == pytest.approx(mean_auc + float(trial["recall_at_100"]), abs=1e-3)
        assert int(trial["candidates"]) > 1
    assert len({(trial["model.hidden"], trial["train.lr"]) for trial in trials}) == 6
    assert "model.hidden must be at least 1" in trials[-1]["error"]
    assert [path.read_text() for path in tmp_path.glob("sweeps/*/trials.csv")] == [process.stdout]
    assert len(list(tmp_path.glob("snapshots/latest/views/*/rows-*"))) == 1
    best_config = json.loads((tmp_path / "runs" / trials[0]["run"] / "config.json").read_text())
    assert best_config["model"]["hidden"] == int(trials[0]["model.hidden"])

    version_query = "MATCH (n:Entity) RETURN DISTINCT n.embedding_version"
    assert pipeline.cypher(config, version_query).rows == [[None]]
    assert "Choose run=NAME" in run_cli("publish", *overrides, check=False).stderr
    run_cli("publish", f"run={trials[0]['run']}", *overrides)
    assert pipeline.cypher(config, version_query).rows == [[trials[0]["run"]]]


def test_interrupted_search_resumes_and_finished_search_restarts(workspace, monkeypatch):
    space = Space.of(
        ["search=default", "search.trials=4", "model.hidden=16", *SHORT_TRAINING_OVERRIDES, f"workspace={workspace}"]
    )
    assert "model.hidden" not in space.axes
    finished_epochs = []
    original_hook = MetricsHistoryCallback.on_train_epoch_end

    def interrupt_third_trial(*arguments):
        finished_epochs.append(None)
        if len(finished_epochs) == 6:
            raise KeyboardInterrupt
        original_hook(*arguments)

    monkeypatch.setattr(MetricsHistoryCallback, "on_train_epoch_end", interrupt_third_trial)
    with pytest.raises(KeyboardInterrupt):
        sweep(space)
    _, resumed = sweep(space)
    assert (len(finished_epochs), len(list(workspace.glob("runs/2*")))) == (9, 4)
    _, repeated = sweep(space)
    assert [row[2:-3] for row in resumed] == [row[2:-3] for row in repeated]
    assert len(list(workspace.glob("runs/2*"))) == 8


def test_sweep_ranks_high_recall_above_high_auc_and_accepts_a_run_without_a_score(workspace, monkeypatch):
    summaries = [
        {"run": "without score", "auc": 0.9},
        {"run": "coarse", "auc": 0.95, "recall_at_100": 0.05, "score": 1.0},
        {"run": "sharp", "auc": 0.85, "recall_at_100": 0.6, "score": 1.45},
    ]
    train_trial = Mock(side_effect=[dict.fromkeys(METRIC_COLUMNS) | summary for summary in summaries])
    monkeypatch.setattr("graphsage_dist.sweeps.sweep._train_trial", train_trial)
    columns, rows = sweep(Space.of(["seed=0,1,2", f"workspace={workspace}"]))
    assert [row[columns.index("run")] for row in rows] == ["sharp", "coarse", "without score"]


def test_search_moves_toward_higher_scores():
    rounds = Space.of(["model.dropout=interval(0.0,0.9)", "search.trials=40"]).iter_rounds(2)
    values = [float(choice["model.dropout"]) for choice in next(rounds)]
    while len(values) < 40:
        scores = [1 - abs(value - 0.2) for value in values[-2:]]
        values += [float(choice["model.dropout"]) for choice in rounds.send(scores)]
    assert sorted(abs(value - 0.2) for value in values[20:])[10] < 0.1


def test_commas_in_lists_and_file_names_do_not_split_sweep_values():
    space = Space.of(["model.num_neighbors=[5,5],[9]", "model=sage,gat", "seed=range(3)", "data.path=a,b (1).csv"])
    configs = [space.compose_trial_config(choice) for choice in next(space.iter_rounds(1))]
    assert (
        len({(config.model.num_neighbors, bool(config.model.conv), config.seed) for config in configs})
        == space.trial_count
        == 12
    )
    assert space.settings.source.path == "a,b (1).csv"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lr=1e-3", "several values"),
        ("train.lrr=1,2", r"Did you mean train\.lr"),
        ("cluster.trainers=1,2", "To sweep the seed"),
        ("seed=range(1000000000)", "limit is"),
        ("seed=range(3,1)", "empty range"),
        ("train.lr=tag(log,interval(0,1))", "above 0"),
        ("train.lr=interval(1", "Cannot parse"),
    ],
)
def test_invalid_sweep_is_rejected_before_any_trial(override, message):
    with pytest.raises(InputError, match=message):
        Space.of([override])


def test_sweep_fails_if_every_trial_fails(workspace):
    with pytest.raises(Failure, match="Every trial failed"):
        sweep(Space.of(["model.dropout=1,2", f"workspace={workspace}"]))


def test_run_is_repeatable_from_shared_storage_alone(workspace, tmp_path):
    train = TrainConfig(max_steps=10, batch_size=64, lr=0.01)
    config = Config(str(workspace), seed=7, train=train, storage=str(tmp_path / "shared"))
    other_thread_count = 2 if torch.get_num_threads() == 1 else 1
    first = pipeline.train(replace(config, cluster=replace(config.cluster, threads=other_thread_count)))
    shutil.rmtree(workspace)
    repeated = pipeline.repeat(Config(str(tmp_path / "elsewhere"), run=first["run"], storage=config.storage))
    assert repeated.pop("run") != first.pop("run")
    assert repeated == {**first, "identical": True}
