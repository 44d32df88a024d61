"""Finds the losses, metrics and optimiser that the user has named, given as objects, or compiled."""

import inspect
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import keras

from streamtrain import user_code
from streamtrain.data.head_kinds import HEAD_KINDS
from streamtrain.errors import StreamtrainError, listing, unknown, warn
from streamtrain.models.binding import keyed, matching, traced
from streamtrain.models.compat import compiled_with
from streamtrain.models.heads.base import class_of
from streamtrain.runtime.signature import OutputPort, Signature
from streamtrain.settings.definitions import OPTIMIZERS, Settings
from streamtrain.settings.own_objects import is_code, is_object, name_and_source, name_objects
from streamtrain.training.optimization import OwnOptimizer
from streamtrain.training.own_terms import OwnMetrics, OwnTerm, is_direct, own_term

_ALIASES = {"acc": "accuracy", "mean_absolute_error": "mae"}  # of the heads' own metrics


@dataclass(frozen=True)
class OwnParts:
    losses: Mapping[str, OwnTerm] = field(default_factory=dict)  # by output
    metrics: OwnMetrics = field(default_factory=dict)
    optimizer: OwnOptimizer | None = None


def own_parts(
    settings: Settings,
    objects: Mapping[str, Any],
    model: keras.Model,
    signature: Signature,
    given: Collection[str] | None,
) -> tuple[Settings, OwnParts]:
    """The parts, and the settings with the values that those imply.

    Args:
        objects: from `name_objects`.
        given: the settings that the user gave, which stay. None for a resumed run, whose settings all stay.
    """
    objects = dict(objects)

    def with_implied(values: Mapping[str, Any]) -> Settings:
        free = {} if given is None else {name: it for name, it in values.items() if name not in given}
        return replace(settings, **free)

    if settings.use_compiled:
        compiled = _compiled_settings(model, signature)
        name_objects(compiled, objects)
        settings = with_implied(compiled)
    elif model.compiled:
        warn(
            "the loss, metrics and optimizer of the model's compile() are not used. "
            "`fit --use-compiled` (use_compiled=True) trains with them."
        )
    optimizer = None
    if settings.optimizer not in OPTIMIZERS:
        source = _source(settings.optimizer, "--optimizer", objects)
        optimizer = OwnOptimizer.of(source, settings.learning_rate)
        settings = with_implied(optimizer.settings)
    return settings, replace(own_terms(settings, objects, model, signature), optimizer=optimizer)


def own_terms(
    settings: Settings, objects: Mapping[str, Any], model: keras.Model, signature: Signature
) -> OwnParts:
    ports = {port.name: port for port in signature.outputs}
    losses: dict[str, OwnTerm] = {}
    metrics: dict[str, dict[str, OwnTerm]] = {}
    for entry in settings.loss:
        name, text = name_and_source(entry)
        for port in _ports(name, ports, "--loss"):
            if port.name in losses:
                raise StreamtrainError(f"--loss gives {port.name} two losses. Write each as NAME=FUNCTION.")
            if not is_direct(port):
                raise StreamtrainError(
                    f"--loss: {port.name}:{port.head} {'is decoded' if port.decoded else 'samples'}, so it "
                    "has no y_pred to train. Give it an mse head, without --decode or rules for its columns."
                )
            losses[port.name] = _term(text, "--loss", objects, port, model, signature)
    for entry in settings.metrics:
        name, text = name_and_source(entry)
        title = name if len(ports) == 1 and not matching(name, ports) else ""
        for port in _ports("" if title else name, ports, "--metrics"):
            own, built_in = metrics.setdefault(port.name, {}), class_of(port).metric_name
            if _ALIASES.get(text.lower(), text.lower()) != built_in:
                word = re.sub(r"\W+", "_", title or _title(text, objects)).strip("_")
                columns = (f"{port.name}_{word}{f'_{number}' * (number > 1)}" for number in count(1))
                taken = {*own, f"{port.name}_{built_in}", f"{port.name}_loss"}
                column = next(it for it in columns if it not in taken)
                own[column] = _term(text, "--metrics", objects, port, model, signature)
    return OwnParts(losses, metrics)


def _title(text: str, objects: Mapping[str, Any]) -> str:
    """Keras numbers the default names in a process, which would rename the columns of a resumed run."""
    if not isinstance(name := getattr(objects.get(text), "name", None), str):
        return text.rpartition(":")[2]
    stem = re.sub(r"_\d+$", "", name)
    return stem if stem.replace("_", "") == type(objects[text]).__name__.lower() else name


def _ports(name: str, ports: Mapping[str, OutputPort], flag: str) -> list[OutputPort]:
    if not name:
        return list(ports.values())
    if (found := matching(name, ports)) is None:
        raise StreamtrainError(f"{flag}: {unknown('output', name, ports)}")
    return [ports[found]]


def _source(text: str, flag: str, objects: Mapping[str, Any]) -> Any:
    if is_code(text):
        return user_code.load(text, flag)
    if is_object(text):
        if text not in objects:
            raise StreamtrainError(
                f"the run was given {text} in Python, as its `{flag[2:]}`. Give that object again."
            )
        return objects[text]
    try:
        return (keras.losses if flag == "--loss" else keras.metrics).get(text)
    except (ValueError, TypeError):
        raise StreamtrainError(
            f"{flag}: Keras has nothing called {text!r}. For a function of your own, write FILE.py:{text}"
        ) from None


def _term(
    text: str,
    flag: str,
    objects: Mapping[str, Any],
    port: OutputPort,
    model: keras.Model,
    signature: Signature,
) -> OwnTerm:
    source, what, is_loss = _source(text, flag, objects), f"{flag} {text}", flag == "--loss"
    with user_code.reporting(what):
        source = source() if inspect.isclass(source) else source
    if not callable(source) or (is_loss and isinstance(source, keras.Metric)):
        raise StreamtrainError(f"{what} must be a function of (y_true, y_pred), not {type(source).__name__}")
    step = port.shape
    if HEAD_KINDS[port.head].labels == "classes":
        step += (keyed(traced(model, signature.inputs).structured_outputs)[port.key].shape[-1],)
    term = own_term(source, port, what)
    term.try_out(step, is_loss)
    return term


def _compiled_settings(model: keras.Model, signature: Signature) -> dict[str, Any]:
    if not model.compiled:
        raise StreamtrainError("--use-compiled needs a model of your own on which compile() has been called")
    values, names = compiled_with(model), {port.key: port.name for port in signature.outputs}
    order = sorted(keyed(traced(model, signature.inputs).structured_outputs))

    def by_output(setting: str) -> dict[str, Any]:
        given = values[setting]
        if isinstance(given, Mapping):
            layers = zip(getattr(model, "output_names", None) or (), order, strict=False)
            known: dict[Any, str] = {layer: names[key] for layer, key in layers if key in names} | names
            return {known.get(key) or str(key): it for key, it in given.items()}
        if not isinstance(given, list | tuple) or (setting == "metrics" and len(order) == 1):
            given = [keras.tree.flatten(given) if setting == "metrics" else given] * len(order)
        if len(given) != len(order):
            raise StreamtrainError(
                f"compile() has {len(given)} value(s) of `{setting}`, for the outputs {listing(order)}"
            )
        return {
            names[key]: it for key, it in zip(order, given, strict=True) if key in names and it is not None
        }

    found = {setting: by_output(setting) for setting in ("loss", "metrics", "loss_weights")}
    return found | ({} if values["optimizer"] is None else {"optimizer": values["optimizer"]})
