"""The optimiser and the course of its learning rate."""

import math

import keras

from streamtrain.runs.settings import Settings


def make_optimizer(settings: Settings, model: keras.Model) -> keras.Optimizer:
    config: dict[str, float] = {"learning_rate": settings.learning_rate}
    if settings.weight_decay is not None:
        config["weight_decay"] = settings.weight_decay
    if settings.optimizer == "sgd":
        config["momentum"] = 0.9
    optimizer = keras.optimizers.get({"class_name": settings.optimizer, "config": config})
    optimizer.build(model.trainable_variables)
    return optimizer


def rate_factor(settings: Settings, update: int, total: int) -> float:
    """The share of the learning rate for update number `update` of `total`, counted from 0."""
    if update < settings.warmup:
        return (update + 1) / settings.warmup
    done = (update - settings.warmup) / max(1, total - settings.warmup)
    return {"constant": 1.0, "cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done}[
        settings.schedule
    ]
