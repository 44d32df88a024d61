import keras
import numpy as np
import pytest

import streamtrain as st
from streamtrain.models.layers.augmentation import Augment
from streamtrain.models.layers.language import SentenceNoise
from tests.episodes import play, random_episodes


def layer_output(model, name, **inputs):
    return keras.Model(model.input, model.get_layer(name).output)(inputs).numpy()


def test_each_field_has_its_own_normalisation(fit):
    rng = np.random.default_rng(0)
    episode = {
        name: rng.normal(50, 20, (40, 2)).astype(np.float32) for name in ("obs_a", "obs_b", "obs_c", "action")
    }
    model = fit(
        [episode],
        normalize={"obs_*": "minmax", "obs_c": "none", "obs_a": "standard", "action": "minmax"},
        val_fraction=0,
        memory="none",
        twin=False,
    ).model
    given = {name: rows[None] for name, rows in episode.items() if name != "action"}
    a, b, c = (layer_output(model, f"{name}_normalize", **given)[0] for name in given)
    np.testing.assert_allclose([a.mean(0), a.std(0)], [[0, 0], [1, 1]], atol=1e-5)
    np.testing.assert_allclose([b.min(0), b.max(0)], [[-1, -1], [1, 1]], atol=1e-5)
    np.testing.assert_array_equal(c, episode["obs_c"])
    np.testing.assert_allclose(
        model.get_layer("action_units").unit, np.ptp(episode["action"], axis=0) / 2, rtol=1e-5
    )


def test_ids_are_learned_as_categories_and_unseen_ones_are_harmless(fit):
    rng = np.random.default_rng(0)
    table = rng.integers(4, size=30)
    grids = rng.integers(30, size=(10, 60, 2, 2))
    episodes = [{"observation": grid - 1, "action": table[grid[:, 1, 0]]} for grid in grids]
    settings = {
        "memory": "none",
        "units": 32,
        "dense": 32,
        "updates": 200,
        "learning_rate": 0.02,
        "epoch_updates": 200,
    }
    trainer = fit(episodes, ids="observation", **settings)
    assert trainer.history[-1]["val_action_accuracy"] > 0.9
    assert st.load_policy(trainer.run_dir)({"observation": np.full((2, 2), 999)})["action"] in range(4)


def test_fractions_are_not_ids(fit):
    with pytest.raises(st.StreamtrainError, match="whole numbers"):
        fit(random_episodes([5, 5]), ids="observation")


def test_a_goal_conditioned_policy_heads_for_the_goal(fit):
    rng = np.random.default_rng(0)
    ends = rng.uniform(-1, 1, (60, 2, 2)).astype(np.float32)
    episodes = [{"observation": np.linspace(a, b, 8), "action": b - np.linspace(a, b, 8)} for a, b in ends]
    settings = {
        "memory": "none",
        "units": 32,
        "dense": 32,
        "updates": 300,
        "learning_rate": 0.01,
        "epoch_updates": 300,
    }
    policy = st.load_policy(fit(episodes, goal="observation", window=4, **settings).run_dir)
    action = policy({"observation": [0, 0], "goal/observation": [0.5, -0.5]})["action"]
    np.testing.assert_allclose(action, [0.5, -0.5], atol=0.15)


def coordinate_images(rows=16, steps=3):
    """Every frame is the same, and its first two channels say where each pixel is."""
    frame = np.stack([*np.mgrid[:20, :20] * 5.0 + 60, np.full((20, 20), 100.0)], axis=-1)
    return np.broadcast_to(frame, (rows, steps, 20, 20, 3)).astype(np.float32)


@pytest.mark.parametrize(("size", "shift", "jitter"), [(20, 3, 0), (14, 0, 0), (20, 0, 0.3)])
def test_augmentation_differs_between_windows_but_not_within_one(size, shift, jitter):
    frames, layer = coordinate_images(), Augment((size, size), shift, jitter, [True, False])
    colour, depth = (part.numpy() for part in layer([frames, frames[..., :1]], training=True))
    assert colour.shape == (16, 3, size, size, 3)
    assert (colour == colour[:, :1]).all()
    assert len({row.tobytes() for row in colour}) > 8
    np.testing.assert_array_equal(depth, frames[..., :1] if jitter else colour[..., :1])
    if shift:
        assert np.abs(colour - frames).max() == 5 * shift
    margin = (20 - size) // 2
    np.testing.assert_array_equal(
        layer([frames, frames[..., :1]])[0], frames[:, :, margin : 20 - margin, margin : 20 - margin]
    )


def camera_episodes(count=3, length=6):
    rng = np.random.default_rng(0)
    return [
        {
            "front_rgb": rng.integers(256, size=(length, 24, 24, 3), dtype=np.uint8),
            "front_depth": rng.random((length, 24, 24), np.float32),
            "action": rng.normal(size=(length, 2)),
        }
        for _ in range(count)
    ]


def test_augmentation_is_for_training_only(fit):
    episodes = camera_episodes()
    trainer = fit(episodes, shift=2, crop=0.8, jitter=0.2, goal="front_rgb", memory="none")
    episode = episodes[0] | {"goal/front_rgb": episodes[1]["front_rgb"]}
    policy = st.load_policy(trainer.run_dir)
    np.testing.assert_array_equal(play(policy, episode), play(policy, episode))
    given = {name.replace("/", "_"): rows[None] for name, rows in episode.items() if name != "action"}
    first, second = (trainer.model(given, training=True)["action"] for _ in range(2))
    assert not np.array_equal(first, second)


def test_augmentation_that_a_model_would_ignore_is_rejected(fit):
    def model():
        frames = keras.Input((None, 24, 24, 3), name="front_rgb")
        return keras.Model(frames, keras.layers.Dense(2, name="action")(keras.ops.mean(frames, axis=(2, 3))))

    with pytest.raises(st.StreamtrainError, match="--shift works through a Blueprint"):
        fit(camera_episodes(), model, shift=2)


def test_the_next_image_can_be_a_label_with_channels_last_or_first(fit):
    episodes = [it | {"planes": np.moveaxis(it["front_rgb"], -1, 1)} for it in camera_episodes()]
    outputs = ["action", "next_front_rgb=front_rgb@1", "next_planes=planes@1"]
    run = fit(episodes, inputs=["front_rgb", "planes"], outputs=outputs, image_size=12, memory="none").run_dir
    policy = st.load_policy(run)
    for name in ("front_rgb", "planes"):
        assert play(policy, episodes[0], f"next_{name}").shape == episodes[0][name].shape


def test_in_training_a_pretrained_sentence_moves_towards_another_but_stays_the_nearest():
    own = np.tile(np.float32([[1, -1, 0, 0], [0, 0, 1, -1], [1, 1, 1, 1]]), (100, 1))[:, None]
    plain, mixed = (np.array(SentenceNoise(0.0)(own, training=it))[:, 0] for it in (False, True))
    assert not plain[1::3, 0].any() and mixed[1::3, 0].max() > 0.5
    assert (mixed[1::3, 2] > mixed[1::3, 0]).all() and not mixed[2::3].any()  # the third is no instruction
