"""The structured config rejects unknown keys, and changes neither the given values nor the defaults."""

from dataclasses import dataclass

import pytest
from config_helpers import write_preset

from graphsage_dist.config import Config
from graphsage_dist.config.compose import compose_settings
from graphsage_dist.errors import InputError


@dataclass(frozen=True)
class CustomLoader:
    table_name: str
    row_limit: int = 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("trian: {lr: 1}", r"no setting trian\. Did you mean train "),
        ("neo4j: {password: hunter2}", r"no setting neo4j\.password\. Did you mean neo4j\.password_env"),
        ("data: {tables: {cards: {pth: a.csv}}}", r"Did you mean data\.tables\.cards\.path"),
        ("given_keys: [seed]", "no setting given_keys"),
        ("neo4j: bolt://me:hunter2@127.0.0.1", "neo4j cannot take a value of type str"),
        ("graph: {relationships: [PAID]}", r"graph\.relationships cannot take a value of type list"),
    ],
)
def test_invalid_preset_is_rejected_with_key_and_without_secret(content, message, tmp_path):
    with pytest.raises(InputError, match=message) as error_info:
        compose_settings(["experiment=mine"], write_preset(tmp_path, content))
    assert "hunter2" not in str(error_info.value)


def test_unknown_key_in_dict_override_is_rejected():
    with pytest.raises(InputError, match=r"no setting data\.tables\.cards\.pth"):
        compose_settings(["data.tables={cards:{pth:a.csv}}"])


def test_dict_override_is_merged_into_preset():
    conv = compose_settings(["model=gat", "model.conv={heads:2}", "model.conv.residual=false"]).config.model.conv
    assert conv == {"_target_": "torch_geometric.nn.GATv2Conv", "add_self_loops": False, "residual": False, "heads": 2}


def test_composed_defaults_have_same_repr_as_python_defaults():
    # Cache keys hash the repr, so the default 30 of a float setting must not become 30.0.
    assert repr(compose_settings(["train.validate_every=1e2"]).config) == repr(Config())


def test_data_keys_are_fields_of_selected_loader():
    loader_override = f"data._target_={__name__}.CustomLoader"
    assert compose_settings([loader_override, "data.table_name=007", "data.row_limit=9"]).source == CustomLoader(
        "007", 9
    )
    with pytest.raises(InputError, match=r"data\.table_name has no default"):
        compose_settings([loader_override])
    with pytest.raises(InputError, match=r"no setting data\.path"):
        compose_settings([loader_override, "data.path=a.csv"])
    assert compose_settings(["data.path=a.csv"]).source.path == "a.csv"
