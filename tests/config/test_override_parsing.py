"""Command-line overrides and presets compose into settings, or are rejected with a message."""

import pytest

from graphsage_dist.config.compose import compose_settings, list_presets
from graphsage_dist.errors import InputError


@pytest.mark.parametrize(
    "text", ["00123", "1e5", "null", "my file (1).csv", "zürich, a=b", "${oc.env:HOME}", "???", "O'Neill"]
)
def test_text_value_is_kept_verbatim(text):
    options = compose_settings([f"id={text}", f"params.name={text}"]).options
    assert (options.id, options.params) == (text, {"name": text})
    assert compose_settings([f"data.nodes={text}.csv"]).source.nodes == f"{text}.csv"
    if "${" not in text:
        assert compose_settings([f"workspace={text}"]).config.workspace == text


def test_overrides_take_precedence_over_user_and_builtin_presets(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "# @package _global_\nmodel: {hidden: 7, dropout: 0.1}\ndata: {path: a.csv}"
    )
    config, _, source, _ = compose_settings(
        ["model.hidden=9", "experiment=mine", "cluster=ray", "train.lr=1e-3"], str(tmp_path)
    )
    assert (config.model.hidden, config.model.dropout, config.train.lr) == (9, 0.1, 0.001)
    assert (config.cluster.engine, source.path) == ("ray", "a.csv")


def test_every_preset_composes(monkeypatch):
    monkeypatch.setenv("NEO4J_URI", "neo4j://127.0.0.1")
    all_settings = [compose_settings([f"{group}={name}"]) for group, names in list_presets().items() for name in names]
    assert len(all_settings) > 10
    assert {settings.config.neo4j.uri for settings in all_settings} == {None, "neo4j://127.0.0.1"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lrr=1", r"Did you mean train\.lr"),
        ("train.learning_rate=1", r"Did you mean train\.lr\?"),
        ("data.nodez=1", r"data\.nodes"),
        ("train.lr=fast", "train.lr has the invalid value .*number"),
        ("train.lr=nan", "train.lr must be"),
        ("model.dropout=1", "below 1"),
        ("model.num_neighbors=5", "list such as"),
        ("model.num_neighbors=[5", "Cannot parse"),
        ("model.aggregator=median", "'mean'"),
        ("cluster=slurm", "Choose from"),
        ("snapshot.start=yesterday", "ISO date"),
        ("neo4j.password=hunter2", r"neo4j\.password_env"),
        ("neo4j.uri=bolt://me:hunter2@127.0.0.1", "no user or password"),
        ("storage=s3://key:hunter2@bucket", "AWS_SECRET_ACCESS_KEY"),
        ("storage=s3://bucket/x?secret_key=hunter2", "AWS_SECRET_ACCESS_KEY"),
        ("workspace=s3://bucket", "use storage="),
        ("cluster.address=ray://head:10001", "ray job submit"),
        ("cluster.address=local", "must be auto"),
        ("train.lr=1e-3,3e-3", "train -m"),
        ("model=sage,gat", "train -m"),
        ("file.csv", "KEY=VALUE"),
    ],
)
def test_invalid_override_is_rejected_with_key_and_without_secret(override, message):
    with pytest.raises(InputError, match=message) as error_info:
        compose_settings([override])
    assert "hunter2" not in str(error_info.value)
