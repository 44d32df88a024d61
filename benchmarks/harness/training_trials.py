"""The measurements of streamtrain for training.py. Each function runs in a process of its own."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import streamtrain as st
from harness.baseline_training import fit_times
from harness.consumer import consume, delivered, warm_up
from harness.loaders import ENDLESS
from harness.updates import time_updates, time_waiting
from harness.workloads import Workload, at_most
from streamtrain.settings.definitions import Settings
from streamtrain.stream.platform import usable_cores


def _task(workload: Workload) -> dict[str, Any]:
    return {"inputs": workload.fields[:-1], "outputs": workload.fields[-1:], "history": 1}


def model_rate(workload: Workload, batch_size: int, window: int, seconds: float) -> float:
    dataset = at_most(workload.open(), batch_size)
    settings = Settings(window=window, **_task(workload))
    return time_updates(dataset, settings, [batch_size], seconds)[0]["steps_per_second"]


def whole_fit(workload: Workload, epochs: int, image_size: int) -> dict[str, float]:
    """Time a whole `fit`: the episode checks, training, twin, checkpoints, final evaluation and report."""
    import keras

    ends: list[float] = []
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        trainer = st.Trainer(
            workload.path,
            run_dir=Path(folder) / "run",
            callbacks=[
                keras.callbacks.LambdaCallback(
                    on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
                )
            ],
            quiet=True,
            epochs=epochs,
            batch_size=workload.batch_size,
            image_size=image_size,
            val_fraction=0,
            **_task(workload),
        )
        trainer.fit()
        return fit_times(began, ends, trainer.model)


def data_wait(workload: Workload, image_size: int, seconds: float) -> float:
    """Measure the data wait. Images use windows of a few episodes, for short epochs with many updates."""
    dataset, settings = workload.open(), {"batch_size": workload.batch_size}
    if workload.cameras:
        dataset, settings = dataset.sample(8), {"batch_size": 8, "window": 16, "image_size": image_size}
    else:
        dataset = at_most(dataset, 16 * workload.batch_size)
    return time_waiting(dataset, settings | _task(workload), seconds)


def stream_rate(workload: Workload, batch_size: int, window: int | None, seconds: float) -> dict[str, float]:
    """Time a stream without the cache, which would hide the cost of reading."""
    began = time.perf_counter()
    dataset = workload.open()
    opened, workers = time.perf_counter(), usable_cores()
    options = {"epochs": ENDLESS, "window": window, "workers": workers, "cache_bytes": 0}
    with st.EpisodeStream(dataset, batch_size, **options) as stream:
        deliveries = delivered(stream)
        first = warm_up(deliveries, workers, seconds)
        timed = consume(deliveries, len(stream), workers, seconds)
    return {
        "steps_per_second": timed.rate(workers),
        "open_seconds": opened - began,
        "first_batch_seconds": first.arrivals[0].time - opened,
    }


def idle_loader_bytes(workload: Workload) -> int:
    """Measure a loader's resident memory, shared libraries included, after one batch of one step."""
    with st.EpisodeStream(workload.open(), 1, window=1, workers=1, cache_bytes=0) as stream:
        next(stream)
        time.sleep(0.2)
        return max(child.memory_info().rss for child in psutil.Process().children())


def padding_share(workload: Workload, by_length: bool) -> float:
    with st.EpisodeStream(workload.open(), workload.batch_size, workers=0, by_length=by_length) as stream:
        real, total = np.sum([(batch.mask.sum(), batch.mask.size) for batch in stream], axis=0)
    return float(1 - real / total)
