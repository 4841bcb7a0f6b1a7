import os
from pathlib import Path

import pytest

from hyenakit.atomic import remove_partial, replacing, replacing_in

OLD = {"a": "old", "large": "old", "mine": "kept"}
NEW = {"a": "1", "added": "22", "large": "333"}


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_a_file_appears_only_once_it_is_whole(tmp_path):
    write(tmp_path, OLD)
    with replacing(tmp_path / "a") as partial:
        partial.write_text("new")
        assert (tmp_path / "a").read_text() == "old"
    assert contents(tmp_path) == OLD | {"a": "new"}


@pytest.mark.parametrize("before", [{}, OLD])
def test_a_folder_keeps_its_other_files(tmp_path, before):
    if before:
        write(tmp_path / "model", before)
    with replacing(tmp_path / "model") as partial:
        write(partial, NEW)
    assert contents(tmp_path / "model") == before | NEW
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("failing", ["writing", *NEW])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failure_at_any_point_changes_nothing(tmp_path, monkeypatch, failing, error):
    write(tmp_path, OLD)
    replace = Path.replace

    def fail_at(point):
        if point == failing:
            raise error

    def save():
        with replacing_in(tmp_path) as staging:
            write(staging, NEW)
            fail_at("writing")

    monkeypatch.setattr(Path, "replace", lambda a, b: fail_at(a.name) or replace(a, b))
    with pytest.raises(error):
        save()
    assert contents(tmp_path) == OLD


def test_two_writers_do_not_share_a_place(tmp_path):
    with replacing(tmp_path / "a") as first:
        first.write_text("first")
        with replacing(tmp_path / "a") as second:
            second.write_text("second")
    assert contents(tmp_path) == {"a": "first"}


def test_files_get_the_usual_permissions(tmp_path):
    (tmp_path / "usual").touch()
    with replacing(tmp_path / "a") as partial:
        os.close(os.open(partial, os.O_CREAT, 0o600))
    assert (tmp_path / "a").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_what_a_killed_writer_left_can_be_removed(tmp_path):
    write(tmp_path, OLD)
    killed = replacing(tmp_path / "a")
    killed.__enter__().write_text("half")
    remove_partial(tmp_path)
    assert contents(tmp_path) == OLD
