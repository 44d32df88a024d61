"""The optimiser and its learning-rate schedule."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from streamtrain.models.compat import adam_moments
from streamtrain.settings.definitions import Settings


def make_optimizer(settings: Settings, model: keras.Model) -> keras.Optimizer:
    config: dict[str, float] = {"learning_rate": settings.learning_rate}
    if settings.weight_decay is not None:
        config["weight_decay"] = settings.weight_decay
    if settings.optimizer == "sgd":
        config["momentum"] = 0.9
    optimizer = keras.optimizers.get({"class_name": settings.optimizer, "config": config})
    optimizer.build(model.trainable_variables)
    return optimizer


def apply_gradients(
    optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Sequence[keras.Variable]
) -> None:
    """`optimizer.apply`. Keras's Adam takes many passes over each weight, and TensorFlow's kernel one."""
    is_plain = all(
        it.dtype == "float32" and not (it.constraint or it.overwrite_with_gradient) for it in variables
    )
    if tf.distribute.has_strategy() or not (is_plain and isinstance(optimizer, keras.optimizers.Adam)):
        optimizer.apply(gradients, variables)
        return
    step, rate = (
        tf.cast(optimizer.iterations.value + 1, tf.float32),
        optimizer.learning_rate.value.read_value(),
    )
    constants = {
        "beta1_power": tf.pow(optimizer.beta_1, step),
        "beta2_power": tf.pow(optimizer.beta_2, step),
        "beta1": tf.constant(optimizer.beta_1),
        "beta2": tf.constant(optimizer.beta_2),
        "epsilon": tf.constant(optimizer.epsilon),
    }
    decay = rate * optimizer.weight_decay if optimizer.weight_decay else None
    for gradient, variable in zip(gradients, variables, strict=True):
        weight, (mean, square) = variable.value, (it.value.handle for it in adam_moments(optimizer, variable))
        if decay is not None:
            weight.assign_sub(weight * decay, read_value=False)
        tf.raw_ops.ResourceApplyAdam(var=weight.handle, m=mean, v=square, lr=rate, grad=gradient, **constants)
    optimizer.iterations.assign_add(1)


def rate_factor(settings: Settings, update: int, done: float) -> float:
    """The factor on the learning rate after `update` updates, when the fraction `done` of the run is over."""
    schedules = {"constant": 1.0, "cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done}
    return schedules[settings.schedule] * min(1.0, (update + 1) / max(1, settings.warmup))
