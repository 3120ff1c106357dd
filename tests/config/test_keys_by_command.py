"""Each command uses the keys on its command line, or rejects them."""

import re
import shlex
from unittest.mock import Mock

import pytest
from config_helpers import TUNING_OVERRIDES, write_preset
from conftest import REPOSITORY_ROOT, run_cli

from graphsage_dist import cli as cli_module
from graphsage_dist import pipeline
from graphsage_dist.cli.accepted_keys import COMMANDS_BY_KEY, check_command_keys, get_accepting_commands
from graphsage_dist.config import (
    Config,
)
from graphsage_dist.config.command_options import QueryOptions
from graphsage_dist.config.fields import iter_leaf_fields
from graphsage_dist.errors import InputError


@pytest.mark.parametrize(
    "command_line",
    [
        "similar id=1 data.path=a.csv",
        "publish data.path=a.csv",
        "train run=NAME",
        "train -m seed=1,2 run=NAME",
        "direction pairs=[[a,b]] top=5",
        "refresh snapshot.end=2023-04-01",
        "refresh refresh.start=2023-04-01",
        "refresh data.drop=[card]",
        "backfill snapshot.start=2023-04-01",
        "ingest data.path=a.csv id=7",
        "inspect data.path=a.csv snapshot.end=2023-04-01",
        "train fraud.test_from=2023-04-01",
        "train data.columns.source=payer",
        "fraud export.to=out",
        "drift top=5",
        "drift id=7 drift.category=region",
        "serve run=NAME",
        "unload load=3 data.sheet=March",
        "loads params.id=7",
        "runs keep=2",
        "export output=out.parquet",
        "features output=out.parquet run=NAME",
        "features output=out.parquet features.attributes=[age]",
    ],
)
def test_unused_key_is_rejected_with_key_and_command(command_line, tmp_path):
    command, *arguments = command_line.split()
    unused_key, _, _ = arguments[-1].partition("=")
    with pytest.raises(InputError, match=f"`{command}[^`]*` (does not|cannot) use {re.escape(unused_key)}"):
        cli_module.execute_command_line([command, *arguments, f"workspace={tmp_path / 'workspace'}"])
    assert list(tmp_path.iterdir()) == []


def test_unused_key_exits_with_code_2(tmp_path):
    result = run_cli("similar", "id=1", "data.path=a.csv", check=False, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("error: `similar` does not use data.path")


@pytest.mark.parametrize("command", cli_module.COMMANDS)
def test_presets_environment_and_tuning_keys_are_valid_on_every_command(command, tmp_path, monkeypatch):
    handler = Mock(return_value=None)
    monkeypatch.setitem(cli_module.COMMANDS, command, cli_module.handlers.Command("", handler))
    content = "data: {drop: [card]}\nsnapshot: {end: '2023-04-01'}\nrun: first\ntop: 3\nexport: {to: out}"
    overrides = [f"workspace={tmp_path / 'w'}", f"storage={tmp_path / 's'}", "neo4j.heap_gb=1", "cluster.threads=1"]
    overrides += ["format=json", "experiment=mine", "model=gat", *TUNING_OVERRIDES]
    cli_module.execute_command_line([*command.split(), "--config-dir", write_preset(tmp_path, content), *overrides])
    assert handler.call_args.args[0].config.snapshot.end == "2023-04-01"


def test_key_table_lists_existing_commands_and_all_selecting_keys():
    listed_commands = {command.split()[0] for commands in COMMANDS_BY_KEY.values() for command in commands}
    assert listed_commands <= cli_module.COMMANDS.keys()
    shared_sections = ("neo4j.", "cluster.", "graph.", "serve.", "features.", "model.", "train.")
    keys = [
        key
        for key, _ in [*iter_leaf_fields(Config), *iter_leaf_fields(QueryOptions)]
        if not key.startswith(shared_sections)
    ]
    assert {key for key in keys if get_accepting_commands(key) is None} == {
        *("workspace", "storage", "seed", "format", "refresh.steps", "refresh.lr", "fraud.negatives", "fraud.hidden"),
        *("fraud.num_neighbors", "fraud.hub_degree", "fraud.batch_size", "fraud.lr", "fraud.max_steps"),
        *("fraud.focal_gamma", "fraud.explained"),
    }


def test_documented_command_lines_pass_key_table():
    command_lines = []
    for path in [
        REPOSITORY_ROOT / "README.md",
        *REPOSITORY_ROOT.glob("docs/*.md"),
        *REPOSITORY_ROOT.glob("k8s/*/*.yaml"),
    ]:
        text = re.sub(r"\\\n|\n +(?=[\w.]+=)", " ", path.read_text())
        command_lines += re.findall(r"^(?:[^`\n]* )?graphsage-dist ([a-z]+) (.*=.*)", text, re.MULTILINE)
    assert len(command_lines) > 25
    for command, arguments in command_lines:
        keys = [word.partition("=")[0] for word in shlex.split(arguments.split("`")[0], comments=True) if "=" in word]
        if command == "drift" and "id" in keys:
            command = "drift id=ID"
        check_command_keys(command, [key for key in keys if key not in ("data", "search")])


@pytest.mark.parametrize(
    ("command_line", "function_name", "expected_arguments"),
    [
        ("erase id=007 type=card", "erase", ("007", "card")),
        ("prune keep=2", "prune", (2,)),
        ("runs", "runs", ()),
    ],
)
def test_command_passes_its_keys_and_prints_untruncated_result(
    command_line, function_name, expected_arguments, tmp_path, monkeypatch, capsys
):
    long_text = "x" * 200
    function = Mock(return_value=(["run"], [[long_text]]) if command_line == "runs" else {"run": long_text})
    monkeypatch.setattr(pipeline, function_name, function)
    cli_module.execute_command_line([*command_line.split(), f"workspace={tmp_path}", "format=table"])
    function.assert_called_once_with(Config(str(tmp_path)), *expected_arguments)
    assert long_text in capsys.readouterr().out


def test_erase_and_prune_require_their_key(tmp_path):
    for arguments, message in [(["erase"], "id=ID"), (["prune"], "keep=N"), (["prune", "keep=0"], "at least 1")]:
        with pytest.raises(InputError, match=message):
            cli_module.execute_command_line([*arguments, f"workspace={tmp_path}"])
    with pytest.raises(InputError, match="at least 1"):
        pipeline.prune(Config(str(tmp_path)), 0)
