"""The settings that `refresh` takes from the previous run, and those that the user gives."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from graphsage_dist.loaders.table import Table

from graphsage_dist import pipeline
from graphsage_dist.commands.version_settings import inherit_config
from graphsage_dist.config import Config, ModelConfig, RefreshConfig, TrainConfig
from graphsage_dist.config.compose import compose_settings
from graphsage_dist.errors import InputError
from graphsage_dist.utils.versioned_json import write_json
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.run import Run


def inherit_run_config(config, run_directory):
    return inherit_config(config, Workspace.from_config(config), Run(run_directory))


def read_run_record(config, summary):
    return json.loads(Path(config.workspace, "runs", summary["run"], "config.json").read_text())


def write_run_record(workspace, name, config):
    """Write a config.json that has neither `given_keys` nor `scratch_train`, and return the run's directory."""
    run_directory = workspace / "runs" / name
    sections = {section: asdict(getattr(config, section)) for section in ("features", "model", "train")}
    write_json(run_directory / "config.json", sections)
    return run_directory


def test_scratch_refresh_uses_given_default_and_inherits_other_keys(
    config, database, bank_transactions, tmp_path, caplog
):
    def compose_config(*overrides):
        return replace(compose_settings(overrides).config, workspace=config.workspace, neo4j=config.neo4j)

    pq.write_table(bank_transactions, tmp_path / "payments.parquet")
    first_overrides = ["model.hidden=256", "model.dropout=0.1", "train.lr=1e-3", "train.max_steps=7"]
    first_config = compose_config(*first_overrides, "train.batch_size=64", "refresh.window=3m")
    first = pipeline.refresh(first_config, Table(str(tmp_path / "payments.parquet")))
    warm = pipeline.refresh(compose_config("refresh.steps=2", "refresh.force=true"))
    assert (warm["model"], read_run_record(config, warm)["train"]["max_steps"]) == ("warm", 2)
    shutil.rmtree(Path(config.workspace, "runs", first["run"]))

    scratch = pipeline.refresh(compose_config("refresh.model=scratch", "model.hidden=128", "refresh.force=true"))
    record = read_run_record(config, scratch)
    assert (record["model"]["hidden"], record["model"]["dropout"]) == (128, 0.1)
    assert [record["train"][name] for name in ("lr", "max_steps", "validation_share")] == [1e-3, 7, 0.05]
    assert {"model.hidden", "refresh.model"} <= set(record["given_keys"])
    assert {"model.dropout", "train.lr"}.isdisjoint(record["given_keys"])

    pipeline.embed(config)
    assert f"is a window: it has only the transactions from {scratch['start']} and before" in caplog.text


def test_explicit_default_requires_scratch_mode_if_previous_run_differs(tmp_path):
    previous_directory = write_run_record(tmp_path, "first", Config(model=ModelConfig(hidden=256)))
    config = Config(str(tmp_path), model=ModelConfig(hidden=128))
    with pytest.raises(InputError, match=r"model\.hidden is 256, not 128\. Add refresh\.model=scratch"):
        inherit_run_config(config, previous_directory)
    assert inherit_run_config(replace(config, refresh=RefreshConfig("scratch")), previous_directory).model.hidden == 128
    assert (
        inherit_run_config(Config(str(tmp_path), model=ModelConfig(dropout=0.5)), previous_directory).model.hidden
        == 256
    )


@pytest.mark.parametrize(("previous_preset", "preset"), [("deeptrax", "sage"), ("gat", "sage"), ("deeptrax", "gat")])
def test_model_preset_replaces_previous_method(tmp_path, previous_preset, preset):
    previous_directory = write_run_record(tmp_path, "first", compose_settings([f"model={previous_preset}"]).config)
    config = compose_settings([f"workspace={tmp_path}", "refresh.model=scratch", f"model={preset}"]).config
    assert inherit_run_config(config, previous_directory).model == config.model


def test_warm_run_without_scratch_record_inherits_from_its_origin(tmp_path):
    origin_directory = write_run_record(tmp_path, "first", Config(train=TrainConfig(lr=1e-3, max_steps=5000)))
    warm_settings = TrainConfig(lr=1e-4, max_steps=100, validation_share=0, negatives=8, previous="first", warm=True)
    previous_directory = write_run_record(tmp_path, "second", Config(train=warm_settings))
    config = Config(str(tmp_path), refresh=RefreshConfig("scratch"))
    assert inherit_run_config(config, previous_directory).train == TrainConfig(lr=1e-3, max_steps=5000, negatives=8)
    assert (
        inherit_run_config(replace(config, train=TrainConfig(max_steps=1000)), previous_directory).train.max_steps
        == 1000
    )
    shutil.rmtree(origin_directory)
    assert inherit_run_config(config, previous_directory).train == TrainConfig(negatives=8)
