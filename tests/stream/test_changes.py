"""Files that change between the scan and a batch."""

import os
import shutil
import time

import h5py
import numpy as np
import pytest
from PIL import Image

import streamtrain as st
from streamtrain.data.reader import Reader
from streamtrain.errors import EpisodeError, StreamtrainWarning
from streamtrain.stream.cache.episodes import make_cache
from streamtrain.stream.changes import ChangeDetector
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.feed import Feed
from streamtrain.stream.pool import Pool
from streamtrain.stream.sampler import Sampler
from streamtrain.stream.scan import scan
from tests.episodes import Counting
from tests.formats import rlds_writers, writers
from tests.formats.filetypes.test_hdf5_sources import VALUES, write_episode
from tests.formats.lerobot_writers import edit_table, write_lerobot
from tests.formats.minari_writers import box, numbered, write_minari
from tests.formats.video_writers import write_video
from tests.formats.zarr_writers import ACTION, write_buffer, zipped

CHANGED = "was replaced or rewritten during the run"


def plain(seed):
    return writers.plain_episode(6, seed)


def lerobot(folder, seed):
    path = next(write_lerobot(folder, "v3.0", lengths=(5,)).glob("data/*/*"))
    edit_table(path, action=[[seed + 0.5, 1.0]] * 5)


def video(folder, seed):
    write_video(
        next(write_lerobot(folder, "v2.1", "video", (5,)).rglob("*.mp4")), [0, 1, 2 + 20 * seed, 3, 4]
    )


def png(folder, seed):
    writers.write_rlbench(folder, {0: 5}, cameras=("front",))
    Image.fromarray(np.full((16, 18, 3), seed, np.uint8)).save(next(folder.rglob("front_rgb/2.png")))


def frames(folder, seed):
    writers.write_aloha(folder / "episode_0.hdf5")
    with h5py.File(folder / "episode_0.hdf5", "a") as file:
        file["observations/images/top"][0] = seed


def calvin(folder, seed):
    step = {name: rows[1] for name, rows in writers.write_calvin(folder, [(3, 5)])[3].items()}
    writers.write_npz(folder / "episode_0000004.npz", step | {"robot_obs": step["robot_obs"] + seed})


def rlds(folder, seed):
    stored = rlds_writers.flags(6) | {"steps/action": plain(seed)["action"]}
    rlds_writers.write_rlds(folder, {"action": rlds_writers.tensor("float32", 2)}, {"train": [[stored]]})


# Each writes episodes of the same lengths for every seed.
WRITERS = {
    "npz": lambda folder, seed: writers.write_npz(folder / "0.npz", plain(seed)),
    "hdf5": lambda folder, seed: writers.write_hdf5(folder / "0.h5", plain(seed)),
    "hdf5 gzip": lambda folder, seed: writers.write_hdf5(folder / "0.h5", plain(seed), compression="gzip"),
    "hdf5 frames": frames,
    "hdf5 virtual": lambda folder, seed: writers.write_hdf5(
        write_episode(folder, "virtual"), {"x": VALUES + seed}
    ),
    "robomimic": lambda folder, seed: writers.write_robomimic(folder / "a.hdf5", seed=seed),
    "flat": lambda folder, seed: writers.write_npz(folder / "a.npz", plain(seed) | {"episode_ends": [2, 6]}),
    "pickles": lambda folder, seed: writers.write_pickle(folder / "a.pkl", [plain(seed), plain(2)]),
    "csv": lambda folder, seed: (folder / "0.csv").write_text(f"x,action\n1,2\n3,{seed}\n"),
    "zarr": lambda folder, seed: write_buffer(folder / "a.zarr", action=ACTION + seed),
    "zarr zip": lambda folder, seed: zipped(
        write_buffer(folder / ".a.zarr", action=ACTION + seed), folder / "a.zarr.zip"
    ),
    "minari": lambda folder, seed: write_minari(folder, "arrow", numbered(2)[seed:][:1], box(2, 3)),
    "lerobot": lerobot,
    "video": video,
    "png": png,
    "calvin": calvin,
    "rlds": rlds,
}


def files_of(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def written(folder, name, seed):
    folder.mkdir()
    WRITERS[name](folder, seed)
    return folder


def by_rename(new, old):
    for path in files_of(new):
        path.replace(old / path.relative_to(new))


def in_place(new, old):
    """Overwrite the files that differ, and set their times back."""
    time.sleep(0.01)  # the clock of file times ticks only every few milliseconds
    for path in files_of(new):
        target = old / path.relative_to(new)
        if target.read_bytes() != path.read_bytes():
            before = target.stat()
            target.write_bytes(path.read_bytes())
            os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


def whole_folder(new, old):
    shutil.rmtree(old)
    new.rename(old)


def epochs(dataset, cached=False, workers=0, skip=False):
    """Scan a dataset, and yield one batch for each epoch, as its values."""
    reader, keys, policy = Reader(dataset.loader, dataset.spec), dataset.episode_keys, ErrorPolicy(skip)
    with Pool(workers) as pool:
        found = scan(pool, reader, keys, policy, lambda: None)
        sampler = Sampler(keys, 16, shuffle=False, window=4, lengths=found.lengths)
        cache = make_cache(reader, keys, cached << 22, 0, None)
        feed = Feed(pool, reader, sampler, policy, 1, False, cache, ChangeDetector(pool, reader, found))
        for _, batch in feed.batches(0, 10):
            yield {name: array.tolist() for name, array in batch.items()}


@pytest.mark.parametrize(
    ("replace", "cached"), [(by_rename, False), (in_place, False), (in_place, True), (whole_folder, True)]
)
@pytest.mark.parametrize("name", WRITERS)
def test_other_values_of_the_same_length_stop_the_stream(tmp_path, name, replace, cached):
    new, old = written(tmp_path / "new", name, 1), written(tmp_path / "old", name, 0)
    batches = epochs(st.open_dataset(old), cached)
    assert next(batches) == next(batches)
    replace(new, old)
    with pytest.raises(EpisodeError, match=f"{old}/.* {CHANGED}.*--allow-changes"):
        next(batches)


@pytest.mark.filterwarnings("ignore:.*only three frames")
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("name", WRITERS)
def test_touching_or_copying_the_files_changes_nothing(tmp_path, name, cached):
    folder = written(tmp_path / "data", name, 0)
    batches = epochs(st.open_dataset(folder), cached)
    expected = next(batches)
    for path in files_of(folder):
        os.utime(path, (1, 1))
        path.chmod(0o600)
    assert next(batches) == expected
    whole_folder(shutil.copytree(folder, tmp_path / "copy"), folder)
    assert next(batches) == expected


def test_a_file_of_frames_that_is_touched_gives_one_warning(tmp_path):
    writers.write_aloha(path := tmp_path / "episode_0.hdf5")
    batches = epochs(st.open_dataset(tmp_path))
    next(batches)
    os.utime(path, (1, 1))
    with pytest.warns(StreamtrainWarning, match="touched or modified.*continues") as warnings:
        assert len(list(batches)) == 9
    assert len(warnings) == 1


def test_episodes_that_are_appended_to_a_file_do_not_stop_the_stream(tmp_path):
    batches = epochs(st.open_dataset(write_buffer(tmp_path, [5, 8])), workers=1)
    expected = next(batches)
    write_buffer(tmp_path, [5, 8, 12])
    assert next(batches) == expected


def test_a_removed_file_is_named_and_can_be_skipped(tmp_path):
    for seed in range(2):
        writers.write_npz(tmp_path / f"{seed}.npz", plain(seed))
    batches = epochs(st.open_dataset(tmp_path), workers=1, skip=True)
    both = next(batches)
    (tmp_path / "1.npz").unlink()
    with pytest.warns(StreamtrainWarning, match=r"1\.npz is missing"):
        assert next(batches)["action"] == both["action"][:2]


@pytest.mark.parametrize("cached", [False, True])
def test_the_files_that_a_users_loader_lists_are_watched(tmp_path, cached):
    class Text(Counting):
        def list_files(self, key):
            return [tmp_path / key]

        def load(self, key):
            return {"x": np.loadtxt(tmp_path / key)}

    (tmp_path / "e0").write_text("1 2")
    batches = epochs(st.Dataset(Text([2])), cached)
    next(batches)
    (tmp_path / "e0").write_text("1 30")
    with pytest.raises(EpisodeError, match=CHANGED):
        next(batches)


@pytest.mark.parametrize("name", ["hdf5", "hdf5 gzip", "robomimic", "pickles", "csv", "zarr", "lerobot"])
def test_without_a_scan_the_new_values_are_read(tmp_path, name):
    new, old = written(tmp_path / "new", name, 1), written(tmp_path / "old", name, 0)
    dataset = st.open_dataset(old)
    dataset[0]
    in_place(new, old)
    writers.assert_same(dataset[0], st.open_dataset(new)[0])
