"""Frames that the loaders shrink, and keep for later runs."""

import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import zarr

import streamtrain as st
from streamtrain.formats.filetypes import video
from tests.episodes import collect, write_npz
from tests.formats.lerobot_writers import CAMERA, write_lerobot
from tests.formats.video_writers import numbers_in
from tests.formats.writers import write_aloha
from tests.processes import is_gone, wait_until, with_small_disk
from tests.stream.toy_loaders import Camera

OPTIONS = {"batch_size": 2, "window": 3, "image_size": 8, "workers": 0}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMTRAIN_CACHE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def camera(tmp_path):
    return Camera.written(tmp_path / "data")


def uncached(loader, **options):
    batches = collect(st.Dataset(loader), **OPTIONS | options, cache_bytes=0)
    loader.decoded()
    return batches


def cached(loader, **options):
    return collect(st.Dataset(loader), **OPTIONS | options)


@pytest.mark.parametrize("options", [{}, {"workers": 2, "stride": 1}, {"window": None}])
def test_each_frame_is_decoded_once_over_all_epochs_and_runs(camera, options):
    expected = uncached(camera, epochs=2, **options)
    assert np.shape(expected[0][2]["image"])[2:] == (6, 8, 3)
    assert cached(camera, epochs=2, **options) == expected and camera.decoded() == Camera.FRAMES
    assert cached(camera, epochs=2, **options) == expected and camera.decoded() == 0


def test_only_a_changed_episode_is_decoded_again(camera):
    cached(camera)
    np.save(camera.path / "1.npy", np.full((4, 24, 32, 3), 7, np.uint8))
    assert uncached(camera) == cached(camera) and camera.decoded() == 4


@pytest.mark.parametrize("change", ["size", "attribute", "version"])
def test_whatever_shapes_the_frames_is_in_their_key(camera, change):
    cached(camera)
    options = {"image_size": 16} if change == "size" else {}
    camera.inverted = change == "attribute"
    if change == "version":
        camera.cache_version = 2
    assert uncached(camera, **options) == cached(camera, **options) and camera.decoded() == Camera.FRAMES


def test_the_methods_and_class_attributes_of_a_versioned_loader_are_in_the_key(camera, home):
    def loader(divisor=1, change=lambda frames: frames):
        class Own(Camera):
            cache_version, GAIN = 1, divisor

            def format(self, episode):
                return {"image": change(episode["image"]) // self.gain}

            @property
            def gain(self):
                return self.GAIN

        return Own(camera.path)

    for own in (
        loader(),
        loader(2),
        loader(2, lambda frames: frames // 2),
        loader(2, lambda frames: frames // 3),
    ):
        assert cached(own) == uncached(own)
        assert cached(own)
    assert len(list(home.rglob("*.frames"))) == 4 * 3


def test_new_episodes_leave_the_frames_of_the_others_in_use(tmp_path, home):
    for count in (2, 3):
        for number in range(count - 1 if count > 2 else 0, count):
            write_aloha(tmp_path / f"data/episode_{number}.hdf5", seed=number, jpeg_order="rgb")
        collect(st.open_dataset(tmp_path / "data", ["observations/images/top"]), **OPTIONS)
        assert len(list(home.rglob("*.frames"))) == count


def test_zarr_frames_are_kept_until_a_missing_chunk_arrives(tmp_path, home):
    root = zarr.open_group(path := tmp_path / "demos.zarr", mode="w")
    root.create_array("meta/episode_ends", data=np.array([4]))
    frames = root.create_array("data/img", shape=(4, 16, 16, 3), chunks=(2, 16, 16, 3), dtype="u1")
    for stop in (2, 4):
        frames[stop - 2 : stop] = 9
        for _ in range(2):
            dataset = st.open_dataset(path, missing_chunks="fill")
            ((_, _, batch),) = collect(dataset, image_size=8, workers=0)
            assert np.count_nonzero(np.array(batch["img"])[0, :, 0, 0, 0]) == stop
            assert len(list(home.rglob("*.frames"))) == 1


def test_code_without_a_version_of_its_own_is_not_cached_between_runs(camera, home):
    class Unversioned(Camera):
        cache_version = None

    class Formatting(Camera):  # its parent's version says nothing about this `format`
        def format(self, episode):
            return episode

    class Unlisted(Camera):
        list_files = st.EpisodeLoader.list_files

    Unversioned.load = Camera.load
    for kind in (Unversioned, Formatting, Unlisted):
        assert cached(kind(camera.path)) == uncached(camera)
    assert not list(home.rglob("*.frames"))


def test_frames_that_cannot_be_kept_are_decoded_only_for_their_batches(camera, home, monkeypatch):
    monkeypatch.setattr("streamtrain.storage.versions.stamp", lambda path: (1, ""))  # a size, and no ETag
    assert uncached(camera) == cached(camera) and camera.decoded() == Camera.FRAMES
    assert not list(home.rglob("*.frames"))


def test_augment_still_sees_whole_frames(camera):
    class Cutting(Camera):
        def augment(self, episode, rng):
            assert episode["image"].shape[1:] == (24, 32, 3)
            return {"image": episode["image"] * (np.arange(32) < 16)[:, None].astype(np.uint8)}

    frames = np.array(cached(Cutting(camera.path))[0][2]["image"])
    assert frames[..., :4, :].any() and not frames[..., 4:, :].any()


@pytest.mark.parametrize("damage", ["a pixel", "cut short", "removed"])
@pytest.mark.parametrize("in_mid_run", [False, True])
def test_a_damaged_entry_is_never_served_and_is_made_again(camera, home, damage, in_mid_run):
    def spoil():
        for path in home.rglob("*.frames"):
            data = path.read_bytes()
            path.write_bytes(bytes([data[0] ^ 1]) + data[1:] if damage == "a pixel" else data[:200])
            if damage == "removed":
                path.unlink()

    expected = [np.array(batch[2]["image"]) for batch in uncached(camera, epochs=2)]
    cached(camera)
    if not in_mid_run:
        spoil()
    with st.EpisodeStream(st.Dataset(camera), epochs=2, **OPTIONS) as stream:
        for number, (batch, frames) in enumerate(zip(stream, expected, strict=True)):
            np.testing.assert_array_equal(batch["image"], frames)
            if in_mid_run and number == 0:
                spoil()
    cached(camera)
    camera.decoded()
    assert cached(camera) == uncached(camera) and (cached(camera), camera.decoded())[1] == 0


def test_small_frames_that_need_no_decoding_take_no_space(tmp_path, home):
    folder = write_npz(tmp_path / "data", [{"image": np.ones((4, 8, 8, 3), np.uint8)}])
    assert collect(st.open_dataset(folder), **OPTIONS) and not list(home.rglob("*.frames"))


def test_a_video_is_decoded_once_and_in_order(tmp_path, monkeypatch):
    asked, frame = [], video._Decoder.frame
    monkeypatch.setattr(
        video._Decoder, "frame", lambda self, line, at: asked.append(at) or frame(self, line, at)
    )
    dataset = st.open_dataset(write_lerobot(tmp_path / "data", "v3.0", "video", lengths=(15, 13, 14)))
    with st.EpisodeStream(dataset, 4, window=1, epochs=2, image_size=16, workers=0) as stream:
        for batch in stream:
            assert numbers_in(batch[CAMERA][:, 0]) == batch["action"][:, 0, 0].tolist()
    assert asked == list(range(42))


_STREAM = """if True:
    import sys, zlib, pathlib, streamtrain as st
    from tests.stream.toy_loaders import Camera
    camera = Camera(pathlib.Path(sys.argv[1]), seconds=float(sys.argv[2]))
    with st.EpisodeStream(st.Dataset(camera), 2, window=3, image_size=16, workers=1, epochs=2) as stream:
        print([zlib.crc32(batch["image"]) for batch in stream])
"""


def streaming(camera, seconds=0):
    return [sys.executable, "-c", _STREAM, str(camera.path), str(seconds)]


def printed(command, **variables):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_runs_share_the_cache_while_one_of_them_is_killed(camera, home):
    expected = printed(streaming(camera), STREAMTRAIN_CACHE_LIMIT="0")
    camera.decoded()
    with subprocess.Popen(streaming(camera, 600)) as killed:
        wait_until(camera.decoded)  # it is in the middle of an entry
        others = [subprocess.Popen(streaming(camera, 0.1), stdout=subprocess.PIPE, text=True) for _ in "ab"]
        loaders = psutil.Process(killed.pid).children()
        killed.send_signal(signal.SIGKILL)
    assert [other.communicate()[0] for other in others] == [expected] * 2
    wait_until(lambda: all(map(is_gone, loaders)))
    camera.decoded()
    assert printed(streaming(camera)) == expected and camera.decoded() == 0


def test_a_full_disk_changes_no_batch(camera, home):
    expected = printed(streaming(camera), STREAMTRAIN_CACHE_LIMIT="0")
    home.mkdir(exist_ok=True)
    if not (command := with_small_disk(home, "12k", streaming(camera))):
        pytest.skip("mounting is not permitted")
    assert printed(command) == expected
