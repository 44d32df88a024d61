"""The names, units and rate that each format's files give."""

import json

import h5py
import numpy as np
import pytest
import zarr

import streamtrain as st
from streamtrain.cli.main import main
from tests.formats import minari_writers, rlds_writers
from tests.formats.lerobot_writers import CAMERA, edit_info, write_lerobot
from tests.formats.writers import (
    plain_episode,
    write_aloha,
    write_hdf5,
    write_npz,
    write_pickle,
    write_rlbench,
    write_robomimic,
)
from tests.formats.zarr_writers import write_buffer, zipped

STEPS = np.arange(40)


def meaning(dataset, field):
    return dataset.rate, dataset.spec[field].names, dataset.spec[field].units


@pytest.mark.parametrize(
    ("stored", "names"),
    [
        (["a", "b"], ("a", "b")),
        ([["a", "b"]], ("a", "b")),
        ({"motors": ["a", "b"]}, ("a", "b")),
        ({"b": 1, "a": 0}, ("a", "b")),
        ({"left": ["a"], "right": ["a"]}, ("left.a", "right.a")),
        (["action"], ()),
        ([1, {"a": None}], ()),
        (None, ()),
    ],
)
def test_lerobot_spellings_of_names(tmp_path, stored, names):
    write_lerobot(tmp_path)
    edit_info(tmp_path, features={"action": {"shape": [2], "names": stored}})
    assert meaning(st.open_dataset(tmp_path), "action") == (10, names, "")


def test_lerobot_depth_video_is_in_metres_whatever_was_recorded(tmp_path):
    write_lerobot(tmp_path, camera="video")
    depth = {"is_depth_map": True, "depth_unit": "mm", "video.pix_fmt": "gray12le"}
    edit_info(tmp_path, features={CAMERA: {"dtype": "video", "names": ["h", "w", "c"], "info": depth}})
    found = st.open_dataset(tmp_path).loader.declared_metadata()
    assert (found.units[CAMERA], found.names) == ("m", {})


def test_lerobot_datasets_that_disagree_give_no_rate_and_the_first_order(tmp_path):
    write_lerobot(tmp_path / "a")
    write_lerobot(tmp_path / "b")
    edit_info(tmp_path / "b", fps=50, features={"action": {"names": ["y", "x"]}})
    assert meaning(st.open_dataset(tmp_path), "action") == (None, ("x", "y"), "")


@pytest.mark.parametrize(
    ("attribute", "value", "rate"),
    [
        ("env_args", {"env_kwargs": {"control_freq": 10, "controller_configs": {}}}, 10),
        ("env_args", {"env_kwargs": {"controller_configs": {}}}, 20),
        ("env_info", {"control_freq": 25}, 25),
        ("env_args", {"sim_args": {"dt": 0.01, "decimation": 5}}, 20),
        ("env_args", {"env_kwargs": {}}, None),
        ("env_args", {"env_kwargs": [], "sim_args": {"dt": "x"}}, None),
    ],
)
def test_robomimic_rate(tmp_path, attribute, value, rate):
    write_robomimic(tmp_path / "demo.hdf5")
    with h5py.File(tmp_path / "demo.hdf5", "a") as file:
        file["data"].attrs[attribute] = json.dumps(value)
        file["data/demo_0/actions"].attrs["names"] = list("abcdefg")
    assert meaning(st.open_dataset(tmp_path), "actions") == (rate, tuple("abcdefg"), "")


@pytest.mark.parametrize("kind", ["episodes", "flat"])
def test_hdf5_attributes(tmp_path, kind):
    path = tmp_path / "episode_0.hdf5"
    write_hdf5(path, plain_episode() | {"obs/qpos": np.zeros((6, 2)), "timeouts": np.arange(6) == 5})
    with h5py.File(path, "a") as file:
        file.attrs.update(
            dt=np.float32(0.02), action_names='["vx", "vy"]', joint_names=np.array([b"a", b"b"])
        )
        file["observation"].attrs.update(Names=["x", "y", "z"], unit=np.bytes_("mm"), units=h5py.Empty("f"))
        file["action"].attrs["units"] = ["m/s", "rad/s"]
    dataset = st.open_dataset(path, format=kind)
    assert meaning(dataset, "action") == (50, ("vx", "vy"), ("m/s", "rad/s"))
    assert meaning(dataset, "observation") == (50, ("x", "y", "z"), "mm")
    assert dataset.spec["obs/qpos"].names == ("a", "b")


def test_small_npz_arrays_stand_in_for_attributes(tmp_path):
    write_npz(tmp_path / "episode_0.npz", plain_episode() | {"fps": 15, "action_names": ["vx", "vy"]})
    assert meaning(st.open_dataset(tmp_path, ["action"]), "action") == (15, ("vx", "vy"), "")


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_attributes(tmp_path, version):
    root = write_buffer(tmp_path / "push.zarr", version=version)
    zarr.open_group(root).attrs["frequency"] = 10
    zarr.open_array(root / "data/action").attrs.update(names=["x", "y"], units="px")
    for path in (root, zipped(root, tmp_path / "push.zarr.zip")):
        assert meaning(st.open_dataset(path), "action") == (10, ("x", "y"), "px")


@pytest.mark.parametrize("storage", ["hdf5", "parquet"])
def test_minari_metadata(tmp_path, storage):
    episodes = [minari_writers.episode(np.zeros((4, 2), np.float32))]
    minari_writers.write_minari(tmp_path, storage, episodes, minari_writers.box(2))
    path = tmp_path / "data/metadata.json"
    more = {"env_spec": json.dumps({"kwargs": {"control_freq": 25}}), "observation_names": ["x", "v"]}
    path.write_text(json.dumps(json.loads(path.read_text()) | more))
    assert meaning(st.open_dataset(tmp_path), "observations") == (25, ("x", "v"), "")


def test_rlds_rate_among_the_values_of_an_episode(tmp_path):
    steps = rlds_writers.flags(3) | {"steps/action": np.zeros(3), "episode_metadata/fps": np.array([5])}
    whole = {"episode_metadata": rlds_writers.group({"fps": rlds_writers.tensor("int64")})}
    rlds_writers.write_rlds(tmp_path, {"action": rlds_writers.tensor("float32")}, {"train": [[steps]]}, whole)
    assert st.open_dataset(tmp_path).rate == 5


def test_rlbench_layout(tmp_path):
    write_rlbench(tmp_path)
    spec = st.open_dataset(tmp_path).spec
    assert (spec["gripper_pose"].names[-1], spec["gripper_pose"].units[0]) == ("qw", "m")
    assert (spec["joint_velocities"].units, spec["front_depth"].units) == ("rad/s", "")
    assert (
        st.open_dataset(tmp_path, ["front_rgb"], depth="metres")
        .loader.declared_metadata()
        .units["front_depth"]
        == "m"
    )


@pytest.mark.parametrize(
    ("header", "names", "units"),
    [
        ("time_ms,q2 (deg),q1 (rad),side (left)", ("q1", "q2"), ("rad", "deg")),
        ("time [ms],q[1] [N m],q[0] [N m],side (left)", ("q[0]", "q[1]"), "N m"),
        ("time,q1,q0,side (left)\nms,[mm],m,-", ("q0", "q1"), ("m", "mm")),
    ],
)
def test_csv_headers(tmp_path, header, names, units):
    (tmp_path / "run_0.csv").write_text("\n".join([header, *(f"{20 * n},1.5,2.5,3" for n in range(9))]))
    dataset = st.open_dataset(tmp_path)
    assert meaning(dataset, "q") == (50, names, units)
    assert dataset[0]["q"][0].tolist() == [2.5, 1.5]
    assert dataset.spec["side (left)"].units == ""


@pytest.mark.parametrize(
    ("name", "values", "rate"),
    [
        ("timestamp", (STEPS / 30).astype(np.float32), 30),
        ("obs/time", np.delete(np.arange(42) / 20, [7, 20])[:, None], 20),
        ("t", np.round(STEPS / 30, 2), 30),
        ("stamp", 1_700_000_000 + STEPS / 10, 10),
        ("stamp", 1_700_000_000 * 10**9 + STEPS * 10**7, 100),
        ("time_us", STEPS * 2000, 500),
        ("dt", np.full(40, 0.04), 25),
        ("fps", np.full(40, 12), 12),
        ("t", STEPS, None),
        ("timestamp", STEPS * 33.3, None),
        ("t", np.linspace(0, 1, 40), None),
        ("timestamp", np.cumsum(np.random.default_rng(0).exponential(0.1, 40)), None),
        ("timestamp", np.zeros(40), None),
        ("timestamp", np.where(STEPS == 3, np.nan, STEPS / 10), None),
        ("height", STEPS / 10, None),
    ],
)
def test_the_rate_from_a_field(tmp_path, name, values, rate):
    write_pickle(tmp_path / "episode_0.pkl", plain_episode(40) | {name: values})
    assert st.open_dataset(tmp_path).rate == rate


@pytest.mark.parametrize(("rates", "rate"), [((30, 29, 31), 30), ((10, 10, 50), None), ((0, 10, 10), 10)])
def test_episodes_must_agree_on_a_measured_rate(tmp_path, rates, rate):
    for number, own in enumerate(rates):
        path = tmp_path / f"episode_{number}.npz"
        write_npz(path, plain_episode(40) | {"timestamp": STEPS / (own or 1)})
        if not own:
            path.write_bytes(path.read_bytes()[:100])
    assert st.open_dataset(tmp_path).rate == rate


def test_embeddings_keep_the_metadata_of_their_source(tmp_path):
    import keras

    write_aloha(tmp_path / "data/episode_0.hdf5")
    with h5py.File(tmp_path / "data/episode_0.hdf5", "a") as file:
        file["action"].attrs.update(names=list("abcdefghijklmn"), units="rad")
    encoder = keras.Sequential([keras.Input((None, None, 3)), keras.layers.GlobalAveragePooling2D()])
    encoder.save(tmp_path / "encoder.keras")
    flags = {"episodes-dir": "data", "encoder": "encoder.keras", "out": "embedded"}
    paths = [f"--{flag}={tmp_path / name}" for flag, name in flags.items()]
    assert main(["embed", *paths, "--rate", "50", "--workers", "0"]) == 0
    assert meaning(st.open_dataset(tmp_path / "embedded"), "action") == (50, tuple("abcdefghijklmn"), "rad")
