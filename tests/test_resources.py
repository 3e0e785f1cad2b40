import pytest

from ddpkit import resources


def test_a_wheels_own_folder_comes_before_one_beside_the_package(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "PACKAGE", tmp_path / "ddpkit")
    with pytest.raises(FileNotFoundError, match="reinstall"):
        resources.bundled("data")
    for folder in (tmp_path / "data", tmp_path / "ddpkit" / "_bundled" / "data"):
        folder.mkdir(parents=True)
        assert resources.bundled("data") == folder
