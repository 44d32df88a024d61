"""The optimiser and its learning-rate schedule."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from streamtrain import user_code
from streamtrain.errors import StreamtrainError, unknown
from streamtrain.models.compat import adam_moments, copy_decay_exclusions, has_decay_exclusions, rate_schedule
from streamtrain.settings.definitions import Settings
from streamtrain.settings.options import flag, literal

_SPELLINGS = {"eps": "epsilon", "beta1": "beta_1", "beta2": "beta_2", "lr": "learning_rate"}
_HAS_FLAG = {"learning_rate": "learning_rate", "weight_decay": "weight_decay", "use_ema": "ema"}
_FRACTIONS = ("beta_1", "beta_2", "rho", "momentum")
# With any of these, TensorFlow's Adam kernel would not do what the optimiser does.
_EXTRAS = ("amsgrad", "clipnorm", "clipvalue", "global_clipnorm", "gradient_accumulation_steps")
_SAMPLED_UPDATES = sorted({0, *(round(1.2**power) for power in range(90))})


class OwnOptimizer:
    """The user's optimiser. Training uses a copy, so theirs keeps its state and may lie on any device.

    Attributes:
        settings: its learning rate and weight decay. Of a schedule, that is the highest rate found.
    """

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self.template = optimizer
        self._schedule = schedule = rate_schedule(optimizer)
        rates = map(schedule, _SAMPLED_UPDATES) if schedule else [optimizer.learning_rate]
        self._peak = float(f"{max(map(float, rates)):.7g}")
        self.settings = {"learning_rate": self._peak, "weight_decay": optimizer.weight_decay}

    @classmethod
    def of(cls, source: Any, learning_rate: float) -> "OwnOptimizer":
        """From an optimiser, or a function that makes one and may require a `learning_rate`."""
        if callable(source):
            rate = inspect.signature(source).parameters.get("learning_rate")
            with user_code.reporting("--optimizer"):
                source = (
                    source(learning_rate=learning_rate) if rate and rate.default is rate.empty else source()
                )
        source = getattr(source, "inner_optimizer", source)  # the loss is never scaled
        if not isinstance(source, keras.Optimizer):
            raise StreamtrainError(f"--optimizer must give a Keras optimizer, not {type(source).__name__}")
        return cls(source)

    def rate_factor(self, update: int) -> float:
        return float(self._schedule(update)) / self._peak if self._schedule else 1.0


def make_optimizer(
    settings: Settings, model: keras.Model, own: OwnOptimizer | None = None
) -> keras.Optimizer:
    with user_code.reporting("making the optimiser"):
        template = own.template if own else keras.optimizers.get(settings.optimizer)
        config = template.get_config() | {"learning_rate": settings.learning_rate, "loss_scale_factor": None}
    if settings.weight_decay is not None:
        config["weight_decay"] = settings.weight_decay
    if settings.optimizer == "sgd":
        config["momentum"] = 0.9
    if config.get("use_ema"):
        raise StreamtrainError("the optimiser's use_ema would have no effect. Give --ema instead.")
    config |= _options(settings.optimizer_options, config, type(template).__name__)
    with user_code.reporting("making the optimiser"):
        optimizer = type(template).from_config(config)
        copy_decay_exclusions(template, optimizer)
        optimizer.build(model.trainable_variables)
    return optimizer


def _options(given: Mapping[str, str], config: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """`--optimizer-options` as Keras's arguments. Torch's spellings are understood too."""
    values = {_SPELLINGS.get(key.lower(), key.lower()): literal(text) for key, text in given.items()}
    if "betas" in values:
        if not isinstance(betas := values.pop("betas"), list | tuple) or len(betas) != 2:
            raise StreamtrainError("--optimizer-options: betas takes two numbers, as betas=0.9,0.95")
        values |= {"beta_1": betas[0], "beta_2": betas[1]}
    valid = [key for key in config if key not in ("name", "loss_scale_factor") and not key.startswith("ema_")]
    for key, value in values.items():
        if key in _HAS_FLAG:
            raise StreamtrainError(f"--optimizer-options: give {flag(_HAS_FLAG[key])} instead of {key}")
        if key not in valid:
            names = (it for it in valid if it not in _HAS_FLAG)
            raise StreamtrainError(f"--optimizer-options for {kind}: {unknown('option', key, names)}")
        if isinstance(config[key], bool):
            if not isinstance(value, bool):
                raise StreamtrainError(f"--optimizer-options: {key} must be true or false, not {value!r}")
        elif isinstance(config[key], float) or key in _EXTRAS:
            most = 1 if key in _FRACTIONS else math.inf
            if not (isinstance(value, int | float) and (0 <= value < most or "power" in key)):
                wanted = "a number from 0" + " to below 1" * (most == 1)
                raise StreamtrainError(f"--optimizer-options: {key} must be {wanted}, not {value!r}")
            values[key] = float(value) if isinstance(config[key], float) else value
    return values


def apply_gradients(
    optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Sequence[keras.Variable]
) -> None:
    """`optimizer.apply`. Keras's Adam takes many passes over each weight, and TensorFlow's kernel one."""
    is_plain = all(
        it.dtype == "float32" and not (it.constraint or it.overwrite_with_gradient) for it in variables
    )
    is_adam = type(optimizer) in (keras.optimizers.Adam, keras.optimizers.AdamW)
    has_extras = has_decay_exclusions(optimizer) or any(getattr(optimizer, name, None) for name in _EXTRAS)
    if tf.distribute.has_strategy() or not (is_plain and is_adam) or has_extras:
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
