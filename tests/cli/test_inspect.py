import json

import numpy as np
import pytest
from PIL import Image

import streamtrain as st
from streamtrain.storage.tables import read_csv
from tests.episodes import random_episodes, run_command, run_without_tensorflow, write_npz
from tests.formats.writers import write_aloha


def inspect(folder, *flags):
    arguments = ["inspect", "--episodes-dir", str(folder), "--json", *map(str, flags)]
    result = run_without_tensorflow(folder.parent, arguments)
    assert "Traceback" not in result.stderr
    return result.returncode, json.loads(result.stdout)


def kinds(found):
    return {(problem["episode"], problem["kind"]) for problem in found["problems"]}


@pytest.fixture
def four_bad(tmp_path):
    episodes = random_episodes(range(10, 20))
    episodes[0] = {name: rows[:0] for name, rows in episodes[0].items()}
    episodes[5]["action"][3, 1] = np.nan
    del episodes[7]["observation"]
    folder = write_npz(tmp_path / "data", episodes)
    (folder / "episode_1.npz").write_bytes((folder / "episode_1.npz").read_bytes()[:200])
    return folder


def test_every_bad_episode_is_listed(four_bad):
    status, found = inspect(four_bad)
    assert status == 2
    expected = {0: "empty", 1: "unreadable", 5: "not finite", 7: "missing field"}
    assert kinds(found) == {(f"episode_{number}.npz", kind) for number, kind in expected.items()}
    assert found["unusable"] == [f"episode_{number}.npz" for number in expected]
    text = run_command("inspect", "--episodes-dir", four_bad).stdout
    assert "episode_5.npz: not finite: field 'action' holds NaN at step 3" in text
    assert "4 of 10 episodes are unusable" in text


def test_fit_stops_at_bad_episodes_or_skips_and_records_them(four_bad, fit):
    with pytest.raises(st.StreamtrainError, match=r"episode_[0157]\.npz"):
        fit(four_bad)
    with pytest.warns(UserWarning, match="skipping"):
        with pytest.raises(st.StreamtrainError, match="--max-skipped allows 3"):
            fit(four_bad, on_error="skip", max_skipped=0.3)
        rows = read_csv(fit(four_bad, on_error="skip", memory="none", twin=False).run_dir / "episodes.csv")
    reasons = {row["episode"][8]: row["skipped"] for row in rows if row["skipped"]}
    assert sorted(reasons) == list("0157")
    assert "empty" in reasons["0"] and "truncated" in reasons["1"] and "NaN" in reasons["5"]


def test_usable_data_gets_a_summary_and_remarks(tmp_path):
    episodes = random_episodes([100] * 4)
    for episode in episodes:
        episode["action"][:30] = 0
        episode["observation"][:, 2] = 7
        episode["reward"] = np.arange(100.0)
    episodes[3] = dict(episodes[1])
    episodes[2]["reward"] = np.full(100, np.inf)  # which training does not read
    status, found = inspect(write_npz(tmp_path / "data", episodes))
    assert (status, found["format"], found["episodes"], found["steps"]) == (0, "episodes", 4, 400)
    assert found["fields"]["reward"] == {"shape": [], "dtype": "float64", "min": 0, "max": 99}
    assert (found["fit"]["inputs"], found["fit"]["outputs"]) == (["observation"], ["action:mse"])
    assert found["idle_share"] == 0.3
    remarks = {("episode_3.npz", "duplicate"), ("episode_2.npz", "not finite"), (None, "constant")}
    assert kinds(found) == remarks | {(f"episode_{number}.npz", "idle start") for number in range(4)}
    assert "observation[2]" in found["problems"][-1]["message"]


def test_a_steady_velocity_is_not_idle_and_odd_shapes_are_named(tmp_path):
    steady = {
        "observation": np.arange(40.0)[:, None],
        "action": np.minimum(1, np.arange(40.0)[::-1, None] / 9),
    }
    episodes = [steady, steady | {"action": steady["action"] * 2}, steady | {"observation": np.ones((40, 2))}]
    status, found = inspect(write_npz(tmp_path / "data", episodes))
    assert (status, kinds(found)) == (2, {("episode_2.npz", "differing shapes")})


@pytest.mark.usefixtures("real_plots")
def test_the_contact_sheet_shows_true_colours(tmp_path):
    (tmp_path / "data").mkdir()
    write_aloha(tmp_path / "data" / "episode_0.hdf5", jpeg_order="bgr")
    status, _ = inspect(tmp_path / "data", "--plots", tmp_path / "plots")
    assert status == 0 and (tmp_path / "plots" / "actions.png").exists()
    red, _, blue = np.asarray(Image.open(tmp_path / "plots" / "frames.png").convert("RGB")).mean(axis=(0, 1))
    assert red > blue + 20


def test_an_error_in_a_custom_loader_is_shown_with_its_traceback(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import streamtrain as st\n"
        "class Mine(st.EpisodeLoader):\n"
        "    def list_episodes(self): return ['1', '2', '0']\n"
        "    def load(self, key): return {'position': [1 / int(key), 5]}\n"
    )
    result = run_command("inspect", "--loader", "mine.py:Mine", cwd=tmp_path)
    assert result.returncode == 2
    assert all(
        part in result.stdout
        for part in ("0: unreadable: ZeroDivisionError", 'mine.py", line 4', "--outputs")
    )


def test_a_ragged_action_in_every_episode_makes_them_all_unusable(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import streamtrain as st\n"
        "class Mine(st.EpisodeLoader):\n"
        "    def list_episodes(self): return ['a', 'b']\n"
        "    def load(self, key): return {'observation': [1, 2], 'action': [[1], [1, 2]]}\n"
    )
    result = run_command("inspect", "--loader", "mine.py:Mine", "--json", cwd=tmp_path)
    assert (result.returncode, json.loads(result.stdout)["unusable"]) == (2, ["a", "b"])
