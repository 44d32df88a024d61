"""What a batch will take, and whether that fits the memory budget."""

import math
from typing import TYPE_CHECKING, NamedTuple

from streamtrain.data.examples import ExampleReader
from streamtrain.data.fields import image_layout, shrunk
from streamtrain.errors import StreamtrainError
from streamtrain.settings.definitions import Settings
from streamtrain.stream.memory import capacity
from streamtrain.stream.watch import RamWatch
from streamtrain.units import format_bytes

if TYPE_CHECKING:
    from streamtrain.planning.plan import Plan
    from streamtrain.training.distributed.group import WorkerGroup

_CAMERA_BYTES = 128  # of the default encoder's activations and gradients, per pixel
_TUNED_BACKBONE_BYTES = 1024  # the same for a small ResNet that is trained too
_COMPILATION_BYTES = 100 << 20  # that tracing the steps and drawing the report still add
_BUFFER_SHARE = 0.4  # of what is left over, at most, for batches loaded ahead
_USED_SHARE = 0.6  # and for those and the cache together


def working_bytes(reader: ExampleReader, settings: Settings) -> int:
    """A rough figure for the activations and gradients of one step of a batch in the default network."""
    width = 4 * sum(settings.dense) + settings.layers * settings.units * (
        4 if settings.memory == "none" else 24
    )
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
        else:
            total += 12 * field.size * (settings.history or 1)
    return total


class MemoryBudget(NamedTuple):
    buffer: int  # bytes for the batches that are loaded ahead
    cache: int  # and for a cache in memory


def divide_budget(
    plan: "Plan", watch: RamWatch, workers: int, default_network: bool, group: "WorkerGroup"
) -> MemoryBudget:
    """Divide what the program and one update leave of the budget. Refuses a batch that cannot fit at all.

    The activations of a user's own model are unknown, so only the RAM watch guards against those.
    """
    settings, reader = plan.settings, plan.train.reader
    length, key = max(
        pair for split in plan.splits for pair in zip(split.scan.lengths, split.scan.keys, strict=True)
    )
    samplers = [
        split.sampler(settings, split is plan.train, group) for split in plan.splits if split.scan.keys
    ]
    steps = max(sampler.most_rows * (sampler.longest or 0) for sampler in samplers)
    batch = steps * reader.step_bytes
    needed = 2 * batch + (steps * working_bytes(reader, settings) if default_network else 0)
    used = watch.look().used + _COMPILATION_BYTES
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
    held, key = max(split.scan.heaviest for split in plan.splits)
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
