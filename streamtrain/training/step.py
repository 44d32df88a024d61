"""The compiled training step, and the compiled passes that run a model without updating it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamtrain.data.fields import Spec
from streamtrain.errors import StreamtrainError, listing
from streamtrain.models.acceleration import accelerated, cheaper_noise, prepare_xla
from streamtrain.models.compat import skip_gradient_reduction, without_checks
from streamtrain.models.layers.padding import ignoring_padding, real_steps
from streamtrain.stream.batch import Batch, staged
from streamtrain.training.distributed.devices import average_batch_statistics, gpu_count, per_device_seeds
from streamtrain.training.ema import MovingAverage
from streamtrain.training.objective import REAL, TARGET, Objective
from streamtrain.training.optimization import apply_gradients

_PASS_BYTES = 8 << 20  # of inputs per pass. A camera's activations take forty times as much.
_BACKGROUND_BYTES = 8 << 20  # a larger batch is not worth keeping while the next one is held too


class Update:
    """The results of an update. They stay on the device until one is read, which waits for the update."""

    def __init__(self, packed: Callable[[], Any]) -> None:
        self._packed = packed

    @cached_property
    def _values(self) -> np.ndarray:
        return self._packed().numpy()

    @property
    def loss(self) -> float:
        """With the model's own penalties."""
        return float(self._values[0])

    @property
    def gradient_norm(self) -> float:
        """Before clipping."""
        return float(self._values[1])

    @property
    def totals(self) -> np.ndarray:
        """`[2, terms]`: sums and counts."""
        return self._values[2:].reshape(2, -1)


def _shared(arrays: Mapping[str, np.ndarray]) -> list[Any]:
    return [tf.experimental.dlpack.from_dlpack(array.__dlpack__()) for array in arrays.values()]


def copied_to(device: str, arrays: Mapping[str, np.ndarray]) -> list[Any]:
    """A `Feed`'s `stage`: copies the next batch to the device while it works on the present one."""
    with tf.device(device):
        return [tf.identity(tensor) for tensor in _shared(arrays)]


def as_tensors(batch: Batch) -> list[Any]:
    """The batch as tensors that share its memory. Its shared-memory slot is not reused while they exist."""
    return [*(staged(batch) or _shared(batch)), tf.constant(batch.mask), tf.constant(batch.loss_mask)]


def _compiled(function: Callable[..., Any], spec: Spec, *extra: tf.TensorSpec, xla: bool = False) -> Any:
    """Trace `function(batch, *extra)` once, for any B and T. XLA compiles it again for each B and T."""
    specs = {name: tf.TensorSpec((None, None, *field.shape), field.dtype) for name, field in spec.items()}
    specs |= dict.fromkeys((REAL, TARGET), tf.TensorSpec((None, None), tf.bool))

    def by_name(tensors: list[Any], *rest: Any) -> Any:
        return function(dict(zip(specs, tensors, strict=True)), *rest)

    signature = [list(specs.values()), *extra]
    return tf.function(by_name, input_signature=signature, autograph=False, jit_compile=xla or None)


def cause_of(error: tf.errors.OpError) -> str:
    """The useful line of a TensorFlow error, without the stack trace of the operation's creation."""
    lines = re.split(r"\t \[\[|\nThe error could be|\nAdditional GRPC", error.message)[0].strip().splitlines()
    return re.sub(r"\{\{function_node .*?\}\} ", "", lines[-1]) if lines else type(error).__name__


@contextmanager
def _naming_episodes(batch: Batch) -> Iterator[None]:
    try:
        yield
    except (tf.errors.InvalidArgumentError, tf.errors.ResourceExhaustedError) as error:
        cause = cause_of(error)
        if isinstance(error, tf.errors.ResourceExhaustedError):
            cause += ". Lower --batch-size or --window."
        raise StreamtrainError(
            f"the model fails on the episodes {listing(dict.fromkeys(batch.episode_keys))}: {cause}"
        ) from error


class TrainStep:
    """One update of the weights, under the distribution strategy in whose scope this object is created.

    Each machine passes its own rows of the batch. Each term is divided by its count over all devices, so
    the result depends neither on padding nor on how the batch is split.

    Args:
        background: on one CPU, run a small batch's update in a thread, while the caller gets the next batch
            ready. Read the last `Update` before touching the weights.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: keras.Optimizer,
        objective: Objective,
        spec: Spec,
        clip_norm: float,
        precision: str = "float32",
        chunk: int = 0,
        average: MovingAverage | None = None,
        background: bool = False,
    ) -> None:
        self._average = average
        self._model = model
        self._optimizer = optimizer
        self._objective = objective
        self._clip_norm = clip_norm
        self._accelerated = partial(accelerated, model, precision, chunk, bool(objective.fixed_shape))
        self._strategy = tf.distribute.get_strategy()
        self._is_distributed = self._strategy.num_replicas_in_sync > 1
        # We sum the gradients over devices before clipping them. Keras would sum them a second time.
        skip_gradient_reduction(optimizer)
        self.compiled = _compiled(
            self._update, spec, tf.TensorSpec((), tf.float32), xla=bool(objective.fixed_shape)
        )
        if objective.fixed_shape or chunk:
            prepare_xla()
        is_alone = not (tf.distribute.has_strategy() or gpu_count())
        self._thread = ThreadPoolExecutor(1, "streamtrain-update") if background and is_alone else None
        self._running: Future[Any] | None = None

    @cached_property
    def _traced(self) -> Callable[..., Any]:
        with cheaper_noise() if self._objective.fixed_shape else nullcontext():
            return without_checks(self.compiled.get_concrete_function())

    def __call__(self, batch: Batch, rate_factor: float = 1.0) -> Update:
        tensors, fixed = as_tensors(batch), self._objective.fixed_shape
        if missing := fixed and fixed[0] - len(batch.mask):  # a short batch would be compiled again
            tensors = [tf.concat([it, tf.zeros((missing, *it.shape[1:]), it.dtype)], 0) for it in tensors]
        function = self.compiled if tf.config.functions_run_eagerly() else self._traced
        run = partial(self._run, batch, function, tensors, tf.constant(rate_factor, tf.float32))
        if self._running:
            self._running.result()
        if self._thread and sum(array.nbytes for array in batch.values()) <= _BACKGROUND_BYTES:
            self._running = self._thread.submit(run)
            return Update(self._running.result)
        packed = run()
        return Update(lambda: packed)

    def _run(self, batch: Batch, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with _naming_episodes(batch):
                return function(*arguments)
        except (tf.errors.UnimplementedError, tf.errors.InternalError, tf.errors.NotFoundError) as error:
            cause, fixed = cause_of(error), self._objective.fixed_shape
            flag = "--no-deterministic" if "determin" in cause.lower() else "--no-compile" if fixed else None
            if flag is None:
                raise
            raise StreamtrainError(f"TensorFlow cannot run the update: {cause}. Try {flag}.") from error

    def _update(self, batch: dict[str, Any], rate_factor: Any) -> Any:
        strategy, model = self._strategy, self._model
        # The schedule scales the optimiser's rate for this update alone, so callbacks may still set it.
        rate = self._optimizer.learning_rate
        base = tf.identity(rate.value)
        rate.assign(base * rate_factor)
        # Devices are traced in alternating threads, so the layers are patched once here, for all of them.
        with (
            self._accelerated(),
            ignoring_padding(model),
            per_device_seeds(model) if self._is_distributed else nullcontext(),
        ):
            results = strategy.run(self._replica_update, (_split_among_devices(strategy, batch),))
        rate.assign(base)
        if self._average is not None:
            self._average.update(self._optimizer.iterations)
        return strategy.experimental_local_results(results)[0]

    def _replica_update(self, batch: dict[str, Any]) -> Any:
        replica = tf.distribute.get_replica_context()
        weights, variables = self._objective.weights, self._model.trainable_variables
        with tf.GradientTape() as tape:
            with real_steps(batch[REAL]):
                terms, _ = self._objective(batch, training=True)
            penalties = [tf.cast(tf.reduce_sum(penalty), tf.float64) for penalty in self._model.losses]
            sums, sizes = zip(*(terms[name].sum_and_count() for name in weights), strict=True)
            rows = tf.math.count_nonzero(tf.reduce_any(batch[TARGET], axis=1), dtype=tf.int32)
            own = tf.cast([*sizes, rows], tf.float64)
            counts = replica.all_reduce("sum", own)
            share = own[-1] / tf.maximum(counts[-1], 1)  # Keras takes a penalty as a mean over the rows
            parts = [
                weight * sums[index] / tf.maximum(counts[index], 1)
                for index, weight in enumerate(weights.values())
                if weight
            ]
            loss = tf.add_n(parts + [penalty * share for penalty in penalties])
        found = tape.gradient(loss, variables)
        variables = [it for it, gradient in zip(variables, found, strict=True) if gradient is not None]
        gradients = replica.all_reduce("sum", [tf.convert_to_tensor(it) for it in found if it is not None])
        norm = tf.linalg.global_norm(gradients)
        scale = self._clip_norm / tf.maximum(norm, self._clip_norm) if self._clip_norm else 1.0
        apply_gradients(self._optimizer, [gradient * scale for gradient in gradients], variables)
        if self._is_distributed:
            average_batch_statistics(self._model, share)
        totals = replica.all_reduce("sum", tf.stack([loss, *sums]))
        return tf.concat([[totals[0], tf.cast(norm, tf.float64)], totals[1:], counts[:-1]], axis=0)


def _split_among_devices(strategy: tf.distribute.Strategy, batch: dict[str, Any]) -> Any:
    """Split a machine's rows among its devices. A device with none runs the first row, with no targets."""
    if strategy.num_replicas_in_sync == 1 or (count := len(strategy.extended.worker_devices)) == 1:
        return batch
    rows = tf.shape(batch[REAL])[0]

    def part(context: Any) -> dict[str, Any]:
        place = context.replica_id_in_sync_group % count
        first, stop = (-(-rows * end // count) for end in (place, place + 1))
        is_spare = first == stop
        first, stop = tf.where(is_spare, 0, first), tf.where(is_spare, 1, stop)
        own = {name: tensor[first:stop] for name, tensor in batch.items()}
        return own | {TARGET: own[TARGET] & ~is_spare}

    return strategy.experimental_distribute_values_from_function(part)


def _measuring(model: keras.Layer, function: Callable[..., Any], spec: Spec) -> Any:
    def run(batch: dict[str, Any]) -> Any:
        with accelerated(model, "float32", chunk=0), ignoring_padding(model), real_steps(batch[REAL]):
            return function(batch)

    return _compiled(run, spec)


class MeasureStep:
    def __init__(self, model: keras.Model, objective: Objective, spec: Spec) -> None:
        self.objective = objective
        self._compiled = _measuring(model, self._measure, spec)

    def __call__(self, batch: Batch) -> tuple[np.ndarray, dict[str, Any]]:
        """Sums and counts for each row, `[B, 2, terms]`, and the predictions."""
        with _naming_episodes(batch):
            totals, predictions = self._compiled(as_tensors(batch))
        return totals.numpy(), predictions

    def _measure(self, batch: dict[str, Any]) -> Any:
        terms, predictions = self.objective(batch, training=False)
        totals = []
        for name in self.objective.weights:
            values = tf.cast(terms[name].values, tf.float64)
            both = tf.stack([values, tf.ones_like(values)], axis=1)
            totals.append(tf.math.unsorted_segment_sum(both, terms[name].rows, tf.shape(batch[REAL])[0]))
        return tf.stack(totals, axis=2), predictions


class EpisodePass:
    """Runs a function from a batch to `[B, T]` tensors over whole episodes that are in memory."""

    def __init__(self, model: keras.Layer, function: Callable[..., Any], spec: Spec) -> None:
        self._spec = spec
        self._compiled = _measuring(model, function, spec)

    def __call__(self, episodes: Sequence[Mapping[str, np.ndarray]]) -> Iterator[list[np.ndarray]]:
        """Yield each episode's results, as long as its longest field. Shorter fields are zero-padded."""
        lengths = [max(len(episode[name]) for name in self._spec) for episode in episodes]
        row_bytes = max(lengths) * sum(field.step_bytes for field in self._spec.values())
        size = max(1, _PASS_BYTES // row_bytes)
        for first in range(0, len(episodes), size):
            own = lengths[first : first + size]
            real = np.arange(max(own)) < np.array(own)[:, None]
            arrays = [np.zeros((*real.shape, *field.shape), field.dtype) for field in self._spec.values()]
            for row, episode in enumerate(episodes[first : first + size]):
                for array, name in zip(arrays, self._spec, strict=True):
                    array[row, : len(episode[name])] = episode[name]
            results = [it.numpy() for it in self._compiled([*arrays, real, real])]
            yield from ([it[row, :length] for it in results] for row, length in enumerate(own))
