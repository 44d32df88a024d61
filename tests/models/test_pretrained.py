import json
import shutil
import textwrap

import keras
import numpy as np
import pytest

import streamtrain as st
from streamtrain.cli.main import main
from streamtrain.models.compat import all_layers
from streamtrain.models.layers.pretrained import Pretrained, load_encoder
from tests.episodes import play, write_npz


@pytest.fixture
def backbone(tmp_path):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    stack = [
        layers.Rescaling(1 / 255),
        layers.Conv2D(4, 3, 2),
        layers.BatchNormalization(),
        layers.Dropout(0.5),
    ]
    keras.Sequential([keras.Input((None, None, 3)), *stack]).save(tmp_path / "backbone.keras")
    return tmp_path / "backbone.keras"


def two_cameras(count=4, length=40):
    rng = np.random.default_rng(0)
    return [
        {
            "obs/front": rng.integers(256, size=(length, 40, 40, 3), dtype=np.uint8),
            "obs/wrist": rng.integers(256, size=(length, 3, 20, 20), dtype=np.uint8),
            "obs/joints": rng.normal(size=(length, 2)).astype(np.float32),
            "action": rng.normal(size=(length, 2)).astype(np.float32),
        }
        for _ in range(count)
    ]


@pytest.mark.parametrize("finetune", [False, True])
@pytest.mark.long
def test_a_backbone_from_a_file_is_frozen_or_tuned_and_travels_with_the_run(fit, backbone, finetune):
    before = keras.saving.load_model(backbone).get_weights()
    episodes = two_cameras(length=5)
    trainer = fit(
        episodes, encoder=backbone, finetune=finetune, updates=3, shift=1, memory="none", val_fraction=0
    )
    backbone.unlink()
    policy = st.load_policy(trainer.run_dir)
    (encoder,) = (layer for layer in all_layers(policy._twin) if isinstance(layer, Pretrained))
    after = encoder.backbone.get_weights()
    assert np.array_equal(after[0], before[0]) != finetune
    np.testing.assert_equal(after[-2:], before[-2:])  # the batch statistics
    assert np.isfinite(play(policy, episodes[0])).all()


def embed(data, backbone, out, *more):
    flags = ["--episodes-dir", data, "--encoder", backbone, "--out", out, "--image-size", 32, *more]
    return main(["embed", *map(str, flags)])


def test_a_policy_trained_on_embeddings_takes_images(fit, backbone, tmp_path, capsys):
    episodes, out = two_cameras(), tmp_path / "embedded"
    assert embed(write_npz(tmp_path / "demos", episodes), backbone, out) == 0
    features = st.open_dataset(out)["episode_0.npz"]
    assert features["obs/front"].shape == (40, 4 * 4 * 4)
    np.testing.assert_array_equal(features["action"], episodes[0]["action"])
    trainer = fit(out, updates=3, history=2, memory="none")
    given = {name.replace("/", "_"): rows[None] for name, rows in features.items() if name != "action"}
    expected = trainer.model(given)["action"][0]
    assert embed(tmp_path / "demos", backbone, tmp_path / "sharp", "--no-antialias") == 0
    assert main(["evaluate", str(trainer.run_dir), "--episodes-dir", str(tmp_path / "sharp")]) == 2
    assert f"streamtrain embed --encoder {backbone} --image-size 32" in " ".join(
        capsys.readouterr().err.split()
    )
    shutil.rmtree(out)
    backbone.unlink()
    for checkpoint in (None, "last"):
        policy = st.load_policy(trainer.run_dir, checkpoint=checkpoint)
        np.testing.assert_allclose(play(policy, episodes[0]), expected, atol=1e-5)


@pytest.mark.long
def test_embedding_resumes_where_it_was_killed_and_redoes_what_has_changed(
    backbone, python, tmp_path, capsys
):
    episodes, out = two_cameras(), tmp_path / "embedded"
    data = write_npz(tmp_path / "demos", episodes)
    script = f"""
        import os
        from streamtrain.cli.main import main
        from streamtrain.storage import atomic
        count = iter(range(9))
        atomic.flush = lambda path: path.suffix == ".npz" and next(count) == 2 and os.kill(os.getpid(), 9)
        main("embed --episodes-dir {data} --encoder {backbone} --out {out} --image-size 32".split())
    """
    killed = python.run("-c", textwrap.dedent(script))
    assert killed.returncode == -9, killed.stderr
    with pytest.raises(st.StreamtrainError, match="not complete"):
        st.open_dataset(out)
    episodes[0]["obs/front"][3] //= 2
    write_npz(data, episodes)
    assert embed(data, backbone, out) == 0
    assert "of 3 episode(s); 1 were done before" in capsys.readouterr().out
    assert embed(data, backbone, data / "inside") == 2 and not (data / "inside").exists()
    assert embed(data, backbone, tmp_path / "whole") == 0
    for resumed, whole in zip(st.open_dataset(out), st.open_dataset(tmp_path / "whole"), strict=True):
        for name in whole:  # the two processes may use different kernels
            np.testing.assert_allclose(resumed[name], whole[name], atol=1e-6)
    record = (out / "embeddings.json").read_text()
    assert embed(data, backbone, out, "--image-size", "16") == 2
    other = keras.saving.load_model(backbone)
    other.set_weights([weight + 1 for weight in other.get_weights()])
    other.save(backbone)
    assert embed(data, backbone, out) == 2
    assert json.loads(record)["complete"] and (out / "embeddings.json").read_text() == record


def test_bad_encoders_are_rejected_by_name(tmp_path):
    keras.Sequential([keras.Input((5,)), keras.layers.Dense(1)]).save(tmp_path / "vector.keras")
    with pytest.raises(st.StreamtrainError, match="must take one batch of images"):
        load_encoder(str(tmp_path / "vector.keras"), False)
    with pytest.raises(st.StreamtrainError, match="no file"):
        load_encoder(str(tmp_path / "absent.keras"), False)


@pytest.mark.long
def test_a_preset_brings_its_scaling_and_its_run_needs_no_keras_hub(fit, python, tmp_path):
    hub = pytest.importorskip("keras_hub", exc_type=ImportError)
    backbone = hub.models.ResNetBackbone(
        [64], [3], [64, 8], [1, 1], [1, 2], "basic_block", image_shape=(None, None, 3)
    )
    converter = hub.layers.ResNetImageConverter(
        image_size=(20, 20), scale=[0.01, 0.02, 0.03], offset=[-1, -2, -3]
    )
    for part in (backbone, converter):
        part.save_to_preset(str(tmp_path / "preset"))
    episodes = two_cameras(length=5)
    frames = np.moveaxis(episodes[0]["obs/wrist"], 1, -1).astype(np.float32)
    encoder = load_encoder(str(tmp_path / "preset"), False)
    np.testing.assert_allclose(encoder(frames), np.reshape(backbone(converter(frames)), (5, -1)), atol=1e-5)
    run = fit(episodes, encoder=tmp_path / "preset", inputs=["obs/wrist"], memory="none").run_dir
    script = f"import sys, streamtrain as st; sys.modules['keras_hub'] = None; st.load_policy({str(run)!r})"
    loaded = python.run("-c", script)
    assert loaded.returncode == 0, loaded.stderr
