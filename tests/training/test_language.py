"""A policy that takes an instruction, from training to the robot."""

import json
import shutil
import warnings
from functools import partial

import keras
import numpy as np
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.exporting import export as exporting
from streamtrain.runs.verdict import Verdict
from streamtrain.storage.tables import read_csv
from tests import instructed
from tests.episodes import fit_briefly, write_npz
from tests.exporting.robot import bare_python
from tests.instructed import MOVES, Told, move_of
from tests.processes import serving

BOTH = ["observation", "instruction"]
LEARNING = {"memory": "none", "updates": 150, "learning_rate": 0.01, "units": 16, "dense": 16}
POINT = np.zeros(2, np.float32)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    demos = write_npz(folder / "demos", instructed.episodes())
    return fit_briefly(demos, run_dir=folder / "run", inputs=BOTH, **LEARNING).run_dir


@pytest.fixture(scope="module")
def automatic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("automatic")
    demos = write_npz(folder / "demos", instructed.episodes())
    return st.Trainer(demos, run_dir=folder / "run", workers=0, effort=0.4).fit()


@pytest.fixture(scope="module")
def exported(run):
    st.export(run, "onnx", run.parent / "onnx")
    return run.parent / "onnx"


def assert_obeys(policy):
    assert {sentence: move_of(policy, sentence) for sentence in MOVES} == MOVES


def test_the_policy_takes_a_string_however_it_is_held_or_spelled(run):
    assert_obeys(policy := st.load_policy(run))
    assert "instruction: text" in repr(policy)
    with warnings.catch_warnings(action="error"):
        for spelling in ("  GO LEFT. ", b"go left", np.str_("go_left"), np.array(["go left"])):
            assert move_of(policy, spelling) == (-1, 0)


def test_words_that_are_lost_are_named_once_and_a_strict_policy_refuses_them(run):
    policy, strict = st.load_policy(run), st.load_policy(run, strict=True)
    for sentence, message in (
        ("now go left please", "left out: 'now', 'please'"),
        ("向左", "no instruction: '向', '左'"),
        ("go left " * 10_000, "too long"),
        ("", "no instruction in 'instruction'"),
    ):
        with pytest.warns(UserWarning, match=message) as caught:
            moves = [move_of(policy, sentence) for _ in range(3)]
        assert len(caught) == 1 and np.isfinite(moves).all()
        with pytest.raises(st.StreamtrainError, match=message):
            move_of(strict, sentence)
    for observation, message in (({}, "lacks 'instruction'"), ({"instruction": 3}, "must be one string")):
        with pytest.raises(st.StreamtrainError, match=message):
            policy({"observation": POINT} | observation)


def test_the_verdict_and_the_evaluation_report_each_task(run, capsys):
    verdict = Verdict.read(run)
    assert verdict.uses_instruction and {it.task for it in verdict.tasks} == set(MOVES)
    losses = [float(row["loss"]) for row in read_csv(run / "tasks.csv")]
    assert len(losses) == 3 and losses == sorted(losses, reverse=True)
    assert "Go up!" in (run / "report.html").read_text()
    assert main(["evaluate", str(run), "--workers", "0"]) == 0
    output = capsys.readouterr().out
    assert "task, worst first" in output and "It uses its instruction" in output


def test_the_verdict_notices_a_policy_that_ignores_its_instruction_and_names_a_task_that_it_fails(fit):
    episodes = instructed.episodes(60)
    for number, episode in enumerate(episodes):
        episode["action"] = episode["observation"] * 1.0
        if episode["instruction"] == "Go up!":
            episode["action"] = np.random.default_rng(number).normal(size=(instructed.STEPS, 2))

    def deaf(blueprint):
        return blueprint.model(
            keras.layers.Concatenate()([blueprint.vectors["observation"], blueprint.sentence * 0])
        )

    verdict = Verdict.read(
        fit(episodes, deaf, inputs=BOTH, val_fraction=0.3, updates=200, learning_rate=0.02).run_dir
    )
    assert verdict.uses_instruction is False and verdict.tasks[0].task == "Go up!"
    assert "ignores its instruction" in verdict.warnings[0] and 'not learned "Go up!"' in verdict.warnings[1]


def test_a_plain_run_says_that_it_leaves_the_instruction_out(fit):
    with pytest.warns(UserWarning, match="3 different instructions.*--inputs observation instruction"):
        run = fit(instructed.episodes()).run_dir
    assert Verdict.read(run).uses_instruction is None and len(read_csv(run / "tasks.csv")) == 3


@pytest.mark.long
def test_an_automatic_run_takes_the_instruction_but_does_not_need_it(automatic):
    assert_obeys(policy := st.load_policy(automatic, strict=True))
    with pytest.warns(UserWarning, match="gets no instruction") as caught:
        steps = [policy({"observation": POINT})["action"] for _ in range(3)]
    assert len(caught) == 1 and np.isfinite(steps).all()
    policy.reset()
    first, rows = policy({"observation": POINT})["action"], POINT[None, None]
    model, twin = (keras.saving.load_model(automatic / name) for name in ("model.keras", "twin.keras"))
    for outputs in (
        model({"observation": rows}),
        model(rows),
        model.predict(rows, verbose=0),
        twin({"observation": rows}),
    ):
        np.testing.assert_allclose(outputs["action"][0, 0], first, atol=1e-4)
    with pytest.warns(UserWarning, match="gets no instruction"):
        assert st.rollout(automatic, partial(Told, "nowhere"), episodes=2, workers=0)["tasks"] == []


@pytest.mark.long
@pytest.mark.parametrize("kind", ["litert", "h5"])
def test_an_automatic_run_exports(automatic, tmp_path, kind):
    st.export(automatic, kind, tmp_path)
    assert_obeys(st.load_policy(tmp_path))


def test_an_export_documents_its_tokens_and_runs_on_numpy_alone(exported, tmp_path):
    description = json.loads((exported / "policy.json").read_text())
    (port,) = (it for it in description["inputs"] if "text" in it)
    assert port["text"]["words"] == ["go", "left", "right", "up"] and (port["shape"], port["dtype"]) == (
        [6],
        "int32",
    )
    assert description["format_version"] == 3 and description["check"]["sentences"] >= 7
    script = f"""
import sys; sys.path.insert(0, {str(exported)!r})
import numpy as np, runner
policy = runner.load_policy({str(exported)!r})
for told in ("go right", np.array([2, 4, 1, 1, 1, 1], np.int32)):
    print(policy({{"observation": [0, 0], "instruction": told}})["action"].tolist())
"""
    said, counted = map(json.loads, bare_python(tmp_path)("-c", script).stdout.splitlines())
    assert said == counted and np.rint(said).tolist() == [1, 0]


def test_the_export_check_covers_the_tokens(run, tmp_path, monkeypatch):
    source = exporting.runner_source()
    monkeypatch.setattr(exporting, "runner_source", lambda: source.replace(".casefold()", ""))
    with pytest.raises(st.StreamtrainError, match="does not encode 'Go up!' as training did"):
        st.export(run, "onnx", tmp_path / "out")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_server_takes_openpis_prompt_and_our_clients_field(exported):
    with serving(exported) as server:
        client = WebsocketClientPolicy("127.0.0.1", server.port)
        for prompt in ("go left", np.array("go left"), np.str_("go left")):
            assert np.rint(client.infer({"observation": POINT, "prompt": prompt})["actions"]).tolist() == [
                [-1, 0]
            ]
        with st.connect(server.url) as policy:
            assert_obeys(policy)
            with pytest.warns(UserWarning, match="'swiftly'"):
                move_of(policy, np.array("go left swiftly"))
            with st.Controller(policy, hold=["zero", "last"]) as controller:
                assert move_of(controller, "go right") == (1, 0)


@pytest.mark.parametrize(("where", "workers"), [("observation", 1), ("info", 0)])
def test_rollouts_find_the_instruction_and_report_each_task(exported, where, workers):
    result = st.rollout(exported, partial(Told, where), episodes=6, workers=workers)
    assert {(it["task"], it["episodes"], it["success_rate"]) for it in result["tasks"]} == {
        (it, 2, 1) for it in MOVES
    }


def test_an_instruction_can_be_given_for_an_environment_without_one(exported, capsys):
    with pytest.raises(st.StreamtrainError, match="--instruction TEXT"):
        st.rollout(exported, partial(Told, "nowhere"), episodes=1, workers=0)
    result = st.rollout(exported, partial(Told, "nowhere"), episodes=6, workers=0, instruction="go left")
    assert result["success_rate"] == pytest.approx(1 / 3)


def test_rollouts_list_the_worst_task_first(fit, capsys):
    run = fit(instructed.episodes(moves=MOVES | {"go right": (-1, 0)}), inputs=BOTH, **LEARNING).run_dir
    assert (
        main(["rollout", str(run), "--env", "tests.instructed:Told", "--episodes", "6", "--workers", "0"])
        == 0
    )
    table = capsys.readouterr().out.partition("task, worst first")[2].splitlines()
    assert table[1].split() == ["go", "right", "2", "0%", "0"] and "100%" in table[2]


@pytest.mark.long
def test_a_resumed_run_is_exact_and_a_later_run_learns_new_words(fit, run, tmp_path):
    settings = {"inputs": BOTH, "text_dropout": 0.2, "balance_tasks": True, "window": 3, "batch_size": 4}
    whole = fit(instructed.episodes(), updates=8, **settings)
    fit(instructed.episodes(), updates=3, run_dir=tmp_path / "split", workers=1, **settings)
    resumed = fit(instructed.episodes(), updates=8, run_dir=tmp_path / "split", resume=True, **settings)
    np.testing.assert_equal(resumed.model.get_weights(), whole.model.get_weights())
    more = MOVES | {"come down": (0, -1)}
    policy = st.load_policy(fit(instructed.episodes(24, more), init_from=run, **LEARNING).run_dir)
    assert policy.signature.inputs[0].text.words == ("go", "left", "right", "up", "come", "down")
    assert {sentence: move_of(policy, sentence) for sentence in more} == more


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"pooling": "keypoints", "history": 2},
        {"inputs": ["grid", "instruction"], "ids": ["grid"], "grids": ["grid"]},
    ],
    ids=["flatten", "keypoints", "grid"],
)
def test_the_instruction_conditions_the_encoder(fit, tmp_path, settings):
    rng = np.random.default_rng(0)
    seen = {"camera": (256, (16, 16, 3)), "grid": (5, (4, 4, 2))}
    episodes = [
        it
        | {
            name: rng.integers(high, size=(instructed.STEPS, *shape), dtype=np.uint8)
            for name, (high, shape) in seen.items()
        }
        for it in instructed.episodes(6)
    ]
    trainer = fit(write_npz(tmp_path / "demos", episodes), **{"inputs": ["camera", "instruction"]} | settings)
    (encoder,) = (it for it in trainer.model.layers if it.name.endswith("_encoder"))
    features = keras.Model(trainer.model.input, encoder.output)
    (name,) = features.input.keys() - {"instruction"}
    left, right = (
        features({name: episodes[0][name][None, :1], "instruction": np.array([[[2, word, 1, 1, 1, 1]]])})
        for word in (3, 4)
    )
    assert np.abs(left - right).max() > 1e-4
    for kind in ("litert", "onnx"):
        assert st.export(trainer.run_dir, kind, tmp_path / kind)["check"]["real"]


@pytest.mark.long
def test_collected_missions_train_a_policy_that_online_training_continues(fit, tmp_path):
    st.collect(Told, tmp_path / "demos", expert=instructed.expert, episodes=12, workers=0)
    inputs = ["observation/observation", "observation/mission"]
    clone = fit(tmp_path / "demos", inputs=inputs, text_dropout=0.05, **LEARNING).run_dir
    online = {"steps": 60, "round_steps": 30, "workers": 0, "rollout_episodes": 3, "quiet": True}
    more = {"expert": instructed.expert, "dataset": tmp_path / "demos", "round_updates": 2}
    for name, algorithm in (("dagger", partial(st.dagger, **more)), ("ppo", st.ppo)):
        run = algorithm(Told, init_from=clone, run_dir=tmp_path / name, **online)
        assert st.rollout(run, Told, episodes=3, workers=0)["success_rate"] == 1
    assert st.export(run, "onnx", tmp_path / "export")["check"]["real"]
    assert len(st.load_policy(st.ppo(Told, run_dir=tmp_path / "deaf", **online)).signature.inputs) == 1
    with pytest.raises(st.StreamtrainError, match="--init-from"):
        st.ppo(Told, inputs=inputs, run_dir=tmp_path / "new", **online)


def test_other_episodes_need_the_instruction(run, tmp_path, capsys):
    write_npz(tmp_path / "other", instructed.episodes(field="task"))
    command = [
        "evaluate",
        str(shutil.copytree(run, tmp_path / "run")),
        "--episodes-dir",
        str(tmp_path / "other"),
    ]
    assert main([*command, "--workers", "0"]) == 2
    assert "--define instruction=FIELD" in " ".join(capsys.readouterr().err.split())
    assert main([*command, "--workers", "0", "--define", "instruction=task"]) == 0
