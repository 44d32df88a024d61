"""Builds and checks the model that a run trains, and derives its twin."""

import inspect
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import keras

from streamtrain import user_code
from streamtrain.data.examples import GOAL_PREFIX
from streamtrain.data.fields import Spec
from streamtrain.data.metadata import described, metadata_of
from streamtrain.data.named_columns import joined_spec
from streamtrain.data.selection import Selection
from streamtrain.data.shrinking import Shrinking
from streamtrain.data.task import Task
from streamtrain.data.text import TextEncoder
from streamtrain.errors import StreamtrainError, warn
from streamtrain.formats.embeddings import ENCODER, cameras_in
from streamtrain.models.attach_encoder import attached
from streamtrain.models.binding import bind, declared_inputs, declared_outputs, matching, traced
from streamtrain.models.blueprint import Blueprint
from streamtrain.models.compat import all_layers
from streamtrain.models.heads.base import heads_of
from streamtrain.models.interception import layers_of
from streamtrain.models.layers.augmentation import Augment
from streamtrain.models.layers.core import Denormalize, FrameHistory, Ids, Normalize, replace_time_distributed
from streamtrain.models.layers.language import HideText
from streamtrain.models.layers.picture import only_shrinks
from streamtrain.models.layers.pretrained import Pretrained
from streamtrain.models.layers.transformer import TransformerBlock
from streamtrain.models.network import build_network
from streamtrain.models.saving import copy_model, load_model
from streamtrain.models.twin import parity
from streamtrain.models.twin.model import Player, Twin, derive_twin, player_of, reject_training
from streamtrain.planning.motion import with_demonstrated
from streamtrain.planning.plan import Plan
from streamtrain.planning.ros import live_alignment
from streamtrain.runs.checkpoints import Checkpoint, Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.signature import Arrays, InputPort, Signature
from streamtrain.settings.definitions import Settings
from streamtrain.settings.options import flag
from streamtrain.training.own_parts import OwnParts, own_parts
from streamtrain.training.state import load_weights

ModelSource: TypeAlias = keras.Model | Callable[..., keras.Model]

_NEEDED_LAYERS: dict[str, Any] = {
    **dict.fromkeys(("shift", "crop", "jitter"), Augment),
    "ids": Ids,
    "text_dropout": HideText,
    "encoder": Pretrained,
    "normalize": (Normalize, Denormalize),
}


@dataclass(frozen=True)
class BuiltModel:
    model: keras.Model
    signature: Signature
    is_default: bool
    has_twin: bool
    own_twin: keras.Model | None
    deployed: tuple[keras.Model, Signature]  # with the encoder attached, if it trains on embeddings
    sample: Arrays | None  # real inputs to check a twin on
    encoders: Mapping[str, TextEncoder] = field(default_factory=dict)  # of the text inputs
    own: OwnParts = field(default_factory=OwnParts)

    def with_own_parts(
        self, settings: Settings, objects: Mapping[str, Any], given: Collection[str] | None
    ) -> tuple[Settings, "BuiltModel"]:
        """The settings and a copy, after `own_parts`."""
        settings, own = own_parts(settings, objects, self.model, self.signature, given)
        return settings, replace(self, own=own)

    def twin(self, untrained: bool = False, player: Callable[[Twin], Player] = player_of) -> Twin:
        return derive_twin(*self.deployed, self.sample, self.own_twin, untrained, player)

    def live_twin(self) -> Twin:
        """A twin that shares the weights being trained, so that rollouts need to trace it only once."""
        if self.own_twin is None:
            return Twin(*self.deployed)
        return Twin(self.own_twin, parity.rebind(self.signature, self.model, self.own_twin), keeps_state=True)

    def shrinkable(self, shrinkings: Mapping[str, Shrinking]) -> list[str]:
        """The image fields that the model shrinks before anything else, so a loader may do it instead."""
        if self.own_twin is not None:  # the verdict gives it the same frames
            return []
        inputs = dict(zip(self.signature.inputs, declared_inputs(self.model).values(), strict=False))
        shrunk = {
            port.name
            for port, tensor in inputs.items()
            if only_shrinks(tensor, shrinkings.get(port.name.removeprefix(GOAL_PREFIX)))
        }
        others = {
            port.name.removeprefix(GOAL_PREFIX) for port in self.signature.inputs if port.name not in shrunk
        }
        return sorted({*shrunk, *(name.removeprefix(GOAL_PREFIX) for name in shrunk)} - others)

    def refresh_own_twin(self) -> None:
        if self.own_twin is not None:
            parity.copy_weights(self.model, self.own_twin)

    def describe(self, settings: Settings) -> str:
        count = sum(int(keras.ops.size(weight)) for weight in self.model.trainable_weights)
        memories = [
            f"{type(layer).__name__}({getattr(layer, 'units', '')})"
            for layer in layers_of(self.model, keras.layers.RNN | TransformerBlock)
        ]
        history = f", history of {settings.history} steps" if layers_of(self.model, FrameHistory) else ""
        twin = "your own twin" if self.own_twin else "twin" if self.has_twin else None
        return f"{count:,} parameters, {' + '.join(memories) or 'no recurrent layer'}{history}; " + (
            f"{twin} checked" if twin else "no twin"
        )


def call_if_no_blueprint(source: ModelSource | None, seed: int) -> ModelSource | None:
    """Call a model function now if it takes no blueprint, since its model decides which fields are read."""
    if source is None or isinstance(source, keras.Model):
        return source
    if not callable(source):
        raise StreamtrainError(f"a model is a keras.Model or a function that returns one, not {source!r}")
    parameters = inspect.signature(source).parameters.values()
    if any(part.default is part.empty and part.kind <= part.POSITIONAL_OR_KEYWORD for part in parameters):
        return source
    keras.utils.set_random_seed(seed)
    return _call(source)


def with_fields_of(model: Any, spec: Spec, settings: Settings) -> Settings:
    """If the settings give no inputs or no outputs, take them from the names in the model."""
    if not isinstance(model, keras.Model):
        return settings
    inputs, outputs = (
        tuple(found for name in names if (found := matching(name, spec)))
        for names in (declared_inputs(model), declared_outputs(model))
    )
    return replace(settings, inputs=settings.inputs or inputs, outputs=settings.outputs or outputs)


def build(
    plan: Plan,
    source: ModelSource | None,
    twin: ModelSource | bool,
    resumed: RunFolder | None,
    initial: Checkpoint | None,
) -> BuiltModel:
    """Build the model, and reject it before training if it does not fit the data or could not be deployed.

    Args:
        resumed: the run to load the network from, unless `source` builds it. Building it again could give
            another network, since the default or the data's statistics may have changed.
        initial: weights to start from.
    """
    keras.utils.set_random_seed(plan.settings.seed)
    if resumed and source is None:
        model = load_model(Checkpoints(resumed).network)
        ports = Signature.from_json(resumed.record["signature"]).inputs
        input_fields = dict(zip(declared_inputs(model), (port.name for port in ports), strict=False))
    else:
        model, input_fields = make_model(source or build_network, plan.task, plan.settings)
    signature = _with_meaning(checked_signature(model, plan.task, input_fields, plan.settings), plan)
    if resumed and source is not None:
        check_same_network(model, resumed)
    if initial:
        load_weights(model, initial.arrays, f"--init-from {plan.settings.init_from}")
        for name, head in heads_of(model, signature).items():
            head.adapt(plan.task.labels[name])
    own_twin = None if isinstance(twin, bool) else make_model(twin, plan.task, plan.settings)[0]
    if resumed and twin is True and Checkpoints(resumed).own_twin.exists():
        own_twin = load_model(Checkpoints(resumed).own_twin)
    deployed = model, signature
    if embeddings := plan.embeddings:
        if own_twin is not None:
            raise StreamtrainError(
                "a run on embedded episodes cannot have a twin of your own. Leave out --twin."
            )
        deployed = attached(*deployed, cameras_in(embeddings.record["cameras"]), embeddings.path / ENCODER)
    sample = None if plan.task.embedded else plan.sample
    built = BuiltModel(
        model, signature, source is None, twin is not False, own_twin, deployed, sample, plan.task.encoders
    )
    with user_code.reporting("trying the model"):
        if built.has_twin:
            built.twin(untrained=True)
        else:
            copy_model(model, check=lambda copy: traced(copy, signature.inputs))
    return built


def _with_meaning(signature: Signature, plan: Plan) -> Signature:
    """The signature with the rate, and with the names, units and demonstrated values of the columns."""
    reader = plan.train.reader
    metadata = metadata_of(reader.loader)
    spec = described(reader.source_spec, metadata)
    spec = {GOAL_PREFIX + name: it for name, it in spec.items()} | spec
    labels = {it.name: joined_spec([Selection(it.field, it.part)], spec) for it in reader.outputs}
    named = Signature(
        tuple(replace(it, names=spec[it.name].names, units=spec[it.name].units) for it in signature.inputs),
        tuple(
            replace(it, names=labels[it.name].names, units=labels[it.name].units) for it in signature.outputs
        ),
        metadata.rate,
        alignment=live_alignment(reader.loader, [port.name for port in signature.inputs]),
    )
    return with_demonstrated(named, plan.task, plan.task.sample)


def checked_signature(
    model: keras.Model, task: Task, input_fields: dict[str, str], settings: Settings
) -> Signature:
    """The model's signature. Raises if the model does not fit the task or settings, or cannot be trained."""
    if isinstance(model, Twin):
        reject_training()
    for layer in all_layers(model):
        if getattr(layer, "stateful", False):
            raise StreamtrainError(
                f"layer {layer.name!r} is stateful, as a twin's are, so it would carry one episode into the "
                "next. Train with stateful=False: the stateful twin is derived for you."
            )
    replace_time_distributed(model)
    with user_code.reporting("calling the model"):
        signature = bind(model, task, input_fields).executing(settings.execute, settings.ensemble)
    signature = replace(signature, inputs=tuple(_with_text(it, task, settings) for it in signature.inputs))
    if not model.trainable_weights:
        raise StreamtrainError("the model has no trainable weights")
    for name, kind in _NEEDED_LAYERS.items():
        if getattr(settings, name) and not layers_of(model, kind):
            raise StreamtrainError(
                f"{flag(name)} works through a Blueprint's vectors and pictures, "
                "which this model does not use"
            )
    if layers_of(model, keras.layers.Lambda):
        warn("a Lambda layer puts Python code in the model files, so loading them will need safe_mode=False")
    return signature


def _with_text(port: InputPort, task: Task, settings: Settings) -> InputPort:
    encoder = task.encoders.get(port.name)
    return replace(port, text=encoder.coding, optional=settings.text_dropout > 0) if encoder else port


def outline(model: keras.Model) -> list[dict[str, Any]]:
    """The class and scalar config values of each layer, for detecting a changed network on resume."""
    found = []
    for layer in all_layers(model):
        is_built_in = type(layer).__module__.startswith("keras.") and not isinstance(layer, keras.Model)
        config = layer.get_config() if is_built_in else {}
        plain = {key: it for key, it in config.items() if isinstance(it, str | int | float) and key != "name"}
        found.append({"kind": type(layer).__name__, **plain})
    return found


def check_same_network(model: keras.Model, run: RunFolder) -> None:
    """Raise if the model differs from the run's. Config keys that a later Keras has added are ignored."""
    before, now = json.loads(Checkpoints(run).outline.read_bytes()), outline(model)
    changes = [f"it had {len(before)} layers, now {len(now)}"] if len(before) != len(now) else []
    for old, new in zip(before, now, strict=False):
        changes += [
            f"a {old['kind']}'s {key} was {old[key]}, now {new[key]}"
            for key in old
            if new.get(key, old[key]) != old[key]
        ]
    if changes:
        raise StreamtrainError(
            f"the network of {run.path} cannot change in mid-run: {changes[0]}. Start a new run."
        )


def _call(function: Callable[..., Any], *arguments: Any) -> keras.Model:
    name = getattr(function, "__name__", "the model function")
    with user_code.reporting(f"{name}()"):
        model = function(*arguments)
    if not isinstance(model, keras.Model):
        raise StreamtrainError(f"{name}() must return a keras.Model, not {type(model).__name__}")
    return model


def make_model(source: ModelSource, task: Task, settings: Settings) -> tuple[keras.Model, dict[str, str]]:
    """The model, and the field of each input that came from a blueprint."""
    if isinstance(source, keras.Model):
        return source, {}
    blueprint = Blueprint(task, settings)
    model = build_network(blueprint) if source is build_network else _call(source, blueprint)
    return model, {tensor.name: name for name, tensor in blueprint.inputs.items()}
