"""Every private name of Keras and TensorFlow that streamtrain uses. No other module may use one.

A release may rename any of them, and an override of a renamed method would silently do nothing. So the
names are checked at import, and tests/models/test_compat.py shows that each still does what we need.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf

from streamtrain.errors import StreamtrainError

_TESTED_VERSIONS = "Keras 3.15 and 3.16 on TensorFlow 2.22"
_COMPILED = "keras.src.trainers.compile_utils"
_CONSTANTS = "tensorflow.python.framework.convert_to_constants"
_CONTEXT = "tensorflow.python.eager.context"
_FUNCTIONS = "tensorflow.python.eager.polymorphic_function.concrete_function"
_SLURM = "tensorflow.python.distribute.cluster_resolver.slurm_cluster_resolver"

# By owner: a module or class, or one of the sample objects that `check_names` makes.
PRIVATE_NAMES = {
    "layer": ("_flatten_layers", "_layers", "_seed_generators", "_inbound_nodes", "_outbound_nodes"),
    "tensor": ("_keras_history",),
    "context": ("_context_handle",),
    "names that Adam uses": ("_momentums", "_velocities"),
    "names that an optimiser sets": ("_learning_rate",),
    "names that weight decay uses": ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"),
    "names that compile sets": ("_compile_loss", "_compile_metrics"),
    "names that a compiled loss sets": ("_user_loss_weights",),
    "names that compiled metrics set": ("_user_metrics", "_user_weighted_metrics"),
    "keras:Variable": ("_initialize",),
    "keras:Optimizer": ("_all_reduce_sum_gradients", "_get_variable_index"),
    "keras:callbacks.EarlyStopping": ("_set_monitor_op",),
    f"{_FUNCTIONS}:ConcreteFunction": ("_call_flat",),
    _CONSTANTS: ("convert_variables_to_constants_v2",),
    _SLURM: ("expand_hostlist", "expand_tasks_per_node"),
}


def check_names() -> None:
    """Raise if a private name is missing. This creates no tensor, so TensorFlow does not start."""
    layer = keras.layers.Identity(name="sample", dtype="float32")
    samples = {
        "layer": lambda: layer,
        "tensor": lambda: layer(keras.KerasTensor((1,), name="sample")),
        "context": lambda: resolve_name(_CONTEXT).context(),
        "names that Adam uses": lambda: _names_in(keras.optimizers.Adam.update_step),
        "names that an optimiser sets": lambda: _names_in(keras.Optimizer.learning_rate.fset),
        "names that weight decay uses": lambda: _names_in(keras.Optimizer.exclude_from_weight_decay),
        "names that compile sets": lambda: _names_in(keras.Model.compile),
        "names that a compiled loss sets": lambda: _names_in(resolve_name(_COMPILED).CompileLoss.__init__),
        "names that compiled metrics set": lambda: _names_in(resolve_name(_COMPILED).CompileMetrics.__init__),
    }
    for owner, names in PRIVATE_NAMES.items():
        try:
            found = samples[owner]() if owner in samples else resolve_name(owner)
            for name in names:
                getattr(found, name)
        except (ImportError, AttributeError) as error:
            raise StreamtrainError(
                f"streamtrain cannot run with Keras {keras.__version__} on TensorFlow {tf.__version__}: "
                f"{error}. Install tested versions ({_TESTED_VERSIONS}), or upgrade streamtrain."
            ) from error


def _names_in(function: Any) -> SimpleNamespace:
    """The attribute names in a method's code, where making its object would create tensors."""
    return SimpleNamespace(**dict.fromkeys(inspect.unwrap(function).__code__.co_names))


@contextmanager
def overriding(targets: Iterable[Any], values: Callable[[Any], dict[str, Any]]) -> Iterator[None]:
    """Within the block, each target has the attributes `values(target)`.

    They go straight into the instance's dict, because Keras's `__setattr__` would track them as state.
    """
    changes = [(vars(target), values(target)) for target in targets]
    originals = [{name: own[name] for name in new if name in own} for own, new in changes]
    for own, new in changes:
        own.update(new)
    try:
        yield
    finally:
        for (own, new), original in zip(changes, originals, strict=True):
            own.update(original)
            for name in new.keys() - original.keys():
                own.pop(name, None)  # a target may be listed twice


def change_class(layer: keras.Layer, subclass: type[keras.Layer]) -> None:
    """Turn a layer into an instance of a subclass, in place."""
    object.__setattr__(layer, "__class__", subclass)


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer nested in it, each once."""
    return model._flatten_layers()


def first_layer(model: keras.Sequential) -> keras.Layer:
    """The first layer, even if it is the `InputLayer` that `model.layers` leaves out."""
    return model._layers[0]


def seed_generators(model: keras.Layer) -> list[keras.random.SeedGenerator]:
    return [generator for layer in all_layers(model) for generator in layer._seed_generators]


def producer(tensor: keras.KerasTensor) -> tuple[keras.Operation, int, list[keras.KerasTensor]]:
    """The operation that made a symbolic tensor, which of its calls that was, and that call's inputs."""
    operation, call, _ = tensor._keras_history
    return operation, call, operation._inbound_nodes[call].input_tensors


def consumers(tensor: keras.KerasTensor) -> list[keras.Operation]:
    """The operations that were called on a model's symbolic input."""
    return [node.operation for node in producer(tensor)[0]._outbound_nodes]


def taking_any_shape(model: keras.Layer) -> AbstractContextManager[None]:
    """Within the block, functional models do not check their inputs' shapes, so frames may come shrunk."""
    functional = [layer for layer in all_layers(model) if isinstance(layer, keras.Function)]
    return overriding(functional, lambda _: {"_manual_input_spec": None})


def recreate_variables(model: keras.Model) -> None:
    """Give each variable a new `tf.Variable` of the same value, under the current distribution strategy."""
    for variable in model.variables:
        variable._initialize(variable.numpy())
    for part in all_layers(model):
        if isinstance(part, keras.Model):  # its traced functions would keep reading the old variables
            part.predict_function = part.test_function = part.train_function = None


def skip_gradient_reduction(optimizer: keras.Optimizer) -> None:
    """Stop the optimiser from summing gradients across devices, for a caller that has summed them."""
    vars(optimizer)["_all_reduce_sum_gradients"] = list


def adam_moments(optimizer: keras.optimizers.Adam, variable: keras.Variable) -> tuple[Any, Any]:
    """The running means of a variable's gradient and of its square."""
    index = optimizer._get_variable_index(variable)
    return optimizer._momentums[index], optimizer._velocities[index]


def rate_schedule(optimizer: keras.Optimizer) -> Callable[[int], Any] | None:
    rate = optimizer._learning_rate
    return rate if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule) else None


def has_decay_exclusions(optimizer: keras.Optimizer) -> bool:
    return hasattr(optimizer, "_exclude_from_weight_decay")


def copy_decay_exclusions(source: keras.Optimizer, target: keras.Optimizer) -> None:
    """Repeat what `exclude_from_weight_decay` has set, which an optimiser's config lacks."""
    if has_decay_exclusions(source):
        target.exclude_from_weight_decay()
        target._exclude_from_weight_decay = source._exclude_from_weight_decay
        target._exclude_from_weight_decay_pattern = source._exclude_from_weight_decay_pattern


def compiled_with(model: keras.Model) -> dict[str, Any]:
    """The `optimizer`, `loss`, `loss_weights` and `metrics` that were given to `compile`."""
    loss, metrics = model._compile_loss, model._compile_metrics
    return {
        "optimizer": model.optimizer,
        "loss": model.loss,
        "loss_weights": None if loss is None else loss._user_loss_weights,
        "metrics": None if metrics is None else metrics._user_metrics or metrics._user_weighted_metrics,
    }


def without_checks(function: Any) -> Callable[..., Any]:
    """Call a concrete function without matching tensors to its signature, which takes a millisecond."""
    captured = function.captured_inputs
    return lambda *arguments: function._call_flat(tf.nest.flatten(arguments), captured)


def set_monitor_op(callback: keras.callbacks.Callback) -> None:
    """Make a callback derive its comparison from its `mode` now, instead of after the first epoch."""
    callback._set_monitor_op()


def frozen(function: Any) -> Any:
    """A concrete function with constants in place of its variables. The result has a `prune` method."""
    convert = resolve_name(_CONSTANTS).convert_variables_to_constants_v2
    return convert(function, lower_control_flow=False, aggressive_inlining=True)


def tensorflow_has_started() -> bool:
    """Whether TensorFlow has set up its devices, after which it cannot join a cluster."""
    return resolve_name(_CONTEXT).context()._context_handle is not None


def slurm_tasks(nodes: str, tasks_per_node: str) -> list[tuple[str, int]]:
    """Each host and its number of tasks, from Slurm's short forms such as `node[9-10]` and `2(x2)`."""
    slurm = resolve_name(_SLURM)
    return list(zip(slurm.expand_hostlist(nodes), slurm.expand_tasks_per_node(tasks_per_node), strict=True))


check_names()
