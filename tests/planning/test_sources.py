import json

import numpy as np
import pytest

import streamtrain as st
from streamtrain.formats.blend import blended
from streamtrain.planning.sources import open_source
from streamtrain.settings.definitions import Settings
from streamtrain.storage.tables import read_csv
from tests.episodes import InMemory, collect, random_episodes, write_npz


def other_robot(lengths, bias=0.0):
    """The same task under other names, with a split observation and a wider action."""
    return [
        {
            "pos": episode["observation"][:, :2].astype(np.float64),
            "grip": episode["observation"][:, 2],
            "command": np.concatenate(
                [episode["action"] + bias, np.zeros((len(episode["action"]), 1))], axis=1
            ),
        }
        for episode in random_episodes(lengths, seed=1)
    ]


DEFINE = {"real:observation": "pos,grip", "real:action": "command[0:2]"}


def test_fields_are_renamed_sliced_and_joined_so_that_sources_agree():
    sources = {
        "sim": st.Dataset(InMemory(random_episodes([3]))),
        "real": st.Dataset(InMemory(other_robot([5]))),
    }
    dataset = blended(sources, DEFINE)
    assert dataset.episode_keys == ["sim/e0", "real/e0"]
    ((_, _, batch),) = collect(dataset, workers=2, shuffle=False)
    (expected,) = random_episodes([5], seed=1)
    assert set(batch) == {"observation", "action", "source_index"}
    np.testing.assert_allclose(batch["observation"][1], expected["observation"])
    np.testing.assert_allclose(batch["action"][1], expected["action"])
    assert batch["source_index"] == [[0, 0, 0, 0, 0], [1] * 5]


def test_a_source_augments_its_own_fields_before_they_are_defined():
    class Shifted(InMemory):
        def augment(self, episode, rng):
            episode["command"] += 100
            return episode

    dataset = blended({"real": st.Dataset(Shifted(other_robot([5])))}, {"command": "command[0:2]"})
    for cache_bytes in (0, 1 << 20):
        for _, _, batch in collect(dataset, workers=0, epochs=2, cache_bytes=cache_bytes):
            np.testing.assert_allclose(
                batch["command"][0], random_episodes([5], seed=1)[0]["action"] + 100, rtol=1e-6
            )


@pytest.mark.long
def test_sources_are_mixed_by_weight_with_a_loss_for_each(python, tmp_path):
    sim = write_npz(tmp_path / "sim", random_episodes([20] * 30))
    real = write_npz(tmp_path / "other", other_robot([20] * 5, bias=10))
    define = [f"{name}={text}" for name, text in DEFINE.items()]
    flags = ["--define", *define, "--mix", "sim=9", "real=1", "--epochs", 20, "--memory", "none"]
    flags += ["--learning-rate", 0.01]
    run = tmp_path / "run"
    done = python.run_command(
        "fit", "--episodes-dir", sim, "--episodes-dir", f"real={real}", "--run-dir", run, *flags
    )
    assert done.returncode == 0, done.stderr
    episodes = read_csv(run / "episodes.csv")
    assert {row["episode"].split("/")[0] for row in episodes if row["split"] == "val"} == {"sim", "real"}
    trained = {
        label: sum(int(row["steps_trained"]) for row in episodes if row["episode"].startswith(label))
        for label in ("sim", "real")
    }
    assert trained["sim"] / trained["real"] == pytest.approx(9, rel=0.02)
    assert "90% from sim, 10% from real" in done.stdout
    last = {name: float(value) for name, value in read_csv(run / "history.csv")[-1].items()}
    assert last["val_loss/real"] > 5 * last["val_loss/sim"]  # its labels contradict the majority's
    assert last["val_loss"] == pytest.approx((3 * last["val_loss/sim"] + last["val_loss/real"]) / 4, rel=1e-4)
    both = json.loads(python.run_command("evaluate", run, "--json").stdout)
    assert both["total"]["loss/real"] == pytest.approx(last["val_loss/real"], rel=1e-4)
    alone = json.loads(python.run_command("evaluate", "--episodes-dir", f"real={real}", run, "--json").stdout)
    assert (alone["split"], alone["total"]["steps"]) == ("val", 20)
    assert alone["total"]["loss/real"] == pytest.approx(last["val_loss/real"], rel=1e-4)


def test_without_weights_every_episode_comes_once_an_epoch_and_the_source_can_be_an_input(fit):
    sources = {"sim": InMemory(random_episodes([10] * 8)), "real": InMemory(other_robot([10] * 4, bias=10))}
    inputs = ["observation", "source_index"]
    trainer = fit(
        sources,
        define=DEFINE,
        inputs=inputs,
        ids="source_index",
        val_fraction=0,
        epochs=300,
        memory="none",
        learning_rate=0.02,
    )
    assert {row["steps_trained"] for row in read_csv(trainer.run_dir / "episodes.csv")} == {"3000"}
    policy = st.load_policy(trainer.run_dir)
    sim, real = (policy({"observation": np.zeros(3), "source_index": index})["action"] for index in (0, 1))
    np.testing.assert_allclose(real - sim, 10, atol=1.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"inputs": "observation"}, r"do not agree on field 'observation'.*absent in real.*--define"),
        ({"define": {"rael:action": "command"}}, "Did you mean real"),
        ({"define": {"action": "command"}}, "in source sim: unknown field 'command'"),
        ({"define": {**DEFINE, "real:action": "command[7:9]"}}, "selects nothing"),
        ({"define": DEFINE, "mix": {"sim": 1}}, "has none for real"),
        ({"define": DEFINE, "mix": {"sim": 1, "real": 0}}, "above 0"),
    ],
)
def test_sources_that_do_not_agree_are_rejected(fit, settings, message):
    with pytest.raises(st.StreamtrainError, match=message):
        fit({"sim": InMemory(random_episodes([3, 3])), "real": InMemory(other_robot([3, 3]))}, **settings)


def test_two_folders_of_one_name_need_labels(tmp_path):
    paths = [write_npz(tmp_path / parent / "demos", random_episodes([3])) for parent in "ab"]
    with pytest.raises(st.StreamtrainError, match="LABEL="):
        st.Trainer(paths)


@pytest.mark.long
def test_idle_starts_are_trimmed_from_training_and_from_the_statistics(fit):
    episodes = random_episodes([20] * 4)
    for episode in episodes:
        episode |= {
            name: np.concatenate([np.zeros((30, rows.shape[1]), np.float32), rows])
            for name, rows in episode.items()
        }
    trainer = fit(episodes, trim_idle=True, window=8, val_fraction=0, memory="none", twin=False)
    assert {(row["steps"], row["steps_trained"]) for row in read_csv(trainer.run_dir / "episodes.csv")} == {
        ("20", "20")
    }
    moving = np.concatenate([episode["action"][30:] for episode in episodes])
    np.testing.assert_allclose(
        trainer.model.get_layer("action_units").mean.numpy(), moving.mean(axis=0), rtol=1e-5
    )


def test_an_epoch_can_be_a_number_of_updates(fit, capsys):
    settings = {"batch_size": 3, "window": 4, "stride": 2, "memory": "none", "twin": False}
    trainer = fit(random_episodes([12] * 10), epoch_updates=4, epochs=5, **settings)
    assert [row["update"] for row in trainer.history] == [4, 8, 12, 16, 20]
    assert all("val_loss" in row for row in trainer.history)
    assert "1 full pass(es) and part of another, as asked" in capsys.readouterr().out


def test_quick_mode_reads_only_a_few_episodes(fit):
    class Watched(InMemory):
        def load(self, key):
            loaded.add(key)
            return super().load(key)

    loaded = set()
    trainer = fit(Watched(random_episodes([10] * 200)), quick=True, updates=100_000, memory="none")
    assert trainer.history[-1]["update"] == 10
    assert len(loaded) <= 7
    assert trainer.twin is not None


@pytest.mark.long
def test_a_mixed_run_continues_with_more_sources_or_with_one(fit, tmp_path):
    sim, more = (write_npz(tmp_path / name, random_episodes([5] * 4)) for name in ("sim.v1", "sim.v2"))
    real = write_npz(tmp_path / "real", other_robot([5] * 4))
    run = fit((sim, real), define=DEFINE, updates=3, batch_size=3, window=2, memory="none").run_dir
    assert fit(more, init_from=run).twin is not None
    with pytest.warns(UserWarning, match="resuming with changes"):
        again = st.Trainer([sim, real, more], run_dir=run, resume=True, allow_changes=True, updates=12)
        again.fit()
    assert "loss/sim.v2" in again.history[-1]


KEYWORDS = """
from tests.episodes import Counting

class Mine(Counting):
    def __init__(self, lengths, gain=1.0, flip=True, camera="left", serial: str | None = None, **more):
        super().__init__(lengths)
        self.given = gain, flip, camera, serial, more
"""


def test_options_reach_a_custom_loader_as_the_values_that_it_takes(tmp_path):
    (tmp_path / "mine.py").write_text(KEYWORDS)
    options = ["lengths=[2,3]", "gain=2.5", "flip=false", "camera=0", "serial=1.10", "end_flags=none"]
    settings = Settings.from_values(
        {"loader": f"{tmp_path}/mine.py:Mine", "format_options": options, "workers": 0}
    )
    dataset = open_source(settings)
    assert len(dataset) == 2 and dataset.loader.given == (2.5, False, "0", "1.10", {"end_flags": "none"})
