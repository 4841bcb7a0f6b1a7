import shutil

import pytest

from tests.release.recorded import FOLDER


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Work in a copy of the recorded files."""
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
