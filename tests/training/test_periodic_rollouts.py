import json
import os
import signal
from html.parser import HTMLParser

import av
import keras
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import streamtrain as st
from streamtrain.storage.tables import read_csv
from tests.envs.toy_envs import Line, demos
from tests.episodes import InMemory

LEARNING = {"memory": "none", "units": 16, "dense": 16, "learning_rate": 0.02, "rollout_episodes": 10}


def rollouts(run):
    return read_csv(run / "rollouts.csv")


def record(run):
    return json.loads((run / "run.json").read_text())


def test_rollouts_come_first_last_and_at_chosen_points(fit):
    envs = {"line": Line, "other": Line}
    run = fit(demos(), env=envs, updates=10, rollout_every=4, rollout_at=[3], **LEARNING).run_dir
    assert [(row["update"], row["env"]) for row in rollouts(run)] == [
        (str(u), env) for u in (0, 3, 4, 8, 10) for env in envs
    ]
    default = fit(demos(), env=Line, epochs=5, epoch_updates=2, **LEARNING).run_dir
    assert [int(row["update"]) for row in rollouts(default)] == [0, 2, 4, 6, 8, 10]


def test_loss_and_success_peak_at_different_times_and_all_three_checkpoints_are_kept(fit):
    """The demos move away from the goal and the model starts as a good policy, so lower loss is worse."""
    model = keras.Sequential(
        [keras.Input((None, 1)), keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(-1))]
    )
    fleeing = [{**episode, "action": episode["observation"]} for episode in demos()]

    class RuinWeights(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 29:
                self.model.weights[0].assign([[9.0]])

    settings = {
        "learning_rate": 0.05,
        "epochs": 30,
        "epoch_updates": 2,
        "keep_checkpoints": 1,
        "rollout_episodes": 10,
        "rollout_seed": 0,
    }
    run = fit(fleeing, model, env=Line, callbacks=[RuinWeights()], **settings).run_dir
    best = record(run)["best"]
    assert best["success"] == {"update": 0, "value": 0.8}
    assert 0 < best["loss"]["update"] < 60
    rates = {
        which: st.rollout(run, Line, checkpoint=which, episodes=10, seed=0, workers=0)["success_rate"]
        for which in ("best-success", "best", "last")
    }
    assert rates == {"best-success": 0.8, "best": 0, "last": 0}
    assert best["return"] == {"update": 60, "value": -8}  # all are equal, so the last is kept
    kept, last = (st.load_policy(run, checkpoint=which) for which in ("best-return", "last"))
    assert kept({"observation": [3.0]})["action"] == last({"observation": [3.0]})["action"]


def test_training_stops_early_when_success_no_longer_rises(fit):
    run = fit(
        demos(), env=Line, updates=5000, rollout_every=40, patience=2, patience_on="success", **LEARNING
    ).run_dir
    rates = [float(row["success_rate"]) for row in rollouts(run)]
    assert max(rates) >= 0.7
    assert len(rates) == rates.index(max(rates)) + 3
    assert (record(run)["status"], record(run)["counters"]["update"]) == ("finished", 40 * (len(rates) - 1))


def test_training_stops_early_when_the_validation_loss_no_longer_falls(fit):
    trainer = fit(demos(), epochs=500, patience=3, learning_rate=0.3, memory="none", twin=False)
    losses = [row["val_loss"] for row in trainer.history]
    assert len(losses) == losses.index(min(losses)) + 4 < 500


def test_a_signal_during_rollouts_neither_loses_nor_repeats_results(fit, tmp_path):
    class Interrupted(Line):
        def reset(self, **options):
            resets.append(1)
            if len(resets) == 25:
                os.kill(os.getpid(), signal.SIGINT)
            return super().reset(**options)

    resets, settings = [], {"updates": 9, "rollout_every": 3, "ema": 0.9, **LEARNING}
    whole = fit(demos(), env={"line": Line}, **settings).run_dir
    with pytest.raises(KeyboardInterrupt):
        fit(demos(), env={"line": Interrupted}, run_dir=tmp_path / "parts", **settings)
    assert record(tmp_path / "parts")["counters"]["update"] == 6
    parts = fit(demos(), env={"line": Line}, run_dir=tmp_path / "parts", resume=True, **settings).run_dir
    for name in ("rollouts.csv", "history.csv"):
        assert (parts / name).read_text() == (whole / name).read_text()
    assert record(parts)["best"] == record(whole)["best"]
    events = EventAccumulator(str(parts / "tensorboard")).Reload()
    history = read_csv(parts / "history.csv")
    for tag, name, rows in (
        ("held out/loss", "val_loss", history),
        ("rollouts/line/mean_return", "mean_return", rollouts(parts)),
    ):
        assert [event.step for event in events.Scalars(tag)] == [int(row["update"]) for row in rows]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(
            [float(row[name]) for row in rows]
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPole-v1"}, "does not fit the policy"),
        ({"env": "Nowhere-v0"}, "Nowhere"),
        ({"env": Line, "twin": False}, "--twin none"),
        ({"rollout_every": 5}, "--rollout-every needs --env"),
        ({"patience": 2, "val_fraction": 0}, "no validation episodes"),
    ],
)
def test_rollouts_that_cannot_work_are_rejected_before_there_is_a_run(fit, tmp_path, settings, message):
    with pytest.raises(st.StreamtrainError, match=message):
        fit(demos(), run_dir=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.usefixtures("real_plots")
def test_the_report_is_self_contained_and_users_text_stays_text(fit, tmp_path):
    evil = "<script>alert(1)</script>$\\frac{$"
    loader = InMemory([{evil: episode["observation"], "action": episode["action"]} for episode in demos()])
    loader.episodes = {key + evil: episode for key, episode in loader.episodes.items()}
    settings = {"success": ["is_success", "&near=distance<1"], "videos": 1, "rollout_at": [1]}
    run = fit(loader, env={evil: Line}, run_dir=tmp_path / "<i>run", **settings, **LEARNING).run_dir
    page = Page((run / "report.html").read_text())
    assert not page.tags & {"script", "i", "b", "link"}
    assert page.text.count(evil) >= 3
    assert all(source.startswith("data:") for source in page.sources)
    assert sum(source.startswith("data:video/mp4") for source in page.sources) == 2
    for heading in (
        "Best checkpoints",
        "Rollouts during training",
        "validation",
        "Predictions and labels",
        "Settings",
    ):
        assert heading in page.text


class Backwards(Line):
    def step(self, action):
        return super().step(-action)


def test_each_environment_has_its_best_checkpoint_and_callbacks_see_the_results(fit):
    class Seeing(keras.callbacks.Callback):
        seen = ()

        def on_epoch_end(self, epoch, logs=None):
            self.seen += (logs,)

    envs, callback = {"line": Line, "backwards": Backwards}, Seeing()
    model = keras.Sequential([keras.Input((None, 1)), keras.layers.Dense(1, kernel_initializer="ones")])
    settings = {
        "epochs": 4,
        "epoch_updates": 10,
        "rollout_every": 20,
        "keep_checkpoints": 1,
        "learning_rate": 0.1,
    }
    run = fit(demos(), model, env=envs, callbacks=[callback], rollout_episodes=10, **settings).run_dir
    best = record(run)["best"]
    assert best["success@backwards"]["update"] == 0 < best["success"]["update"]
    for name, sign in (("backwards", 1), ("line", -1)):
        assert (
            sign * st.load_policy(run, checkpoint=f"best-success@{name}")({"observation": [3.0]})["action"]
            > 0
        )
    rates = {int(row["update"]): float(row["success_rate"]) for row in rollouts(run) if row["env"] == "line"}
    assert [it["rollout_success_rate"] for it in callback.seen] == [rates[at] for at in (0, 20, 20, 40)]
    assert callback.seen[0]["rollout_success_rate/backwards"] == 0.8
    seconds = [float(row["rollout_seconds"]) for row in read_csv(run / "usage.csv")]
    assert seconds[1] == seconds[2] <= seconds[3] > 0


def test_episodes_and_one_combined_video_are_saved(fit):
    settings = {"save_rollouts": True, "videos": 3, "combine_videos": True, "rollout_at": [0]}
    folder = fit(demos(), env=Line, updates=1, **LEARNING | settings).run_dir / "rollouts" / "update-1"
    assert len(st.open_dataset(folder / "episodes")) == 10
    (video,) = folder.glob("*.mp4")
    with av.open(str(video)) as file:
        shades = [round(frame.to_ndarray(format="rgb24").mean() / 20) for frame in file.decode(video=0)]
    assert shades == list(range(9)) * 3
