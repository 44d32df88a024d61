"""Chooses the devices that train, and mirrors the model on them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import keras
import tensorflow as tf

from streamtrain.errors import StreamtrainError
from streamtrain.models.compat import overriding, recreate_variables, seed_generators
from streamtrain.models.interception import layers_of
from streamtrain.settings.definitions import Settings
from streamtrain.stream.platform import usable_cores
from streamtrain.training.distributed.group import WorkerGroup
from streamtrain.training.gpu import unused_card_advice


def hide_gpus() -> None:
    try:
        tf.config.set_visible_devices([], "GPU")
    except RuntimeError:
        raise StreamtrainError(
            "`cpu_only` comes too late: TensorFlow has already initialised the GPUs. Give a function that "
            "builds the model, or set CUDA_VISIBLE_DEVICES to nothing before the program starts."
        ) from None


def strategy_of(group: WorkerGroup, settings: Settings) -> tf.distribute.Strategy:
    """The worker group's strategy if it has one; else one over all GPUs, or over all logical CPUs."""
    if group.strategy is not None:
        return group.strategy
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    if len(devices) == 1 or settings.distribute == "none":
        return tf.distribute.get_strategy()
    return _mirrored_strategy(*(device.name for device in devices))


@cache  # a second one would number its collective operations as the first did, and they would collide
def _mirrored_strategy(*devices: str) -> tf.distribute.Strategy:
    return tf.distribute.MirroredStrategy(list(devices))


def reject_a_scope() -> None:
    if tf.distribute.has_strategy():
        raise StreamtrainError(
            "training cannot run within a strategy's scope, where the twin would be spread over the devices "
            "too. Give Trainer the strategy as `distribute` instead."
        )


def gpu_count() -> int:
    return len(tf.config.get_visible_devices("GPU"))


def only_gpu(strategy: tf.distribute.Strategy) -> str | None:
    """The name of the GPU that gets whole batches, if there is one."""
    return "GPU:0" if gpu_count() and strategy.num_replicas_in_sync == 1 else None


def names(most: int | None = None) -> str:
    """The first `most` GPUs that TensorFlow may use, or else the CPU."""
    gpus = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU")[:most])
    return (
        ", ".join(f"GPU {it.get('device_name', '')}".strip() for it in gpus)
        or f"CPU, {usable_cores()} core(s)"
    )


def advice() -> str:
    """What to do about an NVIDIA card that TensorFlow has not found. Empty if there is none."""
    return "" if tf.config.list_physical_devices("GPU") else unused_card_advice()


def describe(strategy: tf.distribute.Strategy, group: WorkerGroup) -> str:
    """Describe the devices for the run's summary."""
    count, has_gpus = strategy.num_replicas_in_sync, bool(gpu_count())
    if count == 1:
        return names(1)
    machines = f" on {group.size} workers" * (group.size > 1)
    return f"{count} {'GPUs' if has_gpus else 'CPUs'}{machines}, which share each batch"


@contextmanager
def mirrored(model: keras.Model, strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Within the block, each variable of the model has a copy on every device, with the chief's value.

    Keras expects the model to be built in the strategy's scope. This works for a model built anywhere, and
    leaves its copies, such as the twin, undistributed.
    """
    if strategy is tf.distribute.get_strategy():  # the default, for one device
        yield
        return
    with strategy.scope():
        recreate_variables(model)
    try:
        yield
    finally:
        recreate_variables(model)


def per_device_seeds(model: keras.Layer) -> AbstractContextManager[None]:
    """Within the block, each device derives its own dropout and noise from the seeds that all share."""
    return overriding(seed_generators(model), lambda seeds: {"next": partial(_offset_seed, seeds.next)})


def _offset_seed(draw: Any, *args: Any, **kwargs: Any) -> Any:
    seed = draw(*args, **kwargs)
    replica = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, seed.dtype)
    return seed + replica * tf.constant([0, 1 << 40], seed.dtype)


def average_batch_statistics(model: keras.Layer, share: Any) -> None:
    """Average BatchNormalization's moving statistics over devices, weighted by `share` of the batch."""
    statistics = [
        variable
        for layer in layers_of(model, keras.layers.BatchNormalization)
        if layer.trainable
        for variable in (layer.moving_mean, layer.moving_variance)
    ]
    if statistics:
        parts = [variable.value * tf.cast(share, variable.dtype) for variable in statistics]
        means = tf.distribute.get_replica_context().all_reduce("sum", parts)
        for variable, value in zip(statistics, means, strict=True):
            variable.assign(value)
