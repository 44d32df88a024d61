"""Each format gives its instruction as a field, wherever the files keep it."""

import json
import os

import h5py
import numpy as np
import pytest

import streamtrain as st
from streamtrain.cli.main import main
from tests.episodes import random_episodes, write_npz
from tests.formats import writers
from tests.formats.lerobot_writers import TASKS, write_lerobot

FIRST, SECOND = "pick it up", "pose ça là, vite"


def instructions(dataset, field="instruction"):
    return [" | ".join(dict.fromkeys(episode[field].tolist())) for episode in dataset]


@pytest.mark.parametrize(
    "files",
    [
        {"episode_0.txt": f"{FIRST}\r\n", "episode_1.txt": f"\ufeff{SECOND}"},
        {
            "episode_0.json": json.dumps({"task": "x", "Instruction": FIRST}),
            "episode_1.yaml": f"prompt: {SECOND}",
        },
        {"tasks.json": json.dumps({"episode_0": {"language": FIRST}, "episode_1": {"language": SECOND}})},
        {"instructions.json": json.dumps({"0": FIRST, "1": [SECOND, "or so"]})},
        {
            "meta/episodes.jsonl": "\n".join(
                json.dumps({"episode": n, "task": it}) for n, it in enumerate((FIRST, SECOND))
            )
        },
        {"episodes.csv": f"Our demos\n\nEpisode;Task\n0;{FIRST}\n1;{SECOND}\n"},
        {"log.csv": f"episode;instruction\n0.0;{FIRST}\n1,00E+00;{SECOND}\n"},
        {"instruction.txt": FIRST, "episode_1.txt": SECOND},
    ],
    ids=lambda files: "+".join(files),
)
def test_sidecar_files(tmp_path, files):
    write_npz(tmp_path, random_episodes([4, 5]))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
    assert instructions(st.open_dataset(tmp_path)) == [FIRST, SECOND]


def test_a_file_for_each_folder_of_csv_episodes(tmp_path):
    for folder, sentence in (("a", FIRST), ("b", SECOND)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "lang.txt").write_text(f"{sentence}\nconfidence: 1\n", "utf-8")
        (tmp_path / folder / "run_1.csv").write_text("x,action\n1,2\n3,4\n")
    assert instructions(st.open_dataset(tmp_path)) == [FIRST, SECOND]


def test_other_files_are_no_instructions(tmp_path):
    write_npz(tmp_path, random_episodes([4, 5]))
    (tmp_path / "episode_0.txt").write_text("0.1 0.2 0.3")
    (tmp_path / "episode_1.txt").write_text("recording\nstopped\n")
    (tmp_path / "README.txt").write_text("This task is hard")
    (tmp_path / "config.yaml").write_text("task: training")
    assert list(st.open_dataset(tmp_path).spec) == ["observation", "action"]


def test_hdf5_attributes(tmp_path):
    for number, sentence in enumerate((FIRST, SECOND.encode())):
        writers.write_hdf5(path := tmp_path / "files" / f"episode_{number}.hdf5", random_episodes([4])[0])
        with h5py.File(path, "a") as file:
            file.attrs["language_instruction"] = np.bytes_(sentence) if number else sentence
    assert instructions(st.open_dataset(tmp_path / "files")) == [FIRST, SECOND]
    writers.write_robomimic(tmp_path / "kitchen.hdf5", {0: 3, 1: 4})
    with h5py.File(tmp_path / "kitchen.hdf5", "a") as file:
        for number, sentence in enumerate((FIRST, SECOND)):
            file[f"data/demo_{number}"].attrs["ep_meta"] = json.dumps({"layout_id": 1, "lang": sentence})
    assert instructions(st.open_dataset(tmp_path / "kitchen.hdf5")) == [FIRST, SECOND]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_resolves_its_task_table(tmp_path, version):
    root = write_lerobot(tmp_path, version)
    assert instructions(st.open_dataset(root), "task") == TASKS * 2
    assert "task" not in st.open_dataset(root, instructions=False).spec


def test_commands_give_even_a_single_lerobot_task(tmp_path, capsys):
    path = write_lerobot(tmp_path, lengths=[5])
    (path / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "push the T"}))
    assert "task" not in st.open_dataset(path).spec
    main(["inspect", "--episodes-dir", str(path), "--json", "--workers", "0", "--recipe", "plain"])
    assert [it["task"] for it in json.loads(capsys.readouterr().out)["tasks"]] == ["push the T"]


def annotate(folder, value):
    (folder / "lang_annotations").mkdir(exist_ok=True)
    np.save(folder / "lang_annotations" / "auto_lang_ann.npy", value)


def test_calvin_annotations(tmp_path):
    steps = writers.write_calvin(tmp_path, [(0, 7)])[0]
    language = {"ann": [SECOND, FIRST], "emb": np.zeros((2, 1, 4), np.float32)}
    annotate(tmp_path, {"language": language, "info": {"indx": [(np.int64(3), np.int64(5)), (1, 4)]}})
    assert st.open_dataset(tmp_path)[0]["instruction"].tolist() == ["", *[FIRST] * 2, *[SECOND] * 3, "", ""]
    windows = st.open_dataset(tmp_path, annotated=True)
    assert instructions(windows) == [SECOND, FIRST]
    np.testing.assert_array_equal(windows[0]["robot_obs"], steps["robot_obs"][3:6])


def test_calvin_annotations_run_no_code(tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    writers.write_calvin(tmp_path, [(0, 3)])
    annotate(tmp_path, {"language": Hostile()})
    with pytest.warns(UserWarning, match="'instruction' is left out.*allow-list"):
        assert len(st.open_dataset(tmp_path)[0]["robot_obs"]) == 4
    assert not (tmp_path / "made").exists()


def test_the_writer_keeps_text_and_adds_to_a_folder_without_any(tmp_path):
    writer, point = st.EpisodeWriter(tmp_path), np.zeros(2)
    for told in ({}, {"instruction": FIRST}):
        writer.begin({"point": point} | ({"mission": "go"} if told else {}), **told)
        writer.step(1, {"point": point, "mission": "go on"}, note="a")
        writer.step(0, {"point": point}, terminated=True)
    earlier, later = (st.open_dataset(path)[0] for path in sorted(tmp_path.glob("*.npz")))
    assert "observation/mission" not in earlier
    texts = {name: later[name].tolist() for name in ("observation/mission", "instruction", "note")}
    assert texts == {"observation/mission": ["go", "go on"], "instruction": [FIRST] * 2, "note": ["a", ""]}
