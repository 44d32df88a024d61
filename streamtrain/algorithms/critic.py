"""PPO's value network, which estimates the future return at any scale of reward."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streamtrain.algorithms.env_description import EnvDescription
from streamtrain.data.fields import FieldSpec, Output
from streamtrain.data.statistics import Moments
from streamtrain.data.task import Label
from streamtrain.models.binding import predict
from streamtrain.models.heads.base import heads_of
from streamtrain.models.layers.core import output_scalings
from streamtrain.models.network import build_network
from streamtrain.settings.definitions import Settings
from streamtrain.training.building import checked_signature, make_model

_VALUE = "value"
_NEW_SHARE = 0.5  # how far each round moves the output's mean and spread towards those of its returns


class Critic:
    """A value network with the default architecture and the policy's inputs."""

    def __init__(self, env: EnvDescription, settings: Settings, least_units: int) -> None:
        units = max(settings.units, least_units) if settings.memory == "none" else settings.units
        settings = replace(
            settings, units=units, dense=tuple(it and max(it, least_units) for it in settings.dense)
        )
        unit = Moments.of(np.array([-1.0, 1.0]))
        task = env.task(
            Label(Output(_VALUE, _VALUE, None, 0, "mse"), FieldSpec((), np.dtype("float32")), unit, 0)
        )
        self.model, input_fields = make_model(build_network, task, settings)
        self._signature = checked_signature(self.model, task, input_fields, settings)
        self._head = heads_of(self.model, self._signature)[_VALUE]

    def __call__(self, batch: Mapping[str, Any]) -> Any:
        return predict(self.model, self._signature, batch, False)[_VALUE]

    def loss(self, values: Any, targets: Any) -> Any:
        return self._head.loss(values, targets, None, True)

    def rescale(self, targets: np.ndarray, shift: float) -> None:
        """Add `shift` to the estimates, and adapt their scale to the targets (van Hasselt et al., 2016)."""
        units, dense = output_scalings(self.model)[_VALUE], self.model.get_layer(f"{_VALUE}_head")
        mean, spread = float(units.mean) + shift, float(units.spread)
        new_mean = mean + _NEW_SHARE * (float(targets.mean()) - mean)
        new_spread = max(spread + _NEW_SHARE * (float(targets.std()) - spread), 0.01 * abs(new_mean), 1e-6)
        dense.kernel.assign(dense.kernel * (spread / new_spread))
        dense.bias.assign((dense.bias * spread + (mean - new_mean)) / new_spread)
        units.set_statistics(mean=new_mean, spread=new_spread, unit=new_spread)
