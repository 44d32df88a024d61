"""Checks that a twin gives what its sequence model gives, and finds the layer at fault if not."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from streamtrain.data.text import FIRST_WORD
from streamtrain.errors import StreamtrainError, listing
from streamtrain.models.binding import declared_inputs, declared_outputs, matching, predict
from streamtrain.models.compat import all_layers, overriding
from streamtrain.models.heads.base import class_of
from streamtrain.models.interception import intercepting, layers_of
from streamtrain.models.layers.core import output_scalings
from streamtrain.models.twin.memory import Memory, steps_to_check
from streamtrain.models.twin.reference import expected_actions
from streamtrain.models.twin.stepping import CannotStepError, Stepper
from streamtrain.runtime.policy import draw_noise, noise_generator
from streamtrain.runtime.signature import RAW_SUFFIX, Arrays, OutputPort, Signature

TOLERANCE = 1e-5  # absolute for values up to 1, and relative for larger ones, like float32's own rounding
_PROBE_STEPS, _PROBE_BYTES = 48, 16 << 20
_MOST_EAGER_STEPS = 40  # tracing a recurrent model takes about as long as running this many steps eagerly


def probes(model: keras.Model, signature: Signature, episode: Arrays | None, thorough: bool) -> list[Arrays]:
    """Two input sequences to check a twin on, so that the reset between them is checked too."""
    rng = np.random.default_rng(0)
    step_bytes = sum(math.prod(port.shape) * np.dtype(port.dtype).itemsize for port in signature.inputs)
    length = min(_PROBE_STEPS, max(12, _PROBE_BYTES // step_bytes))
    noise = random_sequence(signature, length, rng)
    episode = episode or noise
    mixed = resampled(episode, max(length if thorough else 4, steps_to_check(model)), rng)
    return [mixed, noise] if thorough else [episode, mixed]


def resampled(sequence: Arrays, length: int, rng: np.random.Generator) -> Arrays:
    """A sequence of steps that are drawn at random from another."""
    picks = rng.integers(steps_in(sequence), size=length)
    return {name: rows[picks] for name, rows in sequence.items()}


def random_sequence(signature: Signature, length: int, rng: np.random.Generator) -> Arrays:
    sequence = {}
    for port in signature.inputs:
        shape, kind = (length, *port.shape), np.dtype(port.dtype).kind
        high = 256 if port.dtype == "uint8" and len(port.shape) > 1 else 2  # 256 for images
        values: np.ndarray
        values = rng.normal(size=shape) if kind == "f" else rng.integers(high, size=shape, dtype=np.uint8)
        if port.text and port.text.words:
            values = rng.integers(FIRST_WORD + len(port.text.words), size=shape)
        values[[0, 9, 10]] = 0  # steps that a Masking layer skips
        sequence[port.name] = values.astype(port.dtype)
    return sequence


@contextmanager
def randomized_zeros(model: keras.Model) -> Iterator[None]:
    """Within the block, the weights that are all zero are small and random instead."""
    rng = np.random.default_rng(0)
    zeros = [weight for weight in model.trainable_weights if not np.any(weight.numpy())]
    for weight in zeros:
        weight.assign(rng.normal(scale=0.05, size=weight.shape))
    try:
        yield
    finally:
        for weight in zeros:
            weight.assign(np.zeros(weight.shape))


class Played(NamedTuple):
    """The inputs and results of running a policy step by step. Every array is `[T, ...]`."""

    given: Arrays  # observations and noise
    raw: Arrays
    actions: Arrays


def outputs_by_step(policy: Any, sequence: Arrays, seed: int) -> list[Arrays]:
    """Each step's outputs. The inputs may be random, so their range is not checked."""
    policy._warned.update(sequence)
    policy.reset(seed)
    return [policy(dict(zip(sequence, row, strict=True))) for row in zip(*sequence.values(), strict=True)]


def played_by(policy: Any, signature: Signature, sequence: Arrays, seed: int = 0) -> Played:
    """Run a policy that also gives its raw outputs through a sequence, as a robot would."""
    steps = outputs_by_step(policy, sequence, seed)
    rng = noise_generator(seed)
    noise = [draw_noise(signature, rng) for _ in steps]
    given = sequence | {name: np.concatenate([step[name] for step in noise]) for name in noise[0]}
    found = {name: np.stack([step[name] for step in steps]) for name in steps[0]}
    actions = {port.name: found[port.name] for port in signature.outputs}
    return Played(given, {name: found.get(name + RAW_SUFFIX, found[name]) for name in actions}, actions)


class Difference(NamedTuple):
    what: Literal["output", "action", "plan"]
    name: str
    size: float
    allowed: float

    @property
    def is_excessive(self) -> bool:
        return not self.size <= self.allowed

    def __str__(self) -> str:
        return (
            f"{self.what} {self.name!r} differs from the sequence model's by {self.size:.2g}, "
            f"and {self.allowed:g} is allowed"
        )


@contextmanager
def full_precision() -> Iterator[None]:
    """Within the block, a GPU does not round float32 factors to TF32, whose errors would fail a check."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


@full_precision()
def check(
    model: keras.Model,
    signature: Signature,
    sequences: Sequence[Arrays],
    play: Callable[[Arrays], Played],
    stepped: keras.Model | None,
) -> None:
    """Raise unless a twin matches the sequence model on each sequence.

    Args:
        play: runs the twin on a sequence.
        stepped: the twin's copy of the model, in which to find the faulty layer; None for a user's own twin.
    """
    for sequence, expected in zip(sequences, raw_outputs(model, signature, sequences), strict=True):
        for found in differences(model, signature, expected, play(sequence), TOLERANCE):
            if not found.is_excessive:
                continue
            if found.what == "action":
                raise StreamtrainError(f"the twin does not act as the model does: {found}")
            if stepped is None:
                raise StreamtrainError(f"your twin does not match the model: {found}")
            raise CannotStepError(_first_to_differ(stepped, signature, sequence), str(found))


def raw_outputs(model: keras.Model, signature: Signature, sequences: Sequence[Arrays]) -> list[Arrays]:
    """The sequence model's `[T, ...]` outputs for each sequence."""
    ports = signature.inputs

    def run(*tensors: Any) -> dict[str, Any]:
        return predict(model, signature, {it.name: x for it, x in zip(ports, tensors, strict=True)}, False)

    if layers_of(model, keras.layers.RNN) and sum(map(steps_in, sequences)) > _MOST_EAGER_STEPS:
        specs = [tf.TensorSpec((1, None, *port.shape), port.dtype) for port in ports]
        run = tf.function(run, input_signature=specs, autograph=False)
    with _on_the_cpu(model):
        found = [run(*(tf.constant(sequence[port.name][None]) for port in ports)) for sequence in sequences]
    return [{name: rows[0].numpy() for name, rows in outputs.items()} for outputs in found]


@contextmanager
def _on_the_cpu(model: keras.Model) -> Iterator[None]:
    """Keras calls cuDNN whichever device is selected."""
    recurrent = [layer for layer in all_layers(model) if hasattr(layer, "use_cudnn")]
    with overriding(recurrent, lambda _: {"use_cudnn": False}), tf.device("CPU"):
        yield


def differences(
    model: keras.Model, signature: Signature, expected: Arrays, played: Played, tolerance: float
) -> Iterator[Difference]:
    """Compare the raw outputs with the `expected` ones, then the actions with those that they imply.

    With two stages, rounding that tips a close choice between classes or modes is not taken for a fault.
    """
    for port in signature.outputs:
        units = () if port.noise or port.decoded else _units(model, port)
        size = gap(expected[port.name], played.raw[port.name], *units)
        yield Difference("output", port.name, size, tolerance)
    wanted = expected_actions(model, signature, played.raw, played.given)
    for port in signature.outputs:
        size = action_gap(model, port, wanted[port.name], played.actions[port.name])
        yield Difference("action", port.name, size, max(tolerance, class_of(port).tolerance))


@contextmanager
def blaming_a_layer(model: keras.Model, signature: Signature, sequence: Arrays) -> Iterator[None]:
    """If taking a single step fails within the block, raise an error that names the layer."""
    try:
        yield
    except Exception as error:
        layer = _first_to_differ(model, signature, sequence)
        looks_ahead = isinstance(layer, keras.layers.Bidirectional) or getattr(layer, "go_backwards", False)
        why = "it reads the future" if looks_ahead else "it fails on one step"
        raise CannotStepError(layer, why) from error


def copy_weights(model: keras.Model, own: keras.Model) -> None:
    """Copy weights to a user's twin, by layer name or else in order. It may also have state variables."""
    free = list(own.weights)
    for weight in model.weights:
        alike = [it for it in free if (it.shape, it.trainable) == (weight.shape, weight.trainable)]
        tail = weight.path.split("/")[-2:]
        ranked = sorted(alike, key=lambda it: (it.path != weight.path, it.path.split("/")[-2:] != tail))
        if not ranked:
            raise StreamtrainError(f"your twin has no weight of shape {weight.shape} to take {weight.path}")
        ranked[0].assign(weight)
        free = [other for other in free if other is not ranked[0]]


def rebind(signature: Signature, model: keras.Model, own: keras.Model) -> Signature:
    """The signature, reordered for a user's twin. Its inputs and outputs must be named as the model's."""
    ports = dict(
        zip(declared_inputs(model) or [port.name for port in signature.inputs], signature.inputs, strict=True)
    )
    names = (
        [matching(name, ports) for name in declared_inputs(own) or ports] if len(ports) > 1 else list(ports)
    )
    if set(names) != set(ports):
        raise StreamtrainError(f"your twin must have the model's inputs, by the same names: {listing(ports)}")
    theirs = declared_outputs(own)
    keyed = bool(theirs) and isinstance(own.output, dict)
    outputs = []
    for port in signature.outputs:
        found = theirs[0] if len(theirs) == 1 else matching(port.name, theirs)
        outputs.append(port if found is None else replace(port, key=found if keyed else theirs.index(found)))
    return replace(signature, inputs=tuple(ports[name] for name in names if name), outputs=tuple(outputs))


def steps_in(sequence: Arrays) -> int:
    return len(next(iter(sequence.values())))


def batch_of_one(sequence: Arrays, steps: slice) -> dict[str, Any]:
    """Some steps of a sequence, as `[1, T, ...]` tensors."""
    return {name: tf.constant(rows[None, steps]) for name, rows in sequence.items()}


def action_gap(model: keras.Model, port: OutputPort, expected: np.ndarray, found: np.ndarray) -> float:
    """The `gap` between actions. They may come from any step of a chunk, so its largest unit is used."""
    mean, unit = (np.broadcast_to(part, port.label_shape) for part in _units(model, port))
    return gap(expected, found, *((mean[0], unit.max(axis=0)) if port.chunk else (mean, unit)))


def _units(model: keras.Model, port: OutputPort) -> tuple[Any, Any]:
    scaling = output_scalings(model).get(port.name)
    return (scaling.mean.numpy(), scaling.unit.numpy()) if scaling else (0.0, 1.0)


def gap(expected: np.ndarray, found: np.ndarray, mean: Any = 0.0, unit: Any = 1.0) -> float:
    """The largest difference beyond rounding error, in normalised units.

    An offset or a small unit in the data must not hide a fault, so `mean` and `unit` are undone first.
    """
    if expected.shape != found.shape or not np.array_equal(np.isfinite(expected), np.isfinite(found)):
        return np.inf
    rounding = 2 * np.finfo(expected.dtype).eps if expected.dtype.kind == "f" else 0
    expected, found = (
        np.where(np.isfinite(part), part.astype(np.float64), mean) for part in (expected, found)
    )
    difference = (np.abs(expected - found) - rounding * np.abs(expected)) / unit
    return float(difference.max(initial=0) / np.abs((expected - mean) / unit).max(initial=1))


class _Recorder:
    """Records the first output of each operation, in the order in which the calls end."""

    def __init__(self, model: keras.Model) -> None:
        layers = all_layers(model)
        found = [*layers, *(step for layer in layers for step in getattr(layer, "operations", ()))]
        # The parts of a recurrent cell or a memory layer are called differently in a step and in a sequence.
        # Those of an attention layer have names that the user has not chosen.
        inside = {id(it) for layer in layers_of(model, keras.layers.RNN) for it in all_layers(layer.cell)}
        wholes = layers_of(model, (Memory, keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention))
        inside |= {id(it) for layer in wholes for it in all_layers(layer)[1:]}
        self.operations = list({id(step): step for step in found if id(step) not in inside}.values())
        self.calls: list[tuple[keras.Operation, np.ndarray]] = []
        self.failed: keras.Operation | None = None

    def __call__(
        self, operation: keras.Operation, call: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        try:
            result = call(*args, **kwargs)
        except Exception:
            self.failed = self.failed or operation
            raise
        self.calls.append((operation, np.asarray(keras.tree.flatten(result)[0])))
        return result


def _first_to_differ(model: keras.Model, signature: Signature, sequence: Arrays) -> keras.Operation:
    """The first operation that fails on single steps, or that gives other values than on the sequence."""
    whole = _Recorder(model)
    with _on_the_cpu(model), intercepting(whole.operations, whole):
        predict(model, signature, batch_of_one(sequence, slice(None)), training=False)
    state, steps = None, []
    for t in range(steps_in(sequence)):
        stepper, recorder = Stepper(state, 1), _Recorder(model)
        try:
            with stepper.over(model), intercepting(recorder.operations, recorder):
                predict(model, signature, batch_of_one(sequence, slice(t, t + 1)), training=False)
        except Exception:
            return recorder.failed or model
        state = stepper.state
        steps.append(recorder.calls)
    for (operation, expected), *parts in zip(whole.calls, *steps, strict=False):
        if not _agrees(expected, [values for _, values in parts]):
            return operation
    return model


def _agrees(expected: np.ndarray, steps: list[np.ndarray]) -> bool:
    """Whether the steps match the sequence. Time is the axis where shapes differ; without one, each must."""
    if expected.ndim != steps[0].ndim:
        return False
    axes = [axis for axis, size in enumerate(expected.shape) if size != steps[0].shape[axis]]
    candidates = [np.concatenate(steps, axes[0])] if axes else steps
    return all(gap(expected, candidate) <= TOLERANCE for candidate in candidates)
