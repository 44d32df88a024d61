"""Estimates the RAM that a batch takes, and divides the memory budget."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from streamtrain.data.examples import ExampleReader
from streamtrain.data.fields import image_layout, shrunk
from streamtrain.errors import StreamtrainError
from streamtrain.planning.splits import Split
from streamtrain.settings.definitions import DEFAULT_CONTEXT, Settings
from streamtrain.stream.memory import capacity
from streamtrain.stream.sampler import Sampler
from streamtrain.stream.watch import RamWatch
from streamtrain.units import format_bytes

_CAMERA_BYTES = 128  # of the default encoder's activations and gradients, per pixel
_TUNED_BACKBONE_BYTES = 1024  # the same for a small ResNet that is trained too
_GRID_BYTES = 6000  # the same per cell of a grid
_COMPILATION_BYTES = 100 << 20  # still to be added by tracing the steps and drawing the report
_BUFFER_SHARE = 0.4  # of the spare RAM, at most, for prefetched batches
_USED_SHARE = 0.6  # of the spare RAM, for prefetched batches and the cache together


def working_bytes(reader: ExampleReader, settings: Settings) -> int:
    """Estimate the bytes of activations and gradients for one step of one episode in the default network."""
    width = 4 * sum(settings.dense) + settings.layers * settings.units * (
        4 if settings.memory == "none" else 24
    )
    if settings.memory == "transformer":  # each head's weights for up to two contexts, and their gradients
        width += settings.layers * 32 * (settings.context or DEFAULT_CONTEXT)
    total = 4 * width
    for name in reader.inputs:
        field = reader.spec[name]
        if layout := image_layout(name, field):
            pixels = math.prod(shrunk(field, layout, settings.image_size))
            channels = field.size // math.prod(shrunk(field, layout, max(field.shape)))
            encoder = (
                _TUNED_BACKBONE_BYTES if settings.finetune else _CAMERA_BYTES * (2 if settings.encoder else 1)
            )
            total += int(pixels * (12 * channels * (settings.history or 1) + encoder))
        elif name in settings.grids:
            total += _GRID_BYTES * math.prod(field.shape[:2]) * (settings.history or 1)
        else:
            total += 12 * field.size * (settings.history or 1)
    return total


class MemoryBudget(NamedTuple):
    buffer: int  # bytes for prefetched batches
    cache: int  # bytes for a cache in memory


def divide_budget(
    settings: Settings,
    splits: tuple[Split, Split],
    samplers: Sequence[Sampler],
    watch: RamWatch,
    workers: int,
    activations_in_ram: bool,
) -> MemoryBudget:
    """Divide the RAM that is left after the program and one update. Reject a batch that cannot fit at all.

    Args:
        activations_in_ram: False on a GPU, and for a user's own model, whose activations are unknown. Only
            the RAM watch guards against those.
    """
    reader = splits[0].reader
    length, key = max(
        pair for split in splits for pair in zip(split.scan.lengths, split.scan.keys, strict=True)
    )
    steps = max(sampler.max_rows * (sampler.longest or 0) for sampler in samplers)
    batch = steps * reader.step_bytes
    needed = 2 * batch + (steps * working_bytes(reader, settings) if activations_in_ram else 0)
    used = watch.measure().used + _COMPILATION_BYTES
    room = watch.budget - used
    budget = f"the memory budget of {format_bytes(watch.budget)}"
    if room <= 0:
        raise StreamtrainError(
            f"the program itself takes about {format_bytes(used)}, which leaves no room for a batch of any "
            f"--window or --batch-size in {budget}. Raise --memory-limit."
        )
    if needed > room:
        raise StreamtrainError(
            f"a batch takes about {format_bytes(needed)} to train on, and {budget} has {format_bytes(room)} "
            f"left. The longest episode, {key!r}, has {length:,} steps. Lower --batch-size (now "
            f"{settings.batch_size}) or --window (now "
            f"{settings.window or 'whole episodes'}), or raise --memory-limit."
        )
    # A user's loader holds a whole episode, however small the window is.
    held, key = max(split.scan.heaviest for split in splits)
    whole = held * max(1, workers)
    if needed + whole > room:
        raise StreamtrainError(
            f"episode {key!r} takes {format_bytes(held)} in each loader, whatever --window and --batch-size "
            f"are, and {budget} has {format_bytes(room - needed)} left. Lower --workers, "
            "raise --memory-limit, or list the episode in parts."
        )
    spare = int(min(room, capacity().available) - needed - whole)
    ahead = max(0, min(int(spare * _BUFFER_SHARE), 4 * (workers + 1) * batch))
    buffer = min(settings.buffer or 2 * batch + ahead, 2 * batch + max(0, spare))
    return MemoryBudget(buffer, max(0, int(spare * _USED_SHARE) - ahead))
