"""Tests of write_atomically."""

import os
import subprocess
import sys

import pytest

from nr_positioning.core.atomic_write import write_atomically


def test_failed_write_preserves_previous_file(tmp_path):
    output_path = tmp_path / "output"
    output_path.write_text("previous")

    def write_partially():
        with write_atomically(output_path) as temporary_path:
            temporary_path.write_text("partial")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_partially()

    assert output_path.read_text() == "previous"
    assert list(tmp_path.iterdir()) == [output_path]


@pytest.mark.parametrize("relative_path", [pytest.param("", id="file"), pytest.param("data", id="directory")])
def test_content_is_synced_before_the_rename_and_the_parent_after_it(tmp_path, monkeypatch, relative_path):
    output_path = tmp_path / "output"
    is_renamed_by_inode = {}
    monkeypatch.setattr(os, "fsync", lambda fd: is_renamed_by_inode.update({os.fstat(fd).st_ino: output_path.exists()}))

    with write_atomically(output_path) as temporary_path:
        file_path = temporary_path / relative_path
        file_path.parent.mkdir(exist_ok=True)
        file_path.write_text("content")

    assert is_renamed_by_inode == {
        (output_path / relative_path).stat().st_ino: False,
        output_path.stat().st_ino: False,
        tmp_path.stat().st_ino: True,
    }


@pytest.mark.parametrize("statement", ["path.touch()", "pass"], ids=["after_writing", "before_writing"])
def test_next_write_removes_output_of_killed_process_but_not_of_running_one(tmp_path, statement):
    script = (
        "import os, pathlib, sys; from nr_positioning.core.atomic_write import write_atomically\n"
        f"with write_atomically(pathlib.Path(sys.argv[1])) as path: {statement}; os._exit(0)"
    )
    with write_atomically(tmp_path / "running") as running_path:
        running_path.write_text("complete")
        subprocess.run([sys.executable, "-c", script, tmp_path / "killed"], check=True)
        assert len(list(tmp_path.glob("[!.]*"))) == 2

        with write_atomically(tmp_path / "next") as next_path:
            next_path.touch()

    assert sorted(path.name for path in tmp_path.iterdir()) == ["next", "running"]
