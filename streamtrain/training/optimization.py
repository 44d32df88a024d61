"""The optimiser and its learning-rate schedule."""

import math

import keras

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


def rate_factor(settings: Settings, update: int, done: float) -> float:
    """The factor on the learning rate after `update` updates, when the fraction `done` of the run is over."""
    schedules = {"constant": 1.0, "cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done}
    return schedules[settings.schedule] * min(1.0, (update + 1) / max(1, settings.warmup))
