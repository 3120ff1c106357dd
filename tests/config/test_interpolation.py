"""Interpolations resolve against the merged settings, and never reveal a secret."""

import pytest
from config_helpers import write_preset

from graphsage_dist.config.compose import compose_settings
from graphsage_dist.errors import InputError


def test_interpolation_resolves_command_line_values_and_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("FEED", "/feeds")
    monkeypatch.setenv("STEPS", "7")
    directory = write_preset(
        tmp_path,
        "workspace: first\nstorage: ${workspace}/shared\nrefresh: {lr: '${train.lr}', steps: '${oc.env:STEPS}'}\n"
        "data: {path: '${oc.env:FEED}/a.csv', rejects: '${data.path}.rejects', drop: ['${data.columns.source}']}",
    )
    config, _, source, _ = compose_settings(["experiment=mine"], directory)
    assert (config.storage, config.refresh.lr, config.refresh.steps) == ("first/shared", 0.003, 7)
    assert (source.path, source.rejects, source.drop) == ("/feeds/a.csv", "/feeds/a.csv.rejects", ("source",))

    file_name = r"a\${b} ${c.csv"
    overrides = ["experiment=mine", "workspace=other", "train.lr=0.5", f"data.path={file_name}"]
    config, _, source, _ = compose_settings(overrides, directory)
    assert (config.storage, config.refresh.lr) == ("other/shared", 0.5)
    assert (source.path, source.rejects) == (file_name, f"{file_name}.rejects")


def test_command_line_values_are_interpolated(monkeypatch):
    monkeypatch.setenv("WORK", "/zürich (1)")
    monkeypatch.delenv("NEO4J_URI", raising=False)
    overrides = ["workspace=${oc.env:WORK}", "storage=${workspace}/shared", "fraud.lr=${train.lr}"]
    overrides += ["data.path='${oc.env:WORK}/a.csv'", r"export.to=\${x}", "neo4j=remote", "neo4j.uri=bolt://127.0.0.1"]
    config, _, source, _ = compose_settings(overrides)
    assert (config.workspace, config.storage, config.fraud.lr) == ("/zürich (1)", "/zürich (1)/shared", 0.003)
    assert (source.path, config.export.to, config.neo4j.uri) == ("/zürich (1)/a.csv", "${x}", "bolt://127.0.0.1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["storage=${oc.env:NEO4J_PASSWORD}"], "storage reads the variable NEO4J_PASSWORD"),
        (["workspace=${oc.env:${neo4j.password_env}}"], "name is itself an interpolation"),
        (["neo4j.password_env=PRIVATE", "workspace=${oc.env:PRIVATE}"], "workspace reads the variable PRIVATE"),
        (["train.lr=${oc.env:PRIVATE}"], r"train\.lr has the invalid value '\$\{oc.env:PRIVATE\}'"),
        (["storage=${workspce}"], "interpolation in storage: .*workspce"),
        (["storage=${oc.env:NO_SUCH_VARIABLE}"], "interpolation in storage: .*NO_SUCH_VARIABLE"),
        (["storage=${storage}"], "interpolation in storage"),
        (["storage=${"], "interpolation in storage"),
        (["neo4j.password_env=${oc.env:NEO4J_PASSWORD}"], "reads the variable NEO4J_PASSWORD"),
    ],
)
def test_invalid_interpolation_is_rejected_without_showing_secret(overrides, message, monkeypatch):
    monkeypatch.setenv("NEO4J_PASSWORD", "hunter2")
    monkeypatch.setenv("PRIVATE", "hunter2")
    with pytest.raises(InputError, match=message) as error_info:
        compose_settings(overrides)
    assert "hunter2" not in str(error_info.value)
