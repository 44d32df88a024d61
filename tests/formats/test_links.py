"""Symbolic links among a dataset's files and folders."""

import pytest

import streamtrain as st
from streamtrain.errors import StreamtrainWarning
from tests.formats import writers
from tests.formats.test_file_access import EPISODE, WRITERS

REPEATED = "listed under another name.*latest"


def keys(path):
    return st.open_dataset(path).episode_keys


def episodes(folder, *names):
    for name in names:
        writers.write_npz(folder / name, EPISODE)
    return folder


@pytest.mark.parametrize("name", sorted(WRITERS.keys() - {"embeddings"}))
def test_a_link_to_a_listed_folder_adds_no_episode(tmp_path, name):
    (folder := tmp_path / "all/monday/run").mkdir(parents=True)
    WRITERS[name](folder)
    expected = keys(tmp_path / "all")
    (tmp_path / "all/latest").symlink_to("monday/run")
    with pytest.warns(StreamtrainWarning, match=REPEATED):
        assert keys(tmp_path / "all") == expected
    assert keys(tmp_path / "all/latest") == keys(folder)


@pytest.mark.parametrize("name", ["aloha", "csv", "episodes npz", "flat", "pickles", "robomimic", "zarr zip"])
def test_a_link_to_a_listed_file_adds_no_episode(tmp_path, name):
    (folder := tmp_path / "all").mkdir()
    WRITERS[name](folder)
    expected, file = keys(folder), next(path for path in folder.rglob("*.*") if path.is_file())
    (folder / f"0 latest{''.join(file.suffixes)}").symlink_to(file)
    with pytest.warns(StreamtrainWarning, match=REPEATED):
        assert keys(folder) == expected


def test_links_to_what_lies_outside_or_is_hidden_count_once(tmp_path):
    episodes(tmp_path, "disk/a/0.npz", "disk/b/0.npz", "all/.store/c/0.npz", "all/blobs/9f3e")
    links = {"run": "../disk/a", "latest": "run", "whole": "../disk", "c": ".store/c", "1.npz": "blobs/9f3e"}
    for name, target in links.items():
        (tmp_path / "all" / name).symlink_to(target)
    with pytest.warns(StreamtrainWarning, match=REPEATED):
        assert keys(tmp_path / "all") == ["1.npz", "c/0.npz", "run/0.npz", "whole/b/0.npz"]


@pytest.mark.parametrize("target", [".", "..", "loop"])
def test_a_loop_is_named(tmp_path, target):
    folder = episodes(tmp_path, "all/0.npz", "beside/0.npz") / "all"
    (folder / "loop").symlink_to(target)
    with pytest.warns(StreamtrainWarning, match="form a loop: .*all/loop"):
        assert keys(folder) == ["0.npz"]


def test_a_loop_in_place_of_an_episode_or_of_the_dataset_is_an_error(tmp_path):
    (episodes(tmp_path, "0.npz") / "1.npz").symlink_to("1.npz")
    with pytest.warns(StreamtrainWarning), pytest.raises(st.StreamtrainError, match=r"1\.npz is a loop"):
        st.open_dataset(tmp_path)["1.npz"]
    with pytest.raises(st.StreamtrainError, match=r"1\.npz is a loop"):
        st.open_dataset(tmp_path / "1.npz/inside")
