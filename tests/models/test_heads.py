import keras
import numpy as np
import pytest

import streamtrain as st
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.storage.tables import read_csv
from tests.episodes import InMemory, play, random_episodes

SMALL_FLOW = {"flow_units": 64, "flow_blocks": 2}


def two_modes(count=40, length=50):
    """The label is the observation plus 10, or three times in four minus 10."""
    rng = np.random.default_rng(0)
    observations = rng.uniform(-1, 1, (count, length, 1)).astype(np.float32)
    actions = observations + rng.choice([10, -10], observations.shape, p=[0.25, 0.75]).astype(np.float32)
    return [{"observation": x, "action": y} for x, y in zip(observations, actions, strict=True)]


def draws(fit, head):
    settings = {"memory": "none", "units": 32, "updates": 1000, "learning_rate": 0.005, "schedule": "cosine"}
    trainer = fit(
        two_modes(), outputs=f"action:{head}", batch_size=8, epoch_updates=500, **settings, **SMALL_FLOW
    )
    policy = st.load_policy(trainer.run_dir, seed=0)
    return play(policy, {"observation": np.full((400, 1), 0.5)}).ravel()


@pytest.mark.parametrize("head", ["mixture", "flow"])
@pytest.mark.long
def test_sampling_heads_recover_both_modes(fit, head):
    actions = draws(fit, head)
    assert np.mean(np.abs(actions - 10.5) < 1.5) == pytest.approx(0.25, abs=0.09)
    assert np.mean(np.abs(actions + 9.5) < 1.5) == pytest.approx(0.75, abs=0.09)
    assert np.mean(np.abs(actions + 4.5) < 2) < 0.03


def test_mse_gives_the_mean_of_the_modes(fit):
    np.testing.assert_allclose(draws(fit, "mse"), -4.5, atol=1)


@pytest.mark.parametrize("head", ["mixture", "flow"])
@pytest.mark.long
def test_sampling_can_be_seeded_and_survives_storage(fit, head):
    (episode,) = episodes = random_episodes([20])
    run = fit(episodes, outputs=f"action:{head}", chunk=4, execute=2, val_fraction=0, **SMALL_FLOW).run_dir
    policy = st.load_policy(run, seed=3)
    first, second = play(policy, episode), play(policy, episode)
    assert first.shape == (20, 2)
    assert not np.array_equal(first, second)
    policy.reset(seed=3)
    np.testing.assert_array_equal(play(policy, episode), first)
    np.testing.assert_array_equal(play(st.load_policy(run, checkpoint="last", seed=3), episode), first)
    twin = keras.saving.load_model(run / "twin.keras")
    assert twin({"observation": episode["observation"][None, :1]})["action"].shape == (1, 1, 2)


def chunks_of(trainer, episode):
    return trainer.model({"observation": episode["observation"][None]})["action"].numpy()[0]


@pytest.mark.parametrize(("head", "execute"), [("mse", None), ("l1", 3), ("mse", 1)])
def test_a_chunk_is_executed_for_k_steps(fit, head, execute):
    episodes = random_episodes([11, 9])
    trainer = fit(episodes, outputs=[f"action:{head}"], chunk=4, execute=execute)
    chunks, every = chunks_of(trainer, episodes[0]), execute or 4
    expected = [chunks[step - step % every, step % every] for step in range(11)]
    policy = st.load_policy(trainer.run_dir)
    play(policy, episodes[1])
    np.testing.assert_allclose(play(policy, episodes[0]), expected, atol=1e-5)


@pytest.mark.parametrize("decay", [0, 0.5])
def test_temporal_ensembling_favours_the_oldest_prediction(fit, decay):
    episodes = random_episodes([6, 6])
    trainer = fit(episodes, chunk=3, ensemble=decay)
    chunks, actions = chunks_of(trainer, episodes[0]), play(st.load_policy(trainer.run_dir), episodes[0])
    weights = np.exp(-decay * np.arange(3))
    np.testing.assert_allclose(actions[0], chunks[0, 0], atol=1e-5)
    np.testing.assert_allclose(
        actions[4], weights @ [chunks[2, 2], chunks[3, 1], chunks[4, 0]] / weights.sum(), atol=1e-5
    )


@pytest.mark.parametrize("offset", [0.0, 5e6])
def test_relative_labels_are_undone_far_outside_the_training_data(fit, offset):
    rng = np.random.default_rng(0)
    walks = [np.tile(offset + rng.normal(size=3), (12, 1)) for _ in range(4)]
    episodes = [{"observation": walk, "action": walk[:, :2] + [0.25, -0.5]} for walk in walks]
    run = fit(episodes, relative_to="action=observation[0:2]", chunk=3).run_dir
    far = offset + 1000 + np.arange(6.0)[:, None] * np.full(3, 0.01)
    actions = play(st.load_policy(run), {"observation": far})
    planned_from = far[[0, 0, 0, 3, 3, 3], :2]
    np.testing.assert_allclose(actions, planned_from + np.array([0.25, -0.5]), rtol=0, atol=1e-4)


def test_a_discrete_output_beside_a_chunk_is_decided_at_each_step(fit):
    episodes = [
        {**episode, "grip": episode["observation"][:, 0] > 0} for episode in random_episodes([30] * 8)
    ]
    settings = {
        "memory": "none",
        "updates": 300,
        "learning_rate": 0.02,
        "val_fraction": 0,
        "epoch_updates": 100,
    }
    run = fit(episodes, inputs="observation", outputs=["action", "grip"], chunk=8, **settings).run_dir
    assert np.mean(play(st.load_policy(run), episodes[0], "grip") == episodes[0]["grip"]) > 0.9


def test_a_plain_model_cannot_have_a_sampling_head(fit):
    model = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(2)])
    with pytest.raises(st.StreamtrainError, match="Blueprint"):
        fit(random_episodes([5, 5]), model, outputs="action:flow")


def test_the_average_of_the_weights_is_what_is_deployed(fit):
    class Trail(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.average = self.model.trainable_weights[0].numpy()

        def on_train_batch_end(self, batch, logs=None):
            updates = int(self.model.optimizer.iterations)
            self.latest = self.model.trainable_weights[0].numpy()
            self.average += (self.latest - self.average) * (1 - min(0.6, (1 + updates) / (10 + updates)))

    trail, episodes = Trail(), random_episodes([10] * 5)
    trainer = fit(episodes, ema=0.6, updates=30, learning_rate=0.05, callbacks=[trail])
    np.testing.assert_allclose(trainer.model.trainable_weights[0].numpy(), trail.average, atol=1e-5)
    assert np.abs(trail.average - trail.latest).max() > 1e-3
    final, last = (
        play(st.load_policy(trainer.run_dir, checkpoint=which), episodes[0]) for which in (None, "last")
    )
    np.testing.assert_array_equal(final, last)
    total = read_csv(trainer.run_dir / "evaluation.csv")[-1]
    assert float(total["loss"]) == pytest.approx(trainer.history[-1]["val_loss"], rel=1e-5)


@pytest.mark.long
def test_a_run_with_noise_goals_mixing_and_an_average_resumes_exactly(fit, tmp_path):
    def train(name, updates, **more):
        sources = {"a": InMemory(random_episodes([15] * 4)), "b": InMemory(random_episodes([9] * 3, seed=1))}
        settings = {
            "outputs": "action:flow",
            "chunk": 3,
            "ema": 0.9,
            "goal": "observation",
            "goal_frame": "later",
        }
        settings |= {"mix": {"a": 1, "b": 2}, "window": 4, "stride": 2, "burn_in": 2, "epoch_updates": 3}
        fit(sources, run_dir=tmp_path / name, updates=updates, **settings, **SMALL_FLOW, **more)
        return Checkpoints(RunFolder.open(tmp_path / name)).load().arrays

    whole = train("whole", 12)
    train("parts", 5)
    parts = train("parts", 12, resume=True, workers=2)
    for owner in ("weights", "average", "seeds"):
        assert whole[owner]
        np.testing.assert_equal(parts[owner], whole[owner])
    assert (tmp_path / "parts/history.csv").read_text() == (tmp_path / "whole/history.csv").read_text()


def test_callbacks_keep_the_weights_whose_loss_they_saw(fit):
    stopping = keras.callbacks.EarlyStopping(restore_best_weights=True, patience=9)
    trainer = fit(random_episodes([10] * 5), ema=0.9, epochs=6, learning_rate=0.1, callbacks=[stopping])
    total = read_csv(trainer.run_dir / "evaluation.csv")[-1]
    assert float(total["loss"]) == pytest.approx(min(row["val_loss"] for row in trainer.history), rel=1e-5)


@pytest.mark.long
def test_a_flow_that_starts_from_another_run_reaches_the_new_labels(fit):
    episodes = random_episodes([20, 20])
    first = fit(episodes, outputs="action:flow", flow_units=8, flow_blocks=1, flow_steps=1).run_dir
    moved = [{**episode, "action": episode["action"] + 100} for episode in episodes]
    assert play(st.load_policy(fit(moved, init_from=first).run_dir), moved[0]).min() > 90
