"""Spatial softmax (Levine et al., 2016), which reduces a feature map to the positions of its features."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamtrain.models.layers.core import serializable


@serializable
class Keypoints(keras.Layer):
    """Maps `[N, height, width, channels]` to `[N, 2 * channels]`: where each channel peaks, from -1 to 1."""

    def call(self, inputs: Any) -> Any:
        height, width, channels = inputs.shape[1:]
        axes = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
        positions = np.stack(axes, axis=-1).reshape(-1, 2).astype(np.float32)
        maps = tf.transpose(
            tf.reshape(tf.cast(inputs, tf.float32), [-1, height * width, channels]), [0, 2, 1]
        )
        weights = tf.nn.softmax(tf.reshape(maps, [-1, height * width]))
        return tf.reshape(tf.matmul(weights, positions), [-1, 2 * channels])

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (input_shape[0], 2 * input_shape[-1])
