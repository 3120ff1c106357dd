"""Overrides and presets that several config test modules use."""

# These make training short, and every command accepts them.
TUNING_OVERRIDES = [
    "train.max_steps=3",
    "train.batch_size=32",
    "fraud.max_steps=3",
    "fraud.explained=0",
    "refresh.steps=2",
    "serve.port=0",
]


def write_preset(directory, content):
    """Write the YAML `content` as the preset experiment=mine, and return the value for --config-dir."""
    (directory / "experiment").mkdir(exist_ok=True)
    (directory / "experiment/mine.yaml").write_text(f"# @package _global_\n{content}")
    return str(directory)
