"""Builds the policy network of online training, and restricts its actions to the environment's space."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np

from streamtrain.algorithms.env_description import EnvDescription
from streamtrain.data.defaults import MASK
from streamtrain.data.head_kinds import HEAD_KINDS
from streamtrain.envs.action_source import ACTION
from streamtrain.errors import StreamtrainError
from streamtrain.models.binding import call_model, keyed, raw_inputs, traced
from streamtrain.models.heads.denoiser import Denoiser
from streamtrain.models.heads.sampling import Density
from streamtrain.models.interception import layers_of
from streamtrain.models.layers.core import Denormalize, Legal
from streamtrain.models.network import build_network
from streamtrain.models.saving import load_model
from streamtrain.planning.resume import starting_point
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.signature import InputPort, Signature
from streamtrain.settings.definitions import Settings
from streamtrain.training.building import (
    BuiltModel,
    ModelSource,
    check_same_network,
    checked_signature,
    make_model,
)
from streamtrain.training.loading import code_of
from streamtrain.training.saved_models import stored_model

_FIRST_GAIN = 0.01  # scales a new head's weights, so that the policy starts with no preferred action


def build_actor(
    env: EnvDescription, settings: Settings, source: ModelSource | None, resumed: RunFolder | None
) -> BuiltModel:
    """Build a new network, or load the resumed or `--init-from` run's. `source` is the user's own model."""
    keras.utils.set_random_seed(settings.seed)
    if resumed and source is None:
        model = load_model(Checkpoints(resumed).network, **code_of(settings.model))
        signature = Signature.from_json(resumed.record["signature"])
    else:
        model, signature = _cloned(settings) if settings.init_from else _new(env, settings, source)
        model, signature = _restricted(model, signature, env)
        if resumed:
            check_same_network(model, resumed)
    sample = {
        port.name: env.sample[port.name].reshape(-1, *port.shape).astype(port.dtype)
        for port in signature.inputs
    }
    built = BuiltModel(model, signature, source is None, True, None, (model, signature), sample, env.encoders)
    if source is not None:  # the default network is known to step, and a stored one has been checked
        built.twin(untrained=True)
    return built


def _new(
    env: EnvDescription, settings: Settings, source: ModelSource | None
) -> tuple[keras.Model, Signature]:
    model, input_fields = make_model(source or build_network, env.task(), settings)
    if source is None:
        kernel = model.get_layer(f"{ACTION}_head").kernel
        kernel.assign(kernel * _FIRST_GAIN)
    return model, checked_signature(model, env.task(), input_fields, settings)


def _cloned(settings: Settings) -> tuple[keras.Model, Signature]:
    run, which = starting_point(str(settings.init_from))
    model = stored_model(run, Checkpoints(run).load(which), **code_of(settings.model))
    signature = Signature.from_json(run.record["signature"])
    (port,) = signature.outputs
    for layer in layers_of(model, Denormalize | Density):
        layer.output_name = ACTION if layer.output_name == port.name else layer.output_name
    if port.decoded and not port.noise:  # called as any Keras model is, it gives one step's action
        port = replace(port, head="mse", chunk=0, execute=1, ensemble=None, decoded=False)
        for denoiser in layers_of(model, Denoiser):  # a window does not know which start its steps had
            denoiser.starts.assign(denoiser.starts * 0)
    return model, replace(signature, outputs=(replace(port, name=ACTION),))


def _restricted(
    model: keras.Model, signature: Signature, env: EnvDescription
) -> tuple[keras.Model, Signature]:
    (port,), space = signature.outputs, env.actions
    labels = "classes" if env.is_discrete else "flags" if env.is_binary else "continuous"
    if port.shape != space.shape or HEAD_KINDS[port.head].labels != labels:
        raise StreamtrainError(f"the network gives {port.head}{list(port.shape)}, but the action is {space}")
    if labels == "continuous":
        return model, replace(signature, outputs=(replace(port, bounds=_bounds(space)),))
    if port.probabilities:
        last = "sigmoid" if env.is_binary else "softmax"
        raise StreamtrainError(f"the network ends in a {last}. Online training needs it to give logits.")
    if env.is_binary:
        return model, signature
    classes = keyed(traced(model, signature.inputs).structured_outputs)[port.key].shape[-1]
    allowed = env.allowed
    if classes != allowed.shape[-1]:
        raise StreamtrainError(
            f"the network has {classes} classes, but the action is {space}. A network trained by `fit` has "
            "classes only up to the highest action in its demonstrations."
        )
    has_mask = any(it.name == MASK for it in signature.inputs)
    if has_mask and not env.masked:
        raise StreamtrainError(f"the network takes {MASK}, which this environment does not give")
    if has_mask or (allowed.all() and not env.masked):
        return model, signature
    ports = (*signature.inputs, *[InputPort(MASK, allowed.shape, "bool", optional=True)] * env.masked)
    inputs = raw_inputs(ports)
    logits = keyed(call_model(model, signature.inputs, inputs, None))[port.key]
    legal = Legal(allowed, name="legal")([logits, *([inputs[MASK]] if env.masked else [])])
    whole = keras.Model(list(inputs.values()), {ACTION: legal}, name="with_legal_actions")
    return whole, Signature(ports, (replace(port, key=ACTION),))


def _bounds(space: Any) -> tuple[tuple[float, ...], ...]:
    """The low and high bounds of a Box, rounded inwards to float32."""
    largest, ends = np.finfo(np.float32).max, []
    for exact, inward in ((space.low, 1), (space.high, -1)):
        rounded = exact.astype(np.float64).clip(-largest, largest).astype(np.float32)
        nudged = np.nextafter(rounded, np.float32(inward * np.inf))
        ends.append(tuple(np.where(inward * rounded < inward * exact, nudged, rounded).ravel().tolist()))
    return tuple(ends)
