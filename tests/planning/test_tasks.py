"""Tasks in splits, batches, `inspect` and the recipe."""

import json
from collections import Counter

import numpy as np
import pytest

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.planning.splits import choose_episodes
from streamtrain.planning.texts import Texts
from streamtrain.runs.display import Display
from streamtrain.settings.definitions import Settings
from streamtrain.storage.tables import read_csv
from tests import instructed
from tests.episodes import InMemory, random_episodes, write_npz


def with_tasks(sizes):
    tasks = [f"task {number}" for number, size in enumerate(sizes) for _ in range(size)]
    return [it | {"task": task} for it, task in zip(random_episodes([4] * len(tasks)), tasks, strict=True)]


def held_out(sizes, seed=0):
    dataset, settings = st.Dataset(InMemory(with_tasks(sizes))), Settings(workers=0, seed=seed)
    texts = Texts(dataset, settings, Display(quiet=True))
    episodes = choose_episodes(dataset, None, settings, tasks_of=texts.tasks)
    assert sorted(episodes.train.episode_keys + episodes.validation.episode_keys) == sorted(
        dataset.episode_keys
    )
    counts = Counter(texts.tasks(episodes.validation).values())
    return [counts[f"task {number}"] for number in range(len(sizes))]


@pytest.mark.parametrize("seed", range(3))
def test_a_split_has_each_task_on_both_sides(seed):
    assert held_out([60, 30, 10], seed) == [6, 3, 1]
    assert held_out([20, 2, 2, 2, 1], seed) == [1, 1, 1, 1, 0]


def test_many_rare_tasks_neither_empty_nor_swell_the_validation():
    assert sum(held_out([1] * 50)) == 5
    assert held_out([20, *[1] * 180])[0] == 2
    counts = held_out([2] * 30)
    assert (sum(counts), max(counts)) == (20, 1)


def test_one_task_is_split_as_if_it_had_no_instruction():
    dataset, settings = st.Dataset(InMemory(with_tasks([20]))), Settings(workers=0)
    texts = Texts(dataset, settings, Display(quiet=True))
    assert choose_episodes(dataset, None, settings, tasks_of=texts.tasks).validation.episode_keys == (
        dataset.split(0.9)[1].episode_keys
    )


def test_the_instructions_are_read_once_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("streamtrain.storage.cache.shows_changes", lambda stamp: True)

    def tasks():
        dataset = st.open_dataset(tmp_path)
        return list(Texts(dataset, Settings(workers=0), Display(quiet=True)).tasks(dataset).values())

    write_npz(tmp_path, with_tasks([1, 1]))
    assert tasks() == ["task 0", "task 1"]
    with monkeypatch.context() as patch:
        patch.delattr("streamtrain.planning.texts._sentences")
        assert tasks() == ["task 0", "task 1"]
    write_npz(tmp_path, [it | {"task": "another one"} for it in with_tasks([1])])
    assert tasks() == ["another one", "task 1"]


def test_tasks_can_be_balanced(fit):
    run = fit(
        with_tasks([18, 2]), inputs=["observation", "task"], balance_tasks=True, val_fraction=0, epochs=3
    ).run_dir
    steps = [int(row["steps_trained"]) for row in read_csv(run / "episodes.csv")]
    assert sum(steps[:18]) == sum(steps[18:]) == 120


def inspected(folder, capsys, *flags):
    main(["inspect", "--episodes-dir", str(folder), "--workers", "0", *flags])
    return capsys.readouterr().out


def test_inspect_lists_the_tasks_and_the_recipe_takes_them(tmp_path, capsys):
    write_npz(tmp_path, [*instructed.episodes(7), instructed.episodes(1)[0] | {"instruction": "\x1b[2Jwipe"}])
    found = json.loads(inspected(tmp_path, capsys, "--json"))
    assert found["tasks"][0] == {"task": "go left", "episodes": 3, "steps": 18} and len(found["tasks"]) == 4
    assert found["fit"]["inputs"] == ["observation", "instruction"]
    assert found["fit"]["recipe"]["settings"]["text_dropout"] > 0
    text = inspected(tmp_path, capsys)
    assert "3 episode(s)  18 steps  go left" in text and "\x1b" not in text
    for flags in (["--inputs", "observation"], ["--recipe", "plain"]):
        assert json.loads(inspected(tmp_path, capsys, "--json", *flags))["fit"]["left_out"] == ["instruction"]


def test_the_recipe_leaves_out_an_instruction_that_never_changes(tmp_path, capsys):
    write_npz(tmp_path, with_tasks([6]))
    assert json.loads(inspected(tmp_path, capsys, "--json"))["fit"]["inputs"] == ["observation"]


def test_tasks_do_not_make_the_demonstrations_ambiguous(tmp_path, capsys):
    write_npz(tmp_path, instructed.episodes(90))
    noise = [
        json.loads(inspected(tmp_path, capsys, "--json", *flags))["fit"]["recipe"]["settings"]
        for flags in ([], ["--inputs", "observation"])
    ]
    assert noise[0]["denoiser_noise"] == 0 and (noise[1]["denoiser_noise"] > 0 or noise[1]["memory"] == "gru")


def test_the_recipe_takes_small_integers_on_two_axes_for_a_grid(tmp_path, capsys):
    rng = np.random.default_rng(0)
    shapes = {"obs/view": (7, 7, 3), "obs/board": (5, 5), "obs/hand": (9,)}
    write_npz(
        tmp_path,
        [
            {name: rng.integers(6, size=(8, *shape)) for name, shape in (shapes | {"action": ()}).items()}
            for _ in range(4)
        ],
    )
    chosen = json.loads(inspected(tmp_path, capsys, "--json"))["fit"]["recipe"]["settings"]
    assert (chosen["ids"], chosen["grids"]) == (list(shapes), ["obs/view", "obs/board"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"text_encoder": "x", "inputs": ["observation"]},
            "--text-encoder needs a text field.*--inputs: task",
        ),
        ({"outputs": ["task"]}, "holds no numbers"),
        ({"goal": ["task"]}, "holds no numbers"),
        ({"inputs": ["observation", "task"], "ids": ["task"]}, "--ids: unknown input"),
        ({"grids": ["observation"]}, "--grids"),
        ({"context": 8}, "--context needs --memory transformer"),
    ],
)
def test_settings_that_cannot_apply_are_rejected(fit, settings, message):
    with pytest.raises(st.StreamtrainError, match=message):
        fit(with_tasks([2, 2]), **settings)
