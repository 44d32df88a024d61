"""The stateful twin: a copy of the trained model that takes one step at a time."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np
import tensorflow as tf

from streamtrain.data.head_kinds import HEAD_KINDS
from streamtrain.errors import StreamtrainError
from streamtrain.models.acceleration import padding_single_images
from streamtrain.models.binding import build_for, own_signature, predict
from streamtrain.models.compat import all_layers
from streamtrain.models.layers.core import replace_time_distributed, serializable
from streamtrain.models.saving import copy_model
from streamtrain.models.twin import parity
from streamtrain.models.twin.actions import act, acting_parts
from streamtrain.models.twin.memory import remembers
from streamtrain.models.twin.stepping import Stepper
from streamtrain.runtime.policy import draw_noise
from streamtrain.runtime.signature import LIMITED_SUFFIX, Arrays, Signature


class Step(NamedTuple):
    raw: dict[str, Any]  # what the sequence model gives for this step
    actions: dict[str, Any]
    plans: dict[str, Any]  # this and the next are as in `Acted`
    limited: dict[str, Any]
    state: list[Any]


def step_specs(signature: Signature, count: int | None = None) -> dict[str, tf.TensorSpec]:
    """The specs of one step's observations and noise, for `count` episodes."""
    specs = {port.name: tf.TensorSpec((count, *port.shape), port.dtype) for port in signature.inputs}
    return specs | {port.name: tf.TensorSpec((count, *port.shape)) for port in signature.noise}


@serializable
class Twin(keras.Model):
    """A stateful model that takes one step per call, as `[1, 1, ...]` inputs keyed by field.

    It keeps its state until `reset_state()`. For a categorical or binary output it returns logits. For any
    other it returns the action to take now: sampled, absolute rather than relative, and taken from the
    current chunk. It draws any noise that is not among the inputs. An output with limits also has
    `NAME (limited)`.

    Args:
        model: the sequence model.
        keeps_state: `model` is a user's own twin, which takes single steps and keeps its own state.
    """

    def __init__(
        self, model: keras.Model, signature: Signature, keeps_state: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**{"name": "twin", **kwargs, "autocast": False})
        replace_time_distributed(model)
        build_for(model, signature.inputs)
        self.model = model
        self.signature = signature
        self._keeps_state = keeps_state
        blank = {name: tf.zeros(spec.shape, spec.dtype) for name, spec in step_specs(signature, 1).items()}
        if not all(layer.built for layer in all_layers(model)):
            self._step(blank, None)  # Keras builds a subclassed layer by calling it, which would add state
        state = self._step(blank, None).state
        self._memory = [
            self.add_weight(it.shape, "zeros", it.dtype.name, trainable=False, name=f"state_{index}")
            for index, it in enumerate(state)
        ]
        self.built = True
        self.reset_state()

    @property
    def _remembers(self) -> bool:
        """Whether earlier observations reach the network."""
        return self._keeps_state or remembers(self.model)

    def _step(
        self,
        given: Mapping[str, Any],
        state: Sequence[Any] | None,
        pad_images: bool = True,
        between: bool = False,
    ) -> Step:
        """One step of any number of episodes, with explicit state. Tensors are `[B, ...]`, without time.

        Args:
            pad_images: use `padding_single_images`, which speeds up only TensorFlow's own kernels.
            between: take no new chunk, so that the graph needs only the layers that update the memory.
        """
        fields = {port.name: given[port.name][:, None] for port in self.signature.inputs}
        acting_from = len(state or ()) - acting_parts(self.signature)
        stepper = Stepper(state and state[:acting_from], tf.shape(next(iter(fields.values())))[0])
        with (
            nullcontext() if self._keeps_state else stepper.over(self.model),
            padding_single_images(self.model) if pad_images else nullcontext(),
        ):
            outputs = predict(self.model, self.signature, fields, training=False)
        raw = {name: values[:, 0] for name, values in outputs.items()}
        acted = act(self.model, self.signature, raw, given, state and state[acting_from:], between)
        return Step(raw, acted.actions, acted.plans, acted.limited, [*stepper.state, *acted.state])

    def _advance(self, inputs: Mapping[str, Any]) -> Step:
        """Take one step, and update the twin's own state variables."""
        optional = {it.name: tf.ones(it.shape, it.dtype) for it in self.signature.inputs if it.optional}
        inputs = {**optional, **inputs}
        given = {port.name: tf.reshape(inputs[port.name], (1, *port.shape)) for port in self.signature.inputs}
        for port in self.signature.noise:
            shape, draw = (1, *port.shape), getattr(tf.random, port.distribution)
            given[port.name] = tf.reshape(inputs[port.name], shape) if port.name in inputs else draw(shape)
        step = self._step(given, [part.value for part in self._memory])
        for variable, value in zip(self._memory, step.state, strict=True):
            variable.assign(value)
        return step

    def call(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            given, ports = keras.tree.flatten(inputs), self.signature.inputs
            names = (it.name for it in ports if len(given) == len(ports) or not it.optional)
            inputs = dict(zip(names, given, strict=True))
        step = self._advance(inputs)
        return {
            port.name: (step.raw if HEAD_KINDS[port.head].discrete else step.actions)[port.name][:, None]
            for port in self.signature.outputs
        } | {name + LIMITED_SUFFIX: changed[:, None] for name, changed in step.limited.items()}

    def _with_signature(self, signature: Signature) -> "Twin":
        """A twin of the same model and weights, such as one with limits."""
        return Twin(self.model, signature, self._keeps_state, name=self.name)

    def reset_state(self) -> None:
        """Begin a new episode."""
        for variable in self._memory:
            variable.assign(tf.zeros(variable.shape, variable.dtype))
        for layer in all_layers(self.model) if self._keeps_state else ():
            if hasattr(layer, "reset_state"):
                layer.reset_state()

    def compile(self, *args: Any, **kwargs: Any) -> NoReturn:
        reject_training()

    fit = train_on_batch = train_step = compile

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "model": keras.saving.serialize_keras_object(self.model),
            "signature": self.signature.to_json(),
            "keeps_state": self._keeps_state,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Twin":
        model = keras.saving.deserialize_keras_object({**config["model"], "compile_config": None})
        signature = Signature.from_json(keras.saving.deserialize_keras_object(config["signature"]))
        return cls(model, signature, config["keeps_state"], name=config["name"])


def reject_training() -> NoReturn:
    raise StreamtrainError(
        "a twin sees one step at a time, so it cannot be trained. Train the sequence model (model.keras), "
        "and derive a new twin from it."
    )


Player = Callable[[Arrays], parity.Played]


def player_of(twin: Twin) -> Player:
    """A function that resets the twin and runs it through a sequence, one step at a time."""
    advance = tf.function(lambda inputs: twin._advance(inputs)[:2], autograph=False)

    def play(sequence: Arrays) -> parity.Played:
        length = parity.steps_in(sequence)
        given = sequence | draw_noise(twin.signature, np.random.default_rng(0), length)
        twin.reset_state()
        steps = [advance(parity.batch_of_one(given, slice(t, t + 1))) for t in range(length)]
        raw, actions = (
            {name: np.concatenate([step[name] for step in side]) for name in side[0]}
            for side in zip(*steps, strict=True)
        )
        return parity.Played(given, raw, actions)

    return play


def stateful_twin(model: keras.Model) -> Twin:
    """Derive the twin of a Keras model whose inputs are `[B, T, ...]`, and check it against the model.

    The twin has its own copy of the weights. If the model looks ahead or cannot be stepped for another
    reason, the error names the layer.
    """
    replace_time_distributed(model)
    return derive_twin(model, own_signature(model))


def derive_twin(
    model: keras.Model,
    signature: Signature,
    episode: Arrays | None = None,
    own: keras.Model | None = None,
    untrained: bool = False,
    player: Callable[[Twin], Player] = player_of,
) -> Twin:
    """Make the model's twin, and check it against the model step by step.

    Args:
        episode: real `[T, ...]` inputs to check on. Default: random ones.
        own: the user's one-step model, which gets the model's weights. Default: derive one.
        untrained: check with random values in place of all-zero weights, which can hide a fault. The
            returned twin has those values, so discard it.
        player: makes the function that runs the twin for the check.
    """
    # On the CPU, where a single step is faster.
    with tf.device("CPU"), parity.randomized_zeros(model) if untrained else nullcontext():
        probes = parity.probes(model, signature, episode, thorough=untrained or episode is None)
        if own is not None:
            parity.copy_weights(model, own)
            wrapper = Twin(own, parity.rebind(signature, model, own), keeps_state=True)
        else:
            with parity.blaming_a_layer(model, signature, probes[0]):
                wrapper = Twin(model, signature)
        twin = copy_model(wrapper)  # so the check covers saving and loading too
        parity.check(model, signature, probes, player(twin), twin.model if own is None else None)
        twin.reset_state()
    return twin
