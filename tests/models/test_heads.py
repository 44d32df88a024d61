import keras
import numpy as np
import pytest

import streamtrain as st
from streamtrain.models.twin.model import Twin
from streamtrain.models.twin.policy import TwinPolicy
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.storage.tables import read_csv
from tests.episodes import InMemory, fit_briefly, play, random_episodes

SAMPLING = ["mixture", "flow"]
TINY_FLOW = {"flow_units": 8, "flow_blocks": 1, "flow_steps": 2}
EPISODES = random_episodes([11, 9])


def trained(tmp_path_factory, episodes, heads, **settings):
    """A finished Trainer with one output for each head, named after it, that predicts `action`."""
    outputs, folder = [f"{head}=action:{head}" for head in heads], tmp_path_factory.mktemp("run")
    return fit_briefly(episodes, run_dir=folder, outputs=outputs, **{"memory": "none"} | settings)


def two_modes(count=40, length=50):
    """The label is the observation plus 10, or three times in four minus 10."""
    rng = np.random.default_rng(0)
    observations = rng.uniform(-1, 1, (count, length, 1)).astype(np.float32)
    actions = observations + rng.choice([10, -10], observations.shape, p=[0.25, 0.75]).astype(np.float32)
    return [{"observation": x, "action": y} for x, y in zip(observations, actions, strict=True)]


def policy_for_two_modes(tmp_path_factory, heads, updates):
    settings = {"units": 32, "batch_size": 8, "learning_rate": 0.005, "schedule": "cosine"}
    settings |= {"updates": updates, "epoch_updates": updates, "flow_units": 64, "flow_blocks": 1}
    return TwinPolicy(trained(tmp_path_factory, two_modes(), heads, **settings).twin)


def draws(policy, head):
    policy.reset(seed=0)
    return play(policy, {"observation": np.full((400, 1), 0.5)}, head).ravel()


@pytest.fixture(scope="module")
def bimodal(tmp_path_factory):
    return policy_for_two_modes(tmp_path_factory, SAMPLING, 1000)


@pytest.mark.parametrize("head", SAMPLING)
@pytest.mark.long
def test_sampling_heads_recover_both_modes(bimodal, head):
    actions = draws(bimodal, head)
    assert np.mean(np.abs(actions - 10.5) < 1.5) == pytest.approx(0.25, abs=0.09)
    assert np.mean(np.abs(actions + 9.5) < 1.5) == pytest.approx(0.75, abs=0.09)
    assert np.mean(np.abs(actions + 4.5) < 2) < 0.03


def test_mse_gives_the_mean_of_the_modes(tmp_path_factory):
    np.testing.assert_allclose(
        draws(policy_for_two_modes(tmp_path_factory, ["mse"], 150), "mse"), -4.5, atol=1
    )


@pytest.fixture(scope="module")
def sampling_run(tmp_path_factory):
    return trained(
        tmp_path_factory, EPISODES, SAMPLING, chunk=4, execute=2, val_fraction=0, **TINY_FLOW
    ).run_dir


@pytest.mark.long
def test_sampling_can_be_seeded_and_survives_storage(sampling_run):
    policy, from_checkpoint = (st.load_policy(sampling_run, checkpoint=it, seed=3) for it in (None, "last"))
    twin, episode = keras.saving.load_model(sampling_run / "twin.keras"), EPISODES[0]
    for head in SAMPLING:
        first, second = play(policy, episode, head), play(policy, episode, head)
        assert first.shape == (11, 2)
        assert not np.array_equal(first, second)
        policy.reset(seed=3)
        for other in (policy, from_checkpoint):
            np.testing.assert_array_equal(play(other, episode, head), first)
            other.reset(seed=3)
        assert twin({"observation": episode["observation"][None, :1]})[head].shape == (1, 1, 2)


@pytest.mark.long
def test_a_flow_that_starts_from_another_run_reaches_the_new_labels(fit, sampling_run):
    moved = [{**episode, "action": episode["action"] + 100} for episode in EPISODES]
    assert play(st.load_policy(fit(moved, init_from=sampling_run).run_dir), moved[0], "flow").min() > 90


@pytest.fixture(scope="module")
def chunked(tmp_path_factory):
    return trained(tmp_path_factory, EPISODES, ["mse", "l1"], chunk=4, execute=3, memory="lstm")


def chunks_of(trainer, head):
    return trainer.model({"observation": EPISODES[0]["observation"][None]})[head].numpy()[0]


def executing(trainer, execute=None, ensemble=None):
    return TwinPolicy(Twin(trainer.model, trainer.twin.signature.executing(execute, ensemble)))


@pytest.mark.parametrize(("head", "execute"), [("mse", None), ("l1", 3), ("mse", 1)])
def test_a_chunk_is_executed_for_k_steps(chunked, head, execute):
    chunks, every = chunks_of(chunked, head), execute or 4
    expected = [chunks[step - step % every, step % every] for step in range(11)]
    policy = st.load_policy(chunked.run_dir) if execute == 3 else executing(chunked, execute)
    play(policy, EPISODES[1], head)
    np.testing.assert_allclose(play(policy, EPISODES[0], head), expected, atol=1e-5)


@pytest.mark.parametrize("decay", [0, 0.5])
def test_temporal_ensembling_favours_the_oldest_prediction(chunked, decay):
    chunks, actions = chunks_of(chunked, "mse"), play(executing(chunked, ensemble=decay), EPISODES[0], "mse")
    weights, for_step_4 = np.exp(-decay * np.arange(4)), chunks[[1, 2, 3, 4], [3, 2, 1, 0]]
    np.testing.assert_allclose(actions[0], chunks[0, 0], atol=1e-5)
    np.testing.assert_allclose(actions[4], weights @ for_step_4 / weights.sum(), atol=1e-5)


def test_relative_labels_are_undone_far_outside_the_training_data(fit):
    rng, offsets, move = np.random.default_rng(0), {"small": 0.0, "large": 5e6}, np.array([0.25, -0.5])
    episodes = [
        {name: np.tile(it + rng.normal(size=3), (12, 1)) for name, it in offsets.items()} for _ in range(4)
    ]
    episodes = [it | {f"to_{name}": walk[:, :2] + move for name, walk in it.items()} for it in episodes]
    origins = {f"to_{name}": f"{name}[0:2]" for name in offsets}
    run = fit(
        episodes, inputs=list(offsets), outputs=list(origins), relative_to=origins, chunk=3, memory="none"
    ).run_dir
    far = {name: it + 1000 + np.arange(6.0)[:, None] * np.full(3, 0.01) for name, it in offsets.items()}
    policy = st.load_policy(run)
    for name, walk in far.items():
        planned_from = walk[[0, 0, 0, 3, 3, 3], :2]
        np.testing.assert_allclose(play(policy, far, f"to_{name}"), planned_from + move, rtol=0, atol=1e-4)


def test_a_discrete_output_beside_a_chunk_is_decided_at_each_step(fit):
    episodes = [
        {**episode, "grip": episode["observation"][:, 0] > 0} for episode in random_episodes([30] * 8)
    ]
    settings = {
        "memory": "none",
        "updates": 150,
        "epoch_updates": 150,
        "learning_rate": 0.03,
        "val_fraction": 0,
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
    trainer = fit(
        episodes, memory="none", ema=0.6, updates=30, epoch_updates=15, learning_rate=0.05, callbacks=[trail]
    )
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
        fit(sources, run_dir=tmp_path / name, updates=updates, twin=False, **settings, **TINY_FLOW, **more)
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
    trainer = fit(
        random_episodes([10] * 5),
        memory="none",
        twin=False,
        ema=0.9,
        epochs=6,
        learning_rate=0.1,
        callbacks=[stopping],
    )
    total = read_csv(trainer.run_dir / "evaluation.csv")[-1]
    assert float(total["loss"]) == pytest.approx(min(row["val_loss"] for row in trainer.history), rel=1e-5)
