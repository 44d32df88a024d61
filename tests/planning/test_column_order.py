"""Columns are joined by name, whether the parts lie under one folder or are given as sources."""

import json

import h5py
import numpy as np
import pytest
import zarr

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.errors import StreamtrainWarning
from streamtrain.planning.sources import open_run_episodes, open_source
from streamtrain.runs.folder import RunFolder
from streamtrain.settings.definitions import Settings
from tests.episodes import InMemory, fit_briefly, problems_of, write_npz
from tests.formats import minari_writers
from tests.formats.lerobot_writers import edit_info, edit_table, write_lerobot
from tests.formats.writers import write_hdf5
from tests.formats.zarr_writers import write_buffer

JOINTS = ("pan", "lift", "elbow")
OTHER_ORDER = ("lift", "elbow", "pan")  # not its own inverse
VALUES = {"pan": 1.0, "lift": 2.0, "elbow": 3.0, "wrist": 4.0}


def rows(names, length=6):
    return np.float32([VALUES[name] for name in names]) + np.arange(length, dtype=np.float32)[:, None] / 16


def hdf5(path, field, names, **arrays):
    write_hdf5(path, {field: rows(names), **arrays})
    with h5py.File(path, "a") as file:
        file[field].attrs["names"] = list(names)


def lerobot(folder, names):
    write_lerobot(folder, lengths=(6,))
    edit_table(folder / "data/chunk-000/episode_000000.parquet", action=rows(names).tolist())
    edit_info(folder, features={"action": {"names": list(names)}})


def npz(folder, names):
    write_npz(folder, [{"observation": rows(JOINTS), "action": rows(names), "action_names": list(names)}])


def zarr_store(folder, names):
    root = write_buffer(folder / "push.zarr", ends=[6], action=rows(names))
    zarr.open_array(root / "data/action").attrs["names"] = list(names)


def minari(folder, names):
    episode = minari_writers.episode(np.zeros((7, 2), np.float32), 6, actions=rows(names))
    minari_writers.write_minari(folder, "hdf5", [episode], minari_writers.box(2), minari_writers.box(3))
    path = folder / "data/metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"action_names": names}))


WRITERS = {
    "lerobot": lerobot,
    "episodes": npz,
    "zarr": zarr_store,
    "minari": minari,
    "aloha": lambda folder, names: hdf5(
        folder / "episode_0.hdf5", "action", names, **{"observations/qpos": rows(JOINTS)}
    ),
    "robomimic": lambda folder, names: hdf5(
        folder / "demo.hdf5", "data/demo_0/actions", names, **{"data/demo_0/obs/q": rows(JOINTS)}
    ),
    "flat": lambda folder, names: hdf5(
        folder / "all.hdf5", "actions", names, observations=rows(JOINTS), timeouts=np.arange(6) == 5
    ),
}


def opened(folder, apart, **settings):
    paths = [folder / "a", folder / "b"] if apart else [folder]
    return open_source(Settings.from_values({"episodes_dir": paths, "workers": 0, **settings}))


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("format", WRITERS)
def test_columns_take_the_order_of_the_first_part(tmp_path, format, apart):
    WRITERS[format](tmp_path / "a", JOINTS)
    WRITERS[format](tmp_path / "b", OTHER_ORDER)
    dataset = opened(tmp_path, apart, format=format)
    field = "action" if "action" in dataset.spec else "actions"
    assert dataset.spec[field].names == JOINTS
    np.testing.assert_array_equal(dataset[1][field], rows(JOINTS))
    (problem,) = problems_of(dataset, "column order")
    assert (problem["episode"], problem["field"]) == (dataset.episode_keys[1], field)
    assert not problem["unusable"]


@pytest.mark.parametrize("apart", [False, True])
def test_other_names_stop_until_they_are_matched(tmp_path, apart):
    lerobot(tmp_path / "a", JOINTS)
    lerobot(tmp_path / "b", ("wrist", "pan", "lift"))
    (problem,) = problems_of(opened(tmp_path, apart), "column order")
    assert problem["unusable"] and problem["episode"] == "b/0"
    assert "wrist, pan, lift" in problem["message"] and "--define b:action=action" in problem["message"]
    for text, order in ("action", ["wrist", "pan", "lift"]), ("pan,lift,wrist", ["pan", "lift", "wrist"]):
        dataset = opened(tmp_path, True, define={"b:action": text})
        np.testing.assert_array_equal(dataset[1]["action"], rows(order))


def test_every_file_of_many_is_matched(tmp_path):
    orders = [OTHER_ORDER if number == 1 else JOINTS for number in range(40)]
    write_npz(tmp_path, [{"obs": rows(it), "action": rows(it), "action_names": it} for it in orders])
    dataset = st.open_dataset(tmp_path, ["obs", "action"])
    np.testing.assert_array_equal(dataset[1]["action"], rows(JOINTS))
    (problem,) = problems_of(dataset, "column order")
    assert "joined by position: obs" in problem["message"] and problem["severity"] == "warning"


def test_csv_files_with_their_headers_in_another_order(tmp_path):
    for number, header in enumerate(["q0,q1,speed,action", "action,speed,q1,q0"]):
        cells = {"q0": "1", "q1": "2", "speed": "3", "action": "4"}
        line = ",".join(cells[name] for name in header.split(","))
        (tmp_path / f"run_{number}.csv").write_text("\n".join([header, line, line]))
    dataset = st.open_dataset(tmp_path)
    assert (dataset[1]["q"][0].tolist(), dataset[1]["action"][0]) == ([1, 2], 4)


class Arm(InMemory):
    def __init__(self, names, units="rad", rate=10):
        super().__init__([{"observation": rows(names, n), "action": -rows(names, n)} for n in (5, 6, 7)])
        fields = ("observation", "action")
        self.metadata = st.Metadata(rate, dict.fromkeys(fields, names), dict.fromkeys(fields, units))

    def declared_metadata(self):
        return self.metadata


@pytest.mark.parametrize(
    ("define", "expected"),
    [
        ({"part": "observation[0:2]"}, ["pan", "lift"]),
        ({"a:part": "observation[1:3]", "b:part": "observation[0:2]"}, ["lift", "elbow"]),
        ({"a:part": "observation", "b:part": "observation"}, JOINTS),
    ],
)
def test_only_a_definition_with_a_label_counts_columns_as_they_are_stored(define, expected):
    dataset = open_source(Settings(define=define, workers=0), {"a": Arm(JOINTS), "b": Arm(OTHER_ORDER)})
    for key in ("a/e1", "b/e1"):
        np.testing.assert_array_equal(dataset[key]["part"], rows(expected))


@pytest.mark.parametrize(("units", "count"), [(["radians", "mm", "rad"], 2), (["radians", "m", "rad"], 0)])
def test_declared_units_are_compared_column_by_column(units, count):
    sources = {"a": Arm(JOINTS, ["rad", "rad", "m"]), "b": Arm(OTHER_ORDER, units)}
    found = problems_of(open_source(Settings(workers=0), sources), "mixed units")
    assert [it["column"] for it in found] == ["elbow"] * count * 3


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {"define": {"arm": "observation[pan],observation[lift]"}, "inputs": "arm", "memory": "none"}
    folder = tmp_path_factory.mktemp("order") / "run"
    trainer = fit_briefly(Arm(JOINTS), run_dir=folder, validation=Arm(OTHER_ORDER), **settings)
    np.testing.assert_array_equal(trainer._episodes.validation[1]["action"], -rows(JOINTS))
    return folder


def test_a_stored_run_reads_new_episodes_in_its_own_order(run, tmp_path, capsys):
    losses = []
    for names in (JOINTS, OTHER_ORDER):
        more = {"observation_names": names, "action_names": names}
        folder = write_npz(tmp_path / names[0], [episode | more for episode in Arm(names).episodes.values()])
        (tmp_path / "mine.py").write_text("from streamtrain.formats import EpisodeFilesLoader as Mine")
        flags = ["--episodes-dir", str(folder), "--loader", f"{tmp_path}/mine.py:Mine", "--split", "all"]
        assert main(["evaluate", str(run), "--json", *flags]) == 0
        printed = capsys.readouterr()
        losses.append(json.loads(printed.out)["total"]["loss"])
    assert losses[0] == losses[1]


def test_a_stored_run_warns_of_other_columns_and_of_another_rate(run):
    with pytest.warns(StreamtrainWarning) as warnings:
        open_run_episodes(RunFolder.open(run), {}, Arm(("pan", "lift", "wrist"), rate=50))
    text = " ".join(str(warning.message) for warning in warnings)
    assert "50 steps a second, but the run had 10" in text
    assert "pan, lift, wrist, but the run had pan, lift, elbow" in text


def test_letter_case_and_punctuation_do_not_make_other_names(tmp_path):
    lerobot(tmp_path / "a", JOINTS)
    lerobot(tmp_path / "b", OTHER_ORDER)
    edit_info(tmp_path / "b", features={"action": {"names": ["Lift", "el_bow", "PAN"]}})
    for apart in (False, True):
        np.testing.assert_array_equal(opened(tmp_path, apart)[1]["action"], rows(JOINTS))


def test_fine_tuning_keeps_the_order_and_accepts_another_robot(run):
    dataset = st.Trainer(Arm(OTHER_ORDER), init_from=run, workers=0)._dataset
    np.testing.assert_array_equal(dataset[1]["arm"], rows(["pan", "lift"]))
    np.testing.assert_array_equal(dataset[1]["action"], -rows(JOINTS))
    with pytest.warns(StreamtrainWarning, match="taken by position"):
        dataset = st.Trainer(Arm(("pan", "lift", "wrist")), init_from=run, workers=0)._dataset
    assert dataset[1]["action"][0, 2] == -VALUES["wrist"]


def test_the_policy_its_export_and_the_report_have_names_units_and_the_rate(run, tmp_path):
    description = st.export(run, "onnx", tmp_path / "export", dataset=Arm(JOINTS))
    assert (description["rate"], description["inputs"][0]["units"]) == (10, "rad")
    for path in (run, tmp_path / "export"):
        signature = st.load_policy(path).signature
        (seen,), (action,) = signature.inputs, signature.outputs
        assert (signature.rate, seen.names, action.names, action.units) == (10, JOINTS[:2], JOINTS, "rad")
    report = (run / "report.html").read_text()
    assert "10 steps a second" in report and "<td>pan, lift (rad)</td>" in report
