"""Temporary environment variables."""

import os

import pytest

from graphsage_dist.training.environment import override_environment


def test_override_environment_undoes_all_changes_after_an_error(monkeypatch):
    monkeypatch.setenv("OVERRIDDEN_VARIABLE", "original")
    monkeypatch.setenv("DELETED_VARIABLE", "original")
    expected_variables = dict(os.environ)
    with pytest.raises(RuntimeError), override_environment(OVERRIDDEN_VARIABLE="new"):
        assert os.environ["OVERRIDDEN_VARIABLE"] == "new"
        os.environ["ADDED_VARIABLE"] = "new"
        del os.environ["DELETED_VARIABLE"]
        raise RuntimeError
    assert dict(os.environ) == expected_variables
