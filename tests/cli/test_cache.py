import json

import numpy as np
import pytest

import streamtrain as st
from streamtrain.cli.main import main
from tests.episodes import collect, run_without_tensorflow, write_npz


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    """Two datasets with cached frames. The name of one starts with the other's."""
    monkeypatch.setenv("STREAMTRAIN_CACHE_HOME", str(tmp_path / "home"))
    folders = [tmp_path / "demos", tmp_path / "demos \x1b[31m2"]
    for folder in folders:
        write_npz(folder, [{"image": np.ones((10, 32, 32, 3), np.uint8)}])
        collect(st.open_dataset(folder), image_size=16, workers=0)
    return folders


def listed(capsys):
    capsys.readouterr()
    assert not main(["cache", "--json"])
    return {part["name"]: part["bytes"] for part in json.loads(capsys.readouterr().out)}


def test_datasets_are_listed_with_their_size_and_without_tensorflow(datasets, tmp_path, capsys):
    sizes = listed(capsys)
    assert list(sizes) == [str(it) for it in reversed(datasets)]
    assert all(0 < size - 10 * 16 * 16 * 3 < 2000 for size in sizes.values())
    done = run_without_tensorflow(tmp_path, ["cache"])
    assert done.returncode == 0 and str(datasets[0]) in done.stdout and "\x1b" not in done.stdout


def test_one_dataset_is_cleared_and_then_all_but_no_other_file(datasets, tmp_path, capsys, monkeypatch):
    (own := tmp_path / "home/downloads/paper.pdf").parent.mkdir()
    own.touch()
    monkeypatch.chdir(tmp_path)
    assert not main(["cache", "clear", "demos/"])
    assert list(listed(capsys)) == [str(datasets[1])]
    assert main(["cache", "clear", "demos"]) == 2 and "nothing is cached for demos" in capsys.readouterr().err
    assert not main(["cache", "clear"])
    assert listed(capsys) == {} and own.exists() and (datasets[0] / "episode_0.npz").exists()
