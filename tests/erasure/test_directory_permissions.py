"""The permissions of the directories that hold node data."""

import stat
from pathlib import Path

import pytest
from erasure_helpers import copy_stored_workspace, upload_workspace

from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.permissions import DATA_DIRECTORIES


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize(
    ("mode", "expected_mode"), [(0o755, 0o700), (0o750, 0o750), (0o775, 0o770), (0o2755, 0o2750), (0o2770, 0o2770)]
)
def test_upload_removes_world_access_from_an_existing_workspace_and_storage(tmp_path, mode, expected_mode):
    config = copy_stored_workspace(tmp_path, "2", tmp_path / "storage")
    Path(config.storage).mkdir()
    for root in (config.workspace, config.storage):
        Path(root).chmod(mode)
    upload_workspace(config)
    assert get_mode(config.workspace) == get_mode(config.storage) == expected_mode


@pytest.mark.parametrize("is_current_directory", [True, False])
def test_user_directory_keeps_its_mode_and_gets_private_data_directories(tmp_path, monkeypatch, is_current_directory):
    tmp_path.chmod(0o755)
    if is_current_directory:
        monkeypatch.chdir(tmp_path)
    else:
        (tmp_path / "notes.txt").touch()
    Workspace(str(tmp_path)).create()
    assert get_mode(tmp_path) == 0o755
    assert {get_mode(tmp_path / name) for name in (*DATA_DIRECTORIES, "mirror")} == {0o700}
