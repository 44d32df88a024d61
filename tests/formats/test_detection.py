import subprocess
import sys

import cloudpickle
import numpy as np
import pytest

from streamtrain import formats
from streamtrain.data.dataset import Dataset
from streamtrain.data.loader import EpisodeLoader
from streamtrain.errors import StreamtrainError
from streamtrain.formats import open_dataset, open_loader
from streamtrain.formats.detection import FORMATS, loader_class
from tests.formats import writers

WRITERS = {
    "aloha": lambda folder: writers.write_aloha(folder / "episode_0.hdf5", jpeg_order="bgr"),
    "calvin": lambda folder: writers.write_calvin(folder / "training", [(3, 5)]),
    "flat": lambda folder: writers.write_npz(
        folder / "final.npz", {"obs": np.ones((4, 2)), "acts": np.ones(3), "indices": np.array([])}, True
    ),
    "pickles": lambda folder: writers.write_pickle(folder / "expert.pkl", [writers.plain_episode()]),
    "episodes": lambda folder: writers.write_npz(folder / "0.npz", writers.plain_episode()),
    "rlbench": lambda folder: writers.write_rlbench(folder, {0: 3}),
    "robomimic": lambda folder: writers.write_robomimic(folder / "demo.hdf5", {0: 3}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_format_is_found_from_its_folder_and_from_above(tmp_path, name):
    folder = tmp_path / "téléchargé" / "my data"
    WRITERS[name](folder)
    for stray in (".DS_Store", "._episode_0.hdf5", "episode_1.hdf5.tmp", "2.partial.npz", "preview.png"):
        (folder / stray).write_bytes(b"junk")
    writers.write_robomimic(folder / ".cache" / "old.hdf5")
    (folder / "loop").symlink_to(folder)
    for path in (folder, str(tmp_path)):
        dataset = open_dataset(path)
        assert (dataset.loader.format_name, len(dataset)) == (name, 1)
        assert dataset[0]


@pytest.mark.parametrize("name", WRITERS)
def test_used_subclass_works_in_another_process_without_heavy_imports(tmp_path, name):
    WRITERS[name](tmp_path)

    class Stamped(type(open_loader(tmp_path))):
        def format(self, episode):
            return super().format(episode) | {"stamp": np.float32(7)}

    dataset = Dataset(Stamped(tmp_path))
    dataset.loader.declared_metadata()  # the loader keeps its metadata, and nothing else
    before = len(cloudpickle.dumps(dataset))
    total = sum(float(array.sum()) for array in dataset[0].values())
    assert len(cloudpickle.dumps(dataset)) == before
    script = (
        "import pickle, sys; episode = pickle.load(sys.stdin.buffer)[0];"
        "print(sum(float(a.sum()) for a in episode.values()), {'tensorflow', 'PIL'} & set(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], input=cloudpickle.dumps(dataset), capture_output=True
    )
    assert done.stdout.decode().split() == [str(total), "set()"], done.stderr.decode()


def test_home_and_relative_paths_become_absolute(tmp_path, monkeypatch):
    WRITERS["episodes"](tmp_path / "demos")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert open_loader("~/demos").path == open_loader("demos").path == tmp_path / "demos"


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("demoss", {}, r"demoss does not exist\. Did you mean .*demos\?"),
        ("demoss/deeper", {}, r"Did you mean .*demos\?"),
        ("zzz", {}, "holds demos, empty, mixed, other"),
        ("empty", {}, "is empty"),
        ("other", {}, "no episodes of a known format.*notes.txt"),
        ("other/notes.txt", {}, "no episodes of a known format"),
        ("mixed", {}, r"several formats \(robomimic, aloha\)"),
        ("demos", {"format": "robomimc"}, "Did you mean robomimic"),
        ("demos", {"format": "robomimic"}, "no data/demo_<N> groups"),
        ("demos", {"format": "rlbench"}, "no RLBench episodes"),
        ("demos", {"jpeg_ordr": "rgb"}, "unknown episodes option 'jpeg_ordr'. Did you mean jpeg_order"),
        ("demos", {"jpeg_order": "cmyk"}, "auto, bgr, rgb"),
        ("demos", {"shift_actions": "perhaps"}, "true, false or auto"),
        ("demos", {"mirrored": "auto"}, "mirrored is true or false, not 'auto'"),
        ("demos", {"format": "csv", "encoding": 8}, "unknown encoding '8'"),
        ("other", {}, rf"Known formats: {', '.join(FORMATS)}\. "),
        ("demos", {"fields": ["acton"]}, "Did you mean action"),
    ],
)
def test_mistakes_get_one_clear_message(tmp_path, path, options, message):
    WRITERS["episodes"](tmp_path / "demos")
    WRITERS["aloha"](tmp_path / "mixed" / "a")
    WRITERS["robomimic"](tmp_path / "mixed" / "b")
    (tmp_path / "empty").mkdir()
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "notes.txt").write_text("hello")
    with pytest.raises(StreamtrainError, match=message):
        open_dataset(tmp_path / path, **options)


def test_groups_of_episodes_in_an_unknown_layout_are_not_taken_for_one(tmp_path):
    writers.write_hdf5(tmp_path / "all.h5", {f"traj_{n}/action": np.ones((3, 2)) for n in range(2)})
    with pytest.raises(StreamtrainError, match="many episodes"):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path, format="episodes")) == 1


def test_every_loader_is_exported():
    exported = {name: getattr(formats, name) for name in formats.__all__}
    assert all(value.__name__ == name for name, value in exported.items())
    assert set(map(loader_class, FORMATS)) <= set(exported.values())


@pytest.mark.parametrize(
    ("name", "field", "format"),
    [("stats", "mean", "csv"), ("run", "action", "episodes"), ("run_0", "joints", "episodes")],
)
def test_statistics_do_not_hide_csv_episodes(tmp_path, name, field, format):
    for number in range(2):
        (tmp_path / f"log_{number}.csv").write_text("x,action\n1,2\n3,4\n")
    np.savez(tmp_path / f"{name}.npz", **{field: np.ones(4)})
    assert open_loader(tmp_path).format_name == format


@pytest.mark.parametrize("name", WRITERS)
def test_a_loader_has_only_the_documented_public_attributes(tmp_path, name):
    WRITERS[name](tmp_path)
    public = {name for name in dir(open_loader(tmp_path)) if not name.startswith("_")}
    assert public - set(dir(EpisodeLoader)) == {"detect", "format_name", "path"}
