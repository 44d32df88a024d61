"""Formats reach their files only through `storage.files`, so they read a URL as they read a folder."""

import ast
import pickle
import re
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest

import streamtrain as st
from streamtrain.formats.detection import FORMATS
from tests.episodes import collect, defaults_of
from tests.formats import log_writers, rlds_writers, writers
from tests.formats.bag_writers import arm_messages, write_bag
from tests.formats.lerobot_writers import write_lerobot
from tests.formats.manifest import every_sample
from tests.formats.minari_writers import box, numbered, write_minari
from tests.formats.zarr_writers import write_buffer, zipped

EPISODE = writers.plain_episode()
RLDS_EPISODE = rlds_writers.flags(6) | {"steps/action": EPISODE["action"]}

# By the format's name, followed by the variant where it has several ways to store its data.
WRITERS = {
    "aloha": lambda folder: writers.write_aloha(folder / "episode_0.hdf5", jpeg_order="bgr"),
    "calvin": lambda folder: writers.write_calvin(folder / "training", [(3, 5)]),
    "csv": lambda folder: (folder / "run 1.csv").write_text("höhe,action\n1,2\n3,4\n", "utf-16"),
    "donkeycar": log_writers.write_tub,
    "json": lambda folder: (folder / "0.jsonl").write_text(log_writers.lines([{"action": 1}, {"action": 2}])),
    "maniskill": lambda folder: log_writers.write_maniskill(folder / "trajectory.h5"),
    "rosbag 1": lambda folder: write_bag(folder / "demo", arm_messages(), "bag"),
    "rosbag 2": lambda folder: write_bag(folder / "demo", arm_messages(), "db3"),
    "embeddings": writers.write_embeddings,
    "episodes npz": lambda folder: writers.write_npz(folder / "day 1" / "0.npz", EPISODE),
    "episodes gzip": lambda folder: writers.write_hdf5(folder / "0.h5", EPISODE, compression="gzip"),
    "flat": lambda folder: writers.write_npz(folder / "all.npz", EPISODE | {"episode_ends": [2, 6]}, True),
    "lerobot images": lambda folder: write_lerobot(folder, "v2.1", "image"),
    "lerobot video": lambda folder: write_lerobot(folder, "v3.0", "video"),
    "minari arrow": lambda folder: write_minari(folder, "arrow", numbered(2), box(2, 3)),
    "minari hdf5": lambda folder: write_minari(folder, "hdf5", numbered(2), box(2, 3)),
    "pickles": lambda folder: writers.write_pickle(folder / "expert.pkl", [EPISODE, EPISODE]),
    "rlbench": writers.write_rlbench,
    "rlds": lambda folder: rlds_writers.write_rlds(
        folder, {"action": rlds_writers.tensor("float32", 2)}, {"train": [[RLDS_EPISODE] * 2]}
    ),
    "robomimic": lambda folder: writers.write_robomimic(folder / "a.hdf5", masks={"train": ["demo_2"]}),
    "zarr folder": lambda folder: write_buffer(folder / "a.zarr"),
    "zarr zip": lambda folder: zipped(write_buffer(folder.parent / "a.zarr"), folder / "a.zarr.zip"),
}


@pytest.fixture
def upload(tmp_path):
    """`upload(folder)` copies a folder into fsspec's memory file system, and returns its URL."""
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"

    def upload(folder):
        for file in filter(Path.is_file, folder.rglob("*")):
            memory.pipe_file(f"{url}/{file.relative_to(folder)}", file.read_bytes())
        return url

    yield upload
    if memory.exists(url):
        memory.rm(url, recursive=True)


def assert_same_dataset(remote, local):
    assert (type(remote.loader), remote.episode_keys) == (type(local.loader), local.episode_keys)
    assert remote.loader.list_splits() == local.loader.list_splits()
    assert defaults_of(remote) == defaults_of(local)
    for key in local.episode_keys:
        writers.assert_same(remote[key], local[key])


def test_every_format_has_a_writer():
    assert {name.split()[0] for name in WRITERS} == set(FORMATS)


@pytest.mark.parametrize("name", WRITERS)
def test_a_url_gives_the_same_episodes_as_a_folder(tmp_path, upload, name):
    (folder := tmp_path / "demos").mkdir()
    WRITERS[name](folder)
    local, remote = st.open_dataset(folder), st.open_dataset(url := upload(folder))
    assert (remote.loader.format_name, str(remote.loader.path)) == (name.split()[0], url)
    assert_same_dataset(pickle.loads(pickle.dumps(remote)), local)
    options = {"batch_size": 2, "window": 2, "workers": 0}
    assert collect(remote, **options) == collect(local, **options)


@every_sample
def test_a_url_gives_the_same_sample(samples, entry, upload):
    folder = samples / entry["name"]
    assert_same_dataset(st.open_dataset(upload(folder)), st.open_dataset(folder))


@pytest.mark.parametrize("write", [writers.write_npz, writers.write_hdf5])
def test_a_replaced_remote_file_is_read_again(tmp_path, upload, write):
    name = "episode.npz" if write is writers.write_npz else "episode.hdf5"
    for length in (3, 4):
        episode = write(tmp_path / name, {"action": np.full((length, 2), float(length))})
        writers.assert_same(st.open_dataset(f"{upload(tmp_path)}/{name}")[0], episode)


def test_bad_urls_get_a_clear_message(tmp_path, upload):
    writers.write_npz(tmp_path / "demos" / "0.npz", EPISODE)
    (tmp_path / "0.hdf5").write_bytes(writers.LFS_POINTER)
    url = upload(tmp_path)
    for location, message in {
        f"{url}/demoss": rf"does not exist\. Did you mean {url}/demos\?",
        f"{url}/0.hdf5": f"{url}/0.hdf5 is a Git LFS pointer",
        "nosuchprotocol://demos": "cannot open nosuchprotocol://demos.*needs fsspec",
    }.items():
        with pytest.raises(st.StreamtrainError, match=message):
            st.open_dataset(location)


def test_local_data_has_a_real_path_and_does_not_import_fsspec(tmp_path):
    writers.write_npz(tmp_path / "0.npz", EPISODE)
    script = (
        "import pathlib, sys, streamtrain as st; dataset = st.open_dataset(sys.argv[1]); dataset[0];"
        "print(isinstance(dataset.loader.path, pathlib.Path), 'fsspec' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path]).split() == [b"True", b"False"]


# The parts of `os` that touch no file.
PURE = {"os.PathLike", "os.fsencode", "os.fspath", "os.getpid", "os.register_at_fork", "os.path"} | {
    f"os.path.{name}"
    for name in ("basename", "commonprefix", "dirname", "isabs", "join", "relpath", "splitext")
}
MODULES = {"fsspec", "glob", "shutil", "tempfile", "streamtrain.storage.remote"}
PATH_METHODS = re.compile("exists|r?glob|is_dir|is_file|iterdir|read_bytes|read_text|resolve|stat")
OPENERS = re.compile(r"(.*\.)?((OS|Parquet|Zip)?File|fromfile|load|loadtxt|memmap|memory_map|open)")


def is_direct_access(node):
    if isinstance(node, ast.Import):
        return any(alias.name in MODULES for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        return node.module in (*MODULES, "os", "os.path")
    if isinstance(node, ast.Attribute):
        name = ast.unparse(node)
        return PATH_METHODS.fullmatch(node.attr) or (re.fullmatch(r"os\.[\w.]+", name) and name not in PURE)
    if isinstance(node, ast.Call):
        function = ast.unparse(node.func)
        source = ast.unparse(node.args[0]) if node.args else ""
        opens_a_path = OPENERS.fullmatch(function) and "path" in source.replace("local_path", "")
        return function in ("open", "Path") or opens_a_path
    return False


def direct_accesses(source):
    return [ast.unparse(node) for node in ast.walk(ast.parse(source)) if is_direct_access(node)]


def test_formats_do_not_access_files_directly():
    """Use `storage.files` instead. Only `spill` is exempt, since it owns its temporary files."""
    root = Path(st.__file__).parent / "formats"
    found = {str(path.relative_to(root)): direct_accesses(path.read_text()) for path in root.rglob("*.py")}
    assert found.pop("common/spill.py")
    assert {name: accesses for name, accesses in found.items() if accesses} == {}


@pytest.mark.parametrize(
    "source",
    ["open(name)", "os.listdir(name)", "os.path.exists(name)", "folder.glob('*')", "h5py.File(file.path)"],
)
def test_direct_access_is_noticed(source):
    assert direct_accesses(source)


def test_a_file_url_keeps_its_absolute_path(tmp_path):
    writers.write_npz(tmp_path / "0.npz", EPISODE)
    assert_same_dataset(st.open_dataset(tmp_path.as_uri()), st.open_dataset(tmp_path))
