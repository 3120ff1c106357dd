"""The keys that the user gave are recorded, on the command line and in Python."""

import pickle
from dataclasses import replace

from graphsage_dist.config import (
    Config,
    ModelConfig,
    TrainConfig,
)
from graphsage_dist.config.compose import compose_settings
from graphsage_dist.config.given_keys import get_given_keys


def test_given_keys_are_leaves_from_command_line_and_presets():
    assert compose_settings([]).config.given_keys == frozenset()
    overrides = ["data=flat", "train=quick", "model.hidden=128", "data.drop=[]", "data.tables.cards.path=a.csv"]
    assert compose_settings([*overrides, "storage=null", "id=7", "fraud.lr=${train.lr}"]).config.given_keys == {
        *("data.columns.source", "data.columns.target", "data.target_type", "data.drop", "data.tables.cards.path"),
        *("train.max_steps", "train.validate_every", "model.hidden", "storage", "fraud.lr"),
    }


def test_python_keys_are_given_if_passed_or_changed():
    config = Config(model=ModelConfig(hidden=128), train=replace(TrainConfig(), lr=0.1))
    assert get_given_keys(config) == {"model.hidden", "train.lr"}
    copied_config = pickle.loads(pickle.dumps(replace(config, seed=1)))
    assert get_given_keys(copied_config) == {"model.hidden", "train.lr", "seed"}
    assert (config.model, repr(config.model)) == (ModelConfig(), repr(ModelConfig()))
