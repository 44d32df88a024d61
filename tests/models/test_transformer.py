import keras
import numpy as np
import pytest

import streamtrain as st
from streamtrain.models import TransformerBlock
from streamtrain.models.twin.policy import TwinPolicy
from tests.algorithms.toy_envs import Aim
from tests.episodes import InMemory, play, random_episodes

EPISODES = random_episodes([12, 9, 30, 7])
SETTINGS = {"memory": "transformer", "context": 5, "layers": 2}


def model_with(*stack):
    x = inputs = keras.Input((None, 3), name="observation")
    for layer in stack:
        x = layer(x)
    return keras.Model(inputs, {"action": x})


def plain_attention(block, rows):
    """The block's result for one episode, a step and a head at a time."""
    x = np.asarray(block.entry(rows))
    query, key, value = np.split(np.asarray(block.mixing(block.norms[0](x))), 3, axis=1)
    attended, width = np.zeros_like(x), block.units // block.heads
    for step, head in np.ndindex(len(x), block.heads):
        own, seen = (
            slice(head * width, (head + 1) * width),
            np.arange(max(0, step - block.context + 1), step + 1),
        )
        weights = np.exp(
            key[seen, own] @ query[step, own] / width**0.5 + 4 * block.bias.numpy()[step - seen, head]
        )
        attended[step, own] = weights @ value[seen, own] / weights.sum()
    x = x + block.merging(attended)
    return x + block.narrowing(block.widening(block.norms[1](x)))


@pytest.mark.parametrize("steps", [1, 4, 5, 6, 10, 11, 23])
def test_each_step_attends_to_its_context_and_to_nothing_else(steps):
    model = model_with(block := TransformerBlock(8, 5, heads=2))
    rows = np.random.default_rng(0).normal(size=(2, steps, 3)).astype(np.float32)
    np.testing.assert_allclose(model(rows)["action"], [plain_attention(block, it) for it in rows], atol=1e-5)


def test_the_twin_matches_on_long_episodes_with_a_state_of_fixed_size():
    model = model_with(TransformerBlock(8, 16), TransformerBlock(8, 7), keras.layers.Dense(2))
    policy = TwinPolicy(st.stateful_twin(model))
    shapes = [tuple(part.shape) for part in policy._state]
    for episode in random_episodes([200, 3]):
        np.testing.assert_allclose(
            play(policy, episode), model(episode["observation"][None])["action"][0], atol=1e-5
        )
        assert [tuple(part.shape) for part in policy._state] == shapes


def test_attention_that_sees_the_future_is_rejected_by_name():
    attention = keras.layers.MultiHeadAttention(2, 4, name="peeking")
    with pytest.raises(st.StreamtrainError, match="layer 'peeking'"):
        st.stateful_twin(model_with(TransformerBlock(8, 4), lambda x: attention(x, x)))


@pytest.mark.parametrize(
    ("arguments", "message"), [((6, 4), "multiple of the 4 heads"), ((8, 1), "`context`")]
)
def test_bad_arguments(arguments, message):
    with pytest.raises(st.StreamtrainError, match=message):
        TransformerBlock(*arguments)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["litert", "onnx"])
def test_every_head_trains_on_windows_of_chunks_and_exports(fit, tmp_path, kind):
    episodes = [
        it | {"grip": it["action"][:, 0] > 1, "mode": (it["action"][:, 1] > 1) * 2} for it in EPISODES
    ]
    heads = {"litert": ("mse", "flow"), "onnx": ("mixture", "denoiser")}[kind]
    outputs = [*(f"{head}=action:{head}" for head in heads), "grip", "mode"]
    small = {"flow_units": 8, "flow_blocks": 1, "flow_steps": 2}
    trainer = fit(
        episodes,
        inputs=["observation"],
        outputs=outputs,
        chunk=4,
        execute=2,
        window=6,
        burn_in=8,
        **small | SETTINGS,
    )
    described = st.export(trainer.run_dir, kind, tmp_path / kind, dataset=InMemory(episodes))
    assert described["remembers"] and [part["shape"] for part in described["state"]].count([4, 4, 2]) == 4


@pytest.mark.long
def test_padding_and_windows_with_a_full_burn_in_do_not_change_the_loss(fit):
    frozen = {"learning_rate": 1e-30, "val_fraction": 0.5, **SETTINGS}
    losses = [
        fit(EPISODES, **frozen, **batches).history[-1]["val_loss"]
        for batches in ({"batch_size": 1}, {"batch_size": 4}, {"window": 3, "burn_in": 8})
    ]
    np.testing.assert_allclose(losses, losses[0], rtol=1e-5)


@pytest.mark.long
def test_a_resumed_run_is_exact(fit, tmp_path):
    settings = {"dropout": 0.1, "batch_size": 2, "precision": "bfloat16", **SETTINGS}
    whole = fit(EPISODES, updates=6, **settings)
    fit(EPISODES, updates=3, run_dir=tmp_path / "split", workers=2, **settings)
    resumed = fit(EPISODES, updates=6, run_dir=tmp_path / "split", resume=True, **settings)
    np.testing.assert_equal(resumed.model.get_weights(), whole.model.get_weights())


def test_it_learns_a_cue_from_long_ago_and_warns_of_windows_that_hide_it(fit):
    episodes = []
    for number in range(16):
        observation = np.zeros((30, 2), np.float32)
        observation[0, 0], observation[-1, 1] = number % 2 * 2 - 1, 1
        episodes.append(
            {"observation": observation, "action": (observation[:, 1] * (1 + number % 2)).astype(int)}
        )
    settings = {"memory": "transformer", "context": 32, "units": 16, "dense": 16}
    policy = st.load_policy(fit(episodes, updates=150, learning_rate=0.01, **settings).run_dir)
    assert [play(policy, it)[-1] for it in episodes[:2]] == [1, 2]
    with pytest.warns(UserWarning, match="attends to 32 steps, but is trained on at most 10"):
        fit(episodes, window=10, **settings)


@pytest.mark.long
def test_ppo_takes_it(tmp_path):
    run = st.ppo(
        Aim,
        steps=60,
        run_dir=tmp_path / "run",
        workers=0,
        rollout_episodes=1,
        units=8,
        quiet=True,
        **SETTINGS,
    )
    assert st.load_policy(run).signature.remembers
