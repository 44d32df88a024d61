"""The single measurements that the tuner makes on a user's dataset. Each runs in a process of its own."""

import math
import resource
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import streamtrain as st
from harness.consumer import consume, delivered, warm_up
from harness.loaders import ENDLESS
from harness.readers import OurReader
from harness.updates import plan_for, time_updates, time_waiting
from harness.workloads import at_most
from streamtrain.data.loader import overrides
from streamtrain.planning.sources import open_source
from streamtrain.settings.definitions import Settings
from streamtrain.stream.memory import tree_bytes

_DESCRIBED_EPISODES = 16
_MEMORY_EVERY_SECONDS = 0.25


def describe(settings: Settings) -> dict[str, Any]:
    """Estimate from a few episodes which fields `fit` would read, and the size of its batches."""
    dataset = open_source(settings)
    plan, _ = plan_for(at_most(dataset, _DESCRIBED_EPISODES), settings)
    spec = plan.train.reader.source_spec
    return {
        "episodes": len(dataset),
        "fields": list(spec),
        "step_bytes": sum(field.step_bytes for field in spec.values()),
        "mean_length": float(np.mean(plan.train.scan.lengths)),
        "longest": max(plan.train.scan.lengths),
        "batch_size": plan.settings.batch_size,
        "window": plan.settings.window,
    }


def stream(
    settings: Settings, fields: list[str], episodes: int, seconds: float, after_an_epoch: bool
) -> dict[str, float]:
    """Time a stream that repeats `episodes` episodes, with a consumer that only reads every byte."""
    dataset = at_most(st.Dataset(open_source(settings).loader, fields), episodes)
    readings, over = [tree_bytes()], threading.Event()

    def watch() -> None:
        while not over.wait(_MEMORY_EVERY_SECONDS):
            readings.append(tree_bytes())

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    with st.EpisodeStream(
        dataset,
        settings.batch_size,
        epochs=ENDLESS,
        window=settings.window or None,
        workers=settings.workers,
        buffer_bytes=settings.buffer,
        cache_bytes=settings.cache,
    ) as batches:
        deliveries = delivered(batches)
        first = warm_up(deliveries, settings.workers, seconds)
        if after_an_epoch:
            consume(deliveries, len(batches) // ENDLESS - len(first.arrivals))
        timed = consume(deliveries, len(batches), settings.workers, seconds)
        over.set()
        readings.append(tree_bytes())
    return {
        "steps_per_second": timed.rate(settings.workers),
        "first_batch_seconds": first.arrivals[0].time - began,
        "peak_bytes": max(readings),
    }


def stages(settings: Settings, fields: list[str], seconds: float) -> dict[str, float]:
    """Split a loader's seconds per step into `format`, `read` (kernel or waiting) and `decode` (the rest)."""
    dataset = st.Dataset(open_source(settings).loader, fields)
    spent: Counter[str] = Counter()

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            before = _clocks()
            result = method(*arguments)
            spent["format"] += (change := _clocks() - before)[0]
            spent["format computing"] += change[1]
            return result

        return call

    rng = np.random.default_rng(0) if overrides(dataset.loader, "augment") else None
    for name in ("format", "augment"):
        if overrides(dataset.loader, name):
            setattr(dataset.loader, name, timed(getattr(dataset.loader, name)))
    reader, began, steps, count = OurReader(dataset), _clocks(), 0, 0
    while not steps or (_clocks() - began)[0] < seconds:
        steps += reader.discard(count % len(dataset), rng)
        count += 1
    loading, computing = _clocks() - began - (spent["format"], spent["format computing"])
    decode = float(np.clip(computing, 0, loading))
    return {"read": (loading - decode) / steps, "decode": decode / steps, "format": spent["format"] / steps}


def _clocks() -> np.ndarray:
    return np.array([time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_utime])


def model_rates(settings: Settings, rows: float, sizes: list[int], seconds: float) -> dict[int, float]:
    """Measure the model's steps per second by batch size. One episode fills `rows` rows of a batch."""
    dataset = at_most(open_source(settings), math.ceil(max(sizes) / rows) + 1)
    timings = time_updates(dataset, settings, sizes, seconds)
    return {size: timing["steps_per_second"] for size, timing in zip(sizes, timings, strict=True)}


def data_wait(settings: Settings, episodes: int, seconds: float) -> float:
    values = replace(
        settings, episodes_dir=(), define={}, loader=None, format=None, format_options={}
    ).to_values()
    given = {name: value for name, value in values.items() if value != Settings().to_values()[name]}
    return time_waiting(at_most(open_source(settings), episodes), given, seconds)
