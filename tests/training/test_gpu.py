"""What differs on a GPU, as far as it can be checked without one."""

import os
from contextlib import nullcontext

import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.framework import kernels

from streamtrain.models import PerStep
from streamtrain.models.acceleration import accelerated, rounded_rows
from streamtrain.models.layers.picture import Picture
from streamtrain.models.twin import parity
from streamtrain.training import gpu
from tests.episodes import random_episodes
from tests.models.test_acceleration import gradients, network, worst_difference


@pytest.fixture
def card(tmp_path, monkeypatch):
    """An `nvidia-smi` that reports one card."""
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA GeForce RTX 4060\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return program


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: ["GPU"])


@pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="the GPU is used")
def test_fit_names_its_device_and_an_unused_card(fit, card, capsys):
    with pytest.warns(UserWarning, match=r"RTX 4060 is not used.*(install .*\[gpu\]|streamtrain doctor)"):
        fit(random_episodes([3, 4]), memory="none", twin=False)
    assert "devices   CPU, " in capsys.readouterr().out


def test_a_hidden_card_and_a_failing_driver_get_no_advice(card, monkeypatch):
    assert gpu.unused_card_advice()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not gpu.unused_card_advice()
    card.write_text("#!/bin/sh\necho no driver; exit 9\n")
    assert gpu.nvidia_cards() == []


def test_row_counts_are_rounded_up_to_few_sizes():
    counts = np.arange(1, 1025, dtype=np.int32)
    rounded = tf.vectorized_map(rounded_rows, counts).numpy()
    assert (counts <= rounded).all() and (rounded <= counts * 1.125).all()
    assert len(set(rounded[512:])) == 8


def test_rounded_rows_change_neither_outputs_nor_gradients(as_on_a_gpu):
    model = network((4, 4, 1), PerStep(convolution := layers.Conv2D(2, 2)))
    batch, seen, call = (
        np.random.default_rng(0).normal(size=(5, 7, 4, 4, 1)).astype("f"),
        [],
        convolution.call,
    )
    expected = gradients(model, nullcontext(), batch)
    assert worst_difference(gradients(model, accelerated(model, "float32", 0), batch), expected) < 1e-6
    convolution.call = lambda rows: seen.append(len(rows)) or call(rows)
    with accelerated(model, "float32", 0):
        model(batch)
    assert seen == [36]


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this build lists no GPU kernels")
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("nearest", [False, True])
def test_every_operation_that_resizes_uint8_frames_has_a_gpu_kernel(as_on_a_gpu, antialias, nearest):
    layer = Picture("CHW", (3, 4), nearest, antialias)
    traced = tf.function(layer.call, autograph=False)
    for operation in traced.get_concrete_function(
        tf.TensorSpec((None, None, 3, 9, 12), tf.uint8)
    ).graph.get_operations():
        is_pixels = any(it.dtype != tf.int32 for it in operation.inputs)
        assert not is_pixels or has_gpu_kernel(operation.node_def), operation.type


def has_gpu_kernel(node):
    return any(
        kernel.device_type in ("GPU", "DEFAULT")
        and all(node.attr[it.name].type in it.allowed_values.list.type for it in kernel.constraint)
        for kernel in kernels.get_registered_kernels_for_op(node.op).kernel
    )


def test_the_twin_is_checked_without_tf32_and_training_keeps_it(fit, monkeypatch):
    is_on, seen, outputs = tf.config.experimental.tensor_float_32_execution_enabled, [], parity.raw_outputs
    monkeypatch.setattr(parity, "raw_outputs", lambda *given: seen.append(is_on()) or outputs(*given))
    fit(random_episodes([3, 4]), memory="none")
    assert seen and not any(seen) and is_on()
