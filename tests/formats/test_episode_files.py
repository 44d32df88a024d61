import h5py
import numpy as np
import pytest

from streamtrain.errors import StreamtrainError, StreamtrainWarning
from streamtrain.formats import EpisodeFilesLoader, open_dataset
from tests.episodes import defaults_of
from tests.formats import writers
from tests.formats.writers import assert_same, plain_episode

CAMERA = "observations/images/top"


@pytest.fixture(params=["hdf5", "npz"])
def write(request, tmp_path):
    """Writes an episode under tmp_path, in each container."""
    writer = getattr(writers, f"write_{request.param}")

    def write(stem, arrays):
        return writer(tmp_path / f"{stem}.{request.param}", arrays)

    write.suffix = request.param
    return write


def test_nested_files_come_in_numeric_order(tmp_path, write):
    stems = ["run2/ep_0", "run2/ep_2", "run2/ep_10", "run10/ep_1"]
    written = [write(stem, plain_episode(3 + index, index)) for index, stem in enumerate(stems)]
    dataset = open_dataset(tmp_path)
    assert dataset.episode_keys == [f"{stem}.{write.suffix}" for stem in stems]
    for episode, expected in zip(dataset, written, strict=True):
        assert_same(episode, expected)
    assert defaults_of(dataset).notes == ()
    assert open_dataset(tmp_path / dataset.episode_keys[2]).episode_keys == [f"ep_10.{write.suffix}"]


def test_upper_case_suffixes(tmp_path):
    writers.write_hdf5(tmp_path / "EP 1.H5", plain_episode())
    writers.write_npz(tmp_path / "EP 2.NPZ", plain_episode())
    assert [len(episode["action"]) for episode in open_dataset(tmp_path)] == [6, 6]


def test_train_and_val_folders_are_splits(tmp_path, write):
    for stem in ("train/0", "train/1", "val/0"):
        write(stem, plain_episode())
    assert {name: len(part) for name, part in open_dataset(tmp_path).splits.items()} == {"train": 2, "val": 1}


def test_final_observation_is_dropped_with_a_note(tmp_path, write):
    stored = write("0", plain_episode(6) | {"observation": np.arange(7.0)})
    assert_same(open_dataset(tmp_path)[0], stored | {"observation": np.arange(6.0)})
    narrowed = open_dataset(tmp_path, ["observation"])
    assert len(narrowed[0]["observation"]) == 6
    assert "final observation" in defaults_of(narrowed).notes[0]


@pytest.mark.parametrize(
    ("name", "rows"), [("observation", 8), ("observation", 5), ("observation", 1), ("reward", 7), ("qpos", 4)]
)
def test_other_mismatches_name_file_and_field_only_if_asked_for(tmp_path, write, name, rows):
    write("ep_3", plain_episode(6) | {name: np.zeros((rows, 2))})
    with pytest.raises(StreamtrainError, match=rf"ep_3\.{write.suffix}.*'{name}' has {rows} rows"):
        open_dataset(tmp_path)[0]
    assert len(open_dataset(tmp_path, ["action"])[0]["action"]) == 6


@pytest.mark.parametrize("length", [2, 3, 9])
def test_per_episode_values_are_repeated_and_are_not_default_inputs(tmp_path, write, length):
    steps = {"state": np.ones((length, 2)), "action": np.ones((length, 2))}
    values = {"success": np.array([True]), "fps": np.float32(30), "intrinsics": np.eye(3)}
    write("0", steps | values | {"instruction": np.bytes_("pick it up")})
    dataset = open_dataset(tmp_path)
    repeated = {
        "success": np.full(length, True),
        "fps": np.full(length, 30, np.float32),
        "intrinsics": np.stack([np.eye(3)] * length),
        "instruction": np.full(length, "pick it up"),
    }
    assert_same(dataset[0], steps | repeated)
    assert (defaults_of(dataset).inputs, defaults_of(dataset).outputs) == (("state",), ("action",))


def test_hdf5_text_and_odd_types(tmp_path):
    writers.write_hdf5(tmp_path / "0.h5", plain_episode(2) | {"task": "räumen", "phase": ["reach", "grasp"]})
    with h5py.File(tmp_path / "0.h5", "a") as file:
        file["records"] = np.zeros(5, [("a", "f4"), ("b", "i4")])
        file["nothing"] = h5py.Empty("f4")
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("f4"))
        file.create_dataset("triples", (2,), np.dtype(("f4", (3,))))[...] = np.ones((2, 3))
    more = {
        "task": np.full(2, "räumen"),
        "phase": np.array(["reach", "grasp"]),
        "triples": np.ones((2, 3), "f4"),
    }
    assert_same(open_dataset(tmp_path)[0], plain_episode(2) | more)


def test_npz_object_arrays_are_left_unread(tmp_path):
    writers.write_npz(tmp_path / "0.npz", plain_episode() | {"infos": np.array([{}] * 6), "task": "push"})
    dataset = open_dataset(tmp_path)
    assert_same(dataset[0], plain_episode() | {"task": np.full(6, "push")})
    assert "infos" in defaults_of(dataset).notes[0]


def replay_episode(seed):
    episode = plain_episode(6, seed) | {"discount": np.ones(6), "is_first": np.arange(6) == 0}
    episode["action"][0] = episode["reward"][0] = 0
    return episode


def test_dummy_first_action_is_detected_and_can_be_forced(tmp_path):
    stored = writers.write_npz(tmp_path / "replay" / "0.npz", replay_episode(0), compressed=True)
    dataset = open_dataset(tmp_path / "replay")
    early = ("observation", "is_first")
    assert_same(
        dataset[0], {name: array[:-1] if name in early else array[1:] for name, array in stored.items()}
    )
    assert "action t+1" in defaults_of(dataset).notes[0]
    assert_same(open_dataset(tmp_path / "replay", shift_actions="false")[0], stored)

    stored = writers.write_npz(tmp_path / "plain" / "0.npz", plain_episode())
    forced = open_dataset(tmp_path / "plain", shift_actions="true")[0]
    np.testing.assert_array_equal(forced["action"], stored["action"][1:])


def test_one_idle_first_step_does_not_shift_the_dataset(tmp_path):
    stored = writers.write_npz(tmp_path / "0.npz", replay_episode(0))
    writers.write_npz(tmp_path / "1.npz", replay_episode(1) | {"action": np.ones((6, 2), "f4")})
    assert_same(open_dataset(tmp_path)[0], stored)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: writers.LFS_POINTER, "Git LFS pointer"),
        (lambda data: data[: len(data) - 40], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: b"<html>Not found</html>", "is not an (HDF5|npz) file"),
    ],
)
def test_bad_file_is_named_and_does_not_affect_the_others(tmp_path, write, spoil, message):
    write("0", plain_episode())
    expected = write("1", plain_episode())
    bad = tmp_path / f"0.{write.suffix}"
    bad.write_bytes(spoil(bad.read_bytes()))
    dataset = open_dataset(tmp_path)
    assert_same(dataset[1], expected)
    assert defaults_of(dataset).inputs == ("observation",)
    for attempt in (lambda: dataset[0], lambda: open_dataset(bad)):
        with pytest.raises(StreamtrainError, match=rf"{bad.name} .*{message}"):
            attempt()


def test_statistics_beside_the_episodes_are_left_out(tmp_path, write):
    write("episode_0", plain_episode())
    write("stats", {"mean": np.zeros(3)})
    with pytest.warns(StreamtrainWarning, match="stats"):
        assert len(open_dataset(tmp_path)) == 1


@pytest.mark.parametrize(("stored", "option"), [(None, "auto"), ("bgr", "auto"), ("rgb", "rgb")])
def test_aloha_frames_come_in_true_colours(tmp_path, stored, option):
    expected = writers.write_aloha(tmp_path / "episode_0.hdf5", length=40, jpeg_order=stored)
    writers.write_hdf5(tmp_path / "episode_0_features.hdf5", {"features": np.zeros((40, 8))})
    loader = EpisodeFilesLoader(tmp_path, jpeg_order=option)
    assert loader.list_episodes() == ["episode_0.hdf5"]
    episode = loader.load("episode_0.hdf5")
    assert sorted(episode) == sorted(expected)
    np.testing.assert_allclose(
        episode.entries[CAMERA].read(3, 38), expected[CAMERA][3:38].astype(int), atol=4
    )


def test_aloha_defaults(tmp_path):
    writers.write_aloha(tmp_path / "episode_0.hdf5", jpeg_order="bgr", mobile=True)
    defaults = defaults_of(open_dataset(tmp_path))
    assert (defaults.inputs, defaults.outputs) == (("observations/qpos", CAMERA), ("action", "base_action"))
    assert "jpeg_order=rgb" in defaults.notes[0]
    narrowed = defaults_of(open_dataset(tmp_path, ["observations/qvel", "action"]))
    assert (narrowed.inputs, narrowed.outputs, narrowed.notes) == (("observations/qvel",), ("action",), ())


def test_damaged_frame_matters_only_when_it_is_read(tmp_path):
    writers.write_aloha(tmp_path / "episode_0.hdf5", jpeg_order="bgr")
    with h5py.File(tmp_path / "episode_0.hdf5", "a") as file:
        file[CAMERA][3, 20:] = 0
    column = EpisodeFilesLoader(tmp_path).load("episode_0.hdf5").entries[CAMERA]
    assert column.read(0, 3).shape == (3, 24, 32, 3)
    with pytest.raises(StreamtrainError, match=r"episode_0\.hdf5.*top.*frame 3 cannot be decoded"):
        column.read()


def test_frames_outside_aloha_are_ordinary_images(tmp_path):
    frames = np.broadcast_to(np.array([200, 90, 10], np.uint8), (3, 16, 20, 3))
    wide = np.arange(300, dtype=np.uint8).reshape(3, 100)
    jpeg = writers.padded_rows([writers.encoded(frame, "jpeg") for frame in frames])
    grey = writers.padded_rows([writers.encoded(frame[..., 0], "jpeg") for frame in frames])
    writers.write_hdf5(tmp_path / "0.h5", plain_episode(2) | {"jpeg": jpeg, "grey": grey, "ram": wide})
    with h5py.File(tmp_path / "0.h5", "a") as file:
        png = file.create_dataset("png", (3,), h5py.vlen_dtype("u1"))
        for row, frame in enumerate(frames):
            png[row] = np.frombuffer(writers.encoded(frame, "png"), np.uint8)
    episode = open_dataset(tmp_path)[0]
    np.testing.assert_allclose(episode["jpeg"], frames[:2].astype(int), atol=3)
    np.testing.assert_allclose(episode["grey"], frames[:2, ..., 0].astype(int), atol=3)
    np.testing.assert_array_equal(episode["png"], frames[:2])
    np.testing.assert_array_equal(episode["ram"], wide[:2])


def test_mirrored_aloha_copies_are_left_out_unless_asked_for(tmp_path):
    for name in ("episode_0", "mirror_episode_0"):
        writers.write_aloha(tmp_path / "mirror task" / f"{name}.hdf5")
    with pytest.warns(StreamtrainWarning, match="1 mirrored.*mirrored=true"):
        assert open_dataset(tmp_path).episode_keys == ["mirror task/episode_0.hdf5"]
    assert len(open_dataset(tmp_path, mirrored="true")) == 2


def test_dreamer_episode(tmp_path):
    stored = replay_episode(0) | {
        "is_terminal": np.arange(6) == 5,
        "logprob": np.zeros(6),
        "log_x": np.ones(6),
    }
    stored["image"] = np.arange(6, dtype=np.uint8)[:, None, None, None] * np.ones((16, 16, 3), np.uint8)
    del stored["observation"]
    writers.write_npz(tmp_path / "train_eps" / "20240101T101010-0a1b2c-6.npz", stored, compressed=True)
    dataset = open_dataset(tmp_path)
    np.testing.assert_array_equal(dataset[0]["image"], stored["image"][:-1])
    np.testing.assert_array_equal(dataset[0]["action"], stored["action"][1:])
    assert dataset[0]["is_terminal"][-1]
    assert defaults_of(dataset).inputs == ("image",)


def test_without_an_action_the_note_names_the_flag(tmp_path, write):
    write("0", {"qpos": np.ones((4, 2))})
    defaults = defaults_of(open_dataset(tmp_path))
    assert not defaults.outputs and "--outputs; qpos@1" in defaults.notes[0]
