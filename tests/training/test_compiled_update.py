"""The update that XLA compiles, the fused Adam, and losses that are read only now and then."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import streamtrain as st
from streamtrain.planning import plan
from streamtrain.training import step
from streamtrain.training.optimization import apply_gradients
from tests.episodes import InMemory, random_episodes
from tests.training.test_resume import outcome, resume

EPISODES = random_episodes([9, 14, 3, 11])
WINDOWS = {"memory": "none", "window": 2, "history": 2, "batch_size": 8, "val_fraction": 0, "twin": False}


@pytest.fixture
def compiled(monkeypatch):
    """Lets tiny data be compiled, and lists for each training step whether it was."""
    found, original = [], step._compiled

    def noting(*arguments, **options):
        found.extend(options.values())
        return original(*arguments, **options)

    monkeypatch.setattr(plan, "_LEAST_STEPS_TO_COMPILE_ALL", 0)
    monkeypatch.setattr(step, "_compiled", noting)
    return found


def test_compiling_changes_no_result_with_padding_missing_labels_and_short_batches(fit, compiled):
    episodes = [it | {"grip": it["action"][:, 0] > 1} for it in EPISODES]
    settings = WINDOWS | {"outputs": ["action", "grip"], "chunk": 3, "epochs": 2, "optimizer": "sgd"}
    fast, plain = (fit(episodes, compile=on, **settings) for on in (True, False))
    assert compiled == [True, False]
    for ours, theirs in zip(fast.history, plain.history, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)
    for ours, theirs in zip(fast.model.get_weights(), plain.model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.long
def test_a_compiled_run_with_random_layers_resumes_exactly(fit, compiled):
    settings = WINDOWS | {"outputs": ["action:flow"], "flow_units": 8, "flow_blocks": 1, "dropout": 0.1}
    whole, stopped = (fit(EPISODES, epochs=count, ema=0.9, **settings).run_dir for count in (3, 1))
    resume(stopped, InMemory(EPISODES), epochs=3)
    assert compiled == [True] * 3 and outcome(stopped) == outcome(whole)


@pytest.mark.parametrize("kind", [keras.optimizers.Adam, keras.optimizers.AdamW])
def test_the_fused_adam_matches_that_of_keras(kind):
    gradients, results = np.random.default_rng(0).normal(size=(20, 5)).astype("f"), []
    for apply in (apply_gradients, kind.apply):
        optimizer, weight = kind(0.1, weight_decay=0.05), keras.Variable(np.ones(5, "f"))
        optimizer.build([weight])
        for gradient in gradients:
            apply(optimizer, [tf.constant(gradient)], [weight])
        results.append(np.hstack([it.numpy() for it in (weight, *optimizer.variables)]))
    np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-6)


def test_a_loss_that_is_not_finite_names_its_own_update_and_is_never_saved(fit, tmp_path):
    class Exploding(InMemory):
        def augment(self, episode, rng):
            return episode | {"action": episode["action"] * (1e30 if len(episode["action"]) == 3 else 1)}

    settings = {"memory": "none", "batch_size": 1, "val_fraction": 0, "twin": False, "epochs": 2}
    messages = []
    for callbacks in ([], [keras.callbacks.Callback()]):  # with a callback, each loss is read at once
        with pytest.raises(st.StreamtrainError, match=r"not finite at update \d .* e2") as caught:
            fit(Exploding(EPISODES), callbacks=callbacks, **settings)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    for path in tmp_path.rglob("*.npz"):
        assert all(np.isfinite(it).all() for it in np.load(path).values() if it.dtype.kind == "f")
