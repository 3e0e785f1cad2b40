from pathlib import Path

import pytest

from ddpkit.cli import main
from ddpkit.cli.lab import default_folder
from ddpkit.course.lessons import copy_lessons, lessons

FIRST, SECOND, *_ = [lesson.name for lesson in lessons()]


def test_only_missing_lessons_are_copied(tmp_path):
    folder = tmp_path / "my course" / "lessons"
    assert len(copy_lessons(folder)) == len(lessons())
    (folder / FIRST).write_text("my answers")
    (folder / SECOND).unlink()
    assert copy_lessons(folder) == [folder / SECOND]
    assert (folder / FIRST).read_text() == "my answers"
    assert (folder / SECOND).read_bytes() == lessons()[1].read_bytes()


def test_a_link_in_a_lessons_place_is_not_written_through(tmp_path):
    (tmp_path / FIRST).symlink_to(tmp_path / "elsewhere")
    copy_lessons(tmp_path)
    assert not (tmp_path / "elsewhere").exists()


def test_an_interrupted_copy_leaves_no_half_file(tmp_path, monkeypatch):
    def interrupt(path):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "read_bytes", interrupt)
    with pytest.raises(KeyboardInterrupt):
        copy_lessons(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("present", "expected"),
    [([], "."), ([".venv"], "."), ([SECOND, "notes.txt"], "."), (["notes.txt"], "lessons")],
)
def test_lessons_do_not_land_among_other_files(tmp_path, monkeypatch, present, expected):
    monkeypatch.chdir(tmp_path)
    for name in present:
        Path(name).touch()
    assert default_folder() == Path(expected)


@pytest.mark.parametrize("command", ["lab", "export"])
def test_a_file_in_the_folders_place_is_one_line_and_status_2(tmp_path, capsys, command):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="2"):
        main([command, str(tmp_path / "file")])
    (line,) = capsys.readouterr().err.splitlines()
    assert "need a folder" in line
