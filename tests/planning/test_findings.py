"""What `inspect` and `fit` do with the findings of the checks."""

import json

import numpy as np
import pytest

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.planning.fields import choose_fields
from streamtrain.planning.plan import make_plan
from streamtrain.planning.splits import choose_episodes
from streamtrain.runs.display import Display
from streamtrain.settings.definitions import Settings
from streamtrain.stream.pool import Pool
from tests.arm import arm_episodes
from tests.episodes import InMemory, write_npz
from tests.teleoperation import teleoperated


@pytest.fixture
def inspect(capsys):
    def inspect(*arguments):
        status = main(["inspect", "--json", "--workers", "0", "--episodes-dir", *map(str, arguments)])
        return status, json.loads(capsys.readouterr().out)

    return inspect


def planned(episodes, **settings):
    dataset, settings = st.Dataset(InMemory(episodes)), Settings(**settings)
    fields, split = choose_fields(dataset, settings), choose_episodes(dataset, None, settings)
    with Pool(0, None) as pool:
        return make_plan(pool, dataset.spec, split, fields, settings, Display(True), {})


def test_fit_inspect_and_statistics_give_the_same_findings(tmp_path, inspect, fit):
    episodes = teleoperated(camera=True)
    episodes[0]["state"][17, 0] = 65535
    episodes[1]["timestamp"][40:] += 1
    episodes[2]["image"][:] = 0
    for episode in episodes:
        episode["dead"] = np.zeros_like(episode["image"])
    folder = write_npz(tmp_path / "data", episodes)
    status, shown = inspect(folder, "--recipe", "plain")
    warnings = [it for it in shown["problems"] if it["severity"] == "warning"]
    assert [it["kind"] for it in warnings] == ["frozen camera", "frozen camera", "outlier", "time gap"]
    assert (status, inspect(folder, "--strict")[0]) == (0, 2)
    assert shown["fit"]["left_out_reasons"] == {"timestamp": "bookkeeping", "dead": "black throughout"}
    assert st.open_dataset(folder).statistics() == {
        k: v for k, v in shown.items() if k not in ("format", "fit")
    }

    with pytest.warns(UserWarning, match=r"state\[0\] is 65535 at step 17"):
        run = fit(folder, memory="none", twin=False, window=4, updates=1).run_dir
    kept = json.loads((run / "problems.json").read_text())
    assert sorted(kept, key=str) == sorted(warnings, key=str)
    assert "65535" in (run / "report.html").read_text()
    assert json.loads((run / "run.json").read_text())["settings"]["inputs"] == ["state", "rotation", "image"]


def test_a_blank_camera_stays_if_it_is_named_or_is_the_only_input(tmp_path, inspect):
    episodes = [it | {"image": np.full((100, 16, 16, 3), 99, np.uint8)} for it in teleoperated(3)]
    folder = write_npz(tmp_path / "data", episodes)
    assert inspect(folder)[1]["fit"]["left_out_reasons"]["image"] == "constant throughout"
    assert inspect(folder, "--inputs", "state", "image")[1]["fit"]["inputs"] == ["state", "image"]
    alone = write_npz(
        tmp_path / "alone", [{name: it[name] for name in ("image", "action")} for it in episodes]
    )
    assert inspect(alone)[1]["fit"]["inputs"] == ["image"]


def test_rotations_warn_only_where_they_are_not_encoded(tmp_path, inspect):
    folder = write_npz(tmp_path / "data", arm_episodes())
    status, shown = inspect(folder, "--strict")
    assert status == 0 and {"angle wrap", "sign flip"} <= {it["kind"] for it in shown["problems"]}
    assert inspect(folder, "--strict", "--recipe", "plain")[0] == 2
    plan = planned(arm_episodes(), angles={"state[5]": "degrees"}, quaternions=("action[4:8]",))
    assert {it.column for it in plan.problems if not it.handled} == {"action[3]", "state[6]"}


def test_a_field_in_use_is_not_listed_as_left_out(tmp_path, inspect):
    episodes = [it | {"spare": it["state"], "task": np.array("lift")} for it in teleoperated(3)]
    folder = write_npz(tmp_path / "data", episodes)
    flags = "--define", "pose=state[0:3],rotation", "--inputs", "pose", "--outputs", "action[0:2]@1"
    assert inspect(folder, *flags)[1]["fit"]["left_out_reasons"] == {
        "timestamp": "bookkeeping",
        "spare": "not among the --inputs",
        "task": "text",
    }


def test_strict_also_fails_on_a_warning_about_the_files(tmp_path, inspect):
    folder = write_npz(tmp_path / "data/run", teleoperated(3)).parent
    assert inspect(folder, "--strict")[0] == 0
    (folder / "latest").symlink_to("run")
    assert (inspect(folder)[0], inspect(folder, "--strict")[0]) == (0, 2)
