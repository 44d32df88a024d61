"""A baseline for training.py: the default network in Keras, with one `fit` call per batch."""

import time
from contextlib import closing
from typing import Any

import numpy as np

from harness.other_loaders import queue_pool
from harness.readers import PlainReader, epoch_order
from harness.workloads import Workload
from streamtrain.stream.platform import usable_cores

_WIDTH = 128


def fit_per_batch(workload: Workload, epochs: int, image_size: int) -> dict[str, float]:
    """Time training with plain readers in a Queue pool and one `model.fit` call per batch."""
    began = time.perf_counter()
    order = [numbers for epoch in range(epochs) for numbers in epoch_order(workload, seed=epoch)]
    model, ends = None, []
    with closing(queue_pool(PlainReader(workload).batch, order, usable_cores())) as batches:
        for arrays, lengths in batches:
            model = model or _plain_keras_network(workload, image_size)  # after the pool has forked
            *inputs, label = (arrays[name] for name in workload.fields)
            real = (np.arange(label.shape[1]) < lengths[:, None]).astype(np.float32)
            model.fit(inputs, label, sample_weight=real, batch_size=len(label), shuffle=False, verbose=0)
            ends.append(time.perf_counter())
    return fit_times(began, ends, model)


def fit_times(began: float, update_ends: list[float], model: Any) -> dict[str, float]:
    return {
        "seconds": time.perf_counter() - began,
        "seconds_per_update": float(np.median(np.diff(update_ends))),  # so that tracing does not count
        "updates": len(update_ends),
        "parameters": sum(weight.numpy().size for weight in model.trainable_weights),
    }


def _plain_keras_network(workload: Workload, image_size: int) -> Any:
    import keras
    import tensorflow as tf
    from keras import layers

    class Folded(keras.Layer):
        """Folds time into the batch axis, since `TimeDistributed` is wrong when T is unknown."""

        def __init__(self, encoder: Any) -> None:
            super().__init__()
            self.encoder = encoder

        def call(self, frames: Any) -> Any:
            features = self.encoder(tf.cast(tf.reshape(frames, (-1, *frames.shape[2:])), tf.float32))
            return tf.reshape(features, (tf.shape(frames)[0], -1, _WIDTH))

    def encoder() -> Any:
        side = min(image_size, workload.side)
        stack = [keras.Input((workload.side, workload.side, 3)), layers.Resizing(side, side)]
        stack += [layers.Rescaling(1 / 127.5, -1), layers.Conv2D(32, 5, 2, "same", activation="relu")]
        while (side := -(-side // 2)) > 6:
            stack.append(layers.Conv2D(64, 3, 2, "same", activation="relu"))
        stack += [layers.Flatten(), layers.Dense(_WIDTH), layers.LayerNormalization(), layers.ReLU()]
        return Folded(keras.Sequential(stack))

    def joined(parts: list[Any]) -> Any:
        return layers.Concatenate()(parts) if len(parts) > 1 else parts[0]

    *widths, outputs = workload.vectors.values()
    cameras = [keras.Input((None, workload.side, workload.side, 3), dtype="uint8") for _ in workload.cameras]
    vectors = [keras.Input((None, width)) for width in widths]
    parts = [*(encoder()(frames) for frames in cameras), layers.Dense(_WIDTH, "relu")(joined(vectors))]
    action = layers.Dense(outputs)(layers.LSTM(_WIDTH, return_sequences=True)(joined(parts)))
    model = keras.Model([*cameras, *vectors], action)
    model.compile(keras.optimizers.Adam(global_clipnorm=1.0), "mse")
    return model
