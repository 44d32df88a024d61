"""A loader, the model and an export all shrink a frame to the same pixels."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import streamtrain as st
from streamtrain.data.columns import ArrayColumn
from streamtrain.data.fields import FieldSpec
from streamtrain.data.resizing import TOTAL, taps
from streamtrain.data.shrinking import Shrinker, Shrinking
from streamtrain.models.interception import layers_of
from streamtrain.models.layers.picture import ColourContrast, Picture
from streamtrain.workflows.cache import cached_parts
from tests.episodes import play, write_npz
from tests.exporting.test_networks import assert_alike


def frames_of(shape, dtype, count=3):
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return rng.random((count, *shape)).astype(dtype)
    return rng.integers(0, np.iinfo(dtype).max, (count, *shape), dtype, endpoint=True)


@pytest.mark.parametrize("nearest", [False, True])
@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "size"),
    [
        ((480, 640, 3), "HWC", "uint8", (72, 96)),
        ((3, 37, 53), "CHW", "uint8", (11, 16)),
        ((45, 31), "HW", "uint16", (16, 11)),
        ((17, 16, 1), "HWC", "uint8", (16, 16)),
        ((45, 31, 3), "HWC", "float64", (16, 11)),
    ],
)
def test_the_loader_and_the_layer_give_the_same_pixels(shape, layout, dtype, size, nearest):
    frames, layer = frames_of(shape, dtype), Picture(layout, size, nearest, antialias=True, autocast=False)
    shrinking = Shrinking(FieldSpec(shape, np.dtype(dtype)), layout, size, nearest)
    shrunk = Shrinker({"it": shrinking}).shrunk("it", ArrayColumn(frames)).read()
    assert (shrunk.shape[1:], shrunk.dtype) == (shrinking.result.shape, shrinking.result.dtype)
    np.testing.assert_allclose(
        layer(shrunk[None]), layer(frames[None]), rtol=0, atol=2e-7 if dtype == "float64" else 0
    )
    assert not nearest or np.isin(shrunk, frames.astype(shrunk.dtype)).all()


def test_the_pixels_are_averages_over_areas():
    frames = frames_of((60, 100, 3), "uint8")
    exact = tf.image.resize(frames, (9, 15), "area").numpy()
    assert np.abs(Picture("HWC", (9, 15), antialias=True)(frames[None])[0] - exact).max() < 2


def test_fine_stripes_become_grey_and_are_sampled_only_without_antialiasing():
    stripes = np.tile(np.array([0, 255, 0], np.uint8), (1, 1, 24, 8))
    assert np.unique(Picture("HW", (8, 8), antialias=True)(stripes)).tolist() == [86]
    assert np.unique(Picture("HW", (8, 8))(stripes)).tolist() == [255]


def test_the_weights_of_every_new_pixel_add_up():
    for source, target in np.sort(np.random.default_rng(0).integers(1, 3000, (50, 2)))[:, ::-1]:
        places, weights = taps(int(source), int(target), False)
        assert (weights.sum(axis=0) == TOTAL).all() and weights.min() >= 0 and places.max() < source


def test_a_layer_that_was_stored_before_antialiasing_keeps_its_method():
    assert not Picture.from_config({"layout": "HWC", "size": (4, 4), "nearest": False}).antialias


@pytest.fixture
def demos(tmp_path):
    images = frames_of((6, 30, 50, 3), "uint8", count=4)
    episodes = [{"image": it, "action": it[:, 0, 0, :2] / 255} for it in images]
    return write_npz(tmp_path / "demos", episodes), episodes


@pytest.mark.long
def test_a_run_on_shrunk_frames_equals_one_on_whole_frames_and_exports_take_whole_ones(
    fit, demos, tmp_path, monkeypatch
):
    settings = {"image_size": 12, "memory": "none", "updates": 4, "window": 2, "shift": 1}
    shrunk = fit(demos[0], **settings)
    assert layers_of(shrunk.model, Picture)[0].antialias
    assert cached_parts([str(demos[0])])[0].size > 4 * 6 * 7 * 12 * 3
    monkeypatch.setattr("streamtrain.training.building.BuiltModel.shrinkable", lambda *_: [])
    whole = fit(demos[0], **settings)
    for ours, theirs in zip(shrunk.model.get_weights(), whole.model.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    episode = {"image": demos[1][0]["image"]}
    expected = keras.tree.flatten(shrunk.model({"image": episode["image"][None]}))[0][0]
    for kind in ("litert", "onnx"):
        st.export(shrunk.run_dir, kind, tmp_path / kind)
        np.testing.assert_allclose(play(st.load_policy(tmp_path / kind), episode), expected, atol=1e-5)


def test_a_model_that_also_looks_at_the_whole_frame_gets_it(fit, demos):
    def network(blueprint):
        small = st.models.PerStep(keras.layers.Flatten())(blueprint.pictures["image"])
        corner = keras.ops.cast(blueprint.inputs["image"][:, :, 29, 49], "float32")
        return blueprint.model(keras.layers.Concatenate()([small, corner]))

    assert np.isfinite(fit(demos[0], network, image_size=8, twin=False).history[-1]["loss"])


def test_colour_contrast_amplifies_a_small_object_whatever_the_background():
    frames = np.zeros((1, 2, 20, 20, 3), "f") + np.array([20, 150], "f")[:, None, None, None]
    frames[:, :, 5, 5, 0] += 51
    scaled = ColourContrast(255)(frames).numpy()[0]
    # A fifth of the range in red is a third of that in brightness, and the rest in colour.
    np.testing.assert_allclose(scaled[:, 5, 5] - scaled[:, 0, 0], [[3, -1, -1]] * 2, atol=1e-5)
    np.testing.assert_allclose(scaled[:, 0, 0, 1], (np.array([20, 150]) / 255 - 0.5) / 2, atol=0.01)


@pytest.mark.long
def test_colour_contrast_is_for_colours_only_and_exports(fit, tmp_path):
    colours = frames_of((4, 16, 16, 3), "uint8", count=2)
    fields = {"a_rgb": colours, "b_floats": colours / 1.0, "c_unit": colours / 255}
    fields |= {"d_mask": colours, "e_points": colours / 255 - 0.5, "f_grey": colours[..., :1]}
    episodes = [{name: it[row] for name, it in fields.items()} | {"action": np.eye(4)} for row in range(2)]
    trainer = fit(episodes, inputs=list(fields), color_contrast=True, memory="none", val_fraction=0)
    found = {it.name: it.white for it in layers_of(trainer.model, ColourContrast)}
    assert found == {"a_rgb_normalize": 255, "b_floats_normalize": 255, "c_unit_normalize": 1}
    assert_alike(trainer, [{name: it[name] for name in fields} for it in episodes], tmp_path)


def test_a_model_that_shrinks_to_another_size_gets_whole_frames(fit, demos):
    first = fit(demos[0], image_size=16, memory="none", twin=False)
    again = [
        fit(
            demos[0],
            lambda _: keras.saving.load_model(first.run_dir / "model.keras"),
            image_size=size,
            twin=False,
        )
        for size in (16, 8)
    ]
    assert again[0].history == again[1].history
