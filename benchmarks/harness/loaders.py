"""The loaders that are compared, and one timed epoch of each."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import psutil

import streamtrain as st
from harness import other_loaders
from harness.consumer import TimedBatches, consume, delivered, warm_up
from harness.readers import OurReader, PlainReader, epoch_order
from harness.workloads import Workload

ENDLESS = 10**6  # epochs
_MANY_EPOCHS = 2000  # in place of ENDLESS, where all batches are listed in advance
OURS, INDEXED, LATER, LIMIT = "streamtrain", "streamtrain-kept", "streamtrain-later", "limit"

Trial = dict[str, Any]


@dataclass(frozen=True)
class ComparedLoader:
    """One row of the comparison.

    Attributes:
        epoch: the function that loads one epoch; None for streamtrain itself.
        swept: whether its best number of workers is searched for. Otherwise it gets one per core.
        time_share: its share of the time limit. It is lower for the loaders that no ratio refers to.
    """

    label: str
    framework: str
    epoch: Callable[..., other_loaders.Epoch] | None = None
    our_reader: bool = False
    swept: bool = False
    time_share: float = 1.0

    @property
    def is_installed(self) -> bool:
        return find_spec(self.framework) is not None


LOADERS = {
    OURS: ComparedLoader("streamtrain, first run", "numpy"),
    INDEXED: ComparedLoader("streamtrain, index kept", "numpy"),
    "queue": ComparedLoader("multiprocessing.Queue", "numpy", other_loaders.queue, time_share=0.25),
    "pydataset": ComparedLoader("Keras PyDataset", "tensorflow", other_loaders.pydataset, time_share=0.25),
    "tf.data": ComparedLoader("tf.data", "tensorflow", other_loaders.tf_data, time_share=0.25),
    "torch": ComparedLoader("torch, plain reader", "torch", other_loaders.torch_loader, swept=True),
    "torch-ours": ComparedLoader(
        "torch, our reader", "torch", other_loaders.torch_loader, our_reader=True, swept=True
    ),
    "grain": ComparedLoader(
        "Grain, plain reader", "grain", other_loaders.grain_loader, swept=True, time_share=0.25
    ),
    "grain-ours": ComparedLoader(
        "Grain, our reader", "grain", other_loaders.grain_loader, our_reader=True, swept=True
    ),
    LIMIT: ComparedLoader("limit: only read and decode", "numpy", other_loaders.limit, our_reader=True),
}
LABELS = {name: loader.label for name, loader in LOADERS.items()}
LABELS = {OURS: LABELS[OURS], INDEXED: LABELS[INDEXED], LATER: "streamtrain, later epochs"} | LABELS


def time_other_loader(name: str, workload: Workload, workers: int, seconds: float) -> Trial:
    loader, order = LOADERS[name], epoch_order(workload)
    assert loader.epoch is not None
    began = time.perf_counter()
    reader = OurReader(workload.open()) if loader.our_reader else PlainReader(workload)
    opened = time.perf_counter()
    with closing(loader.epoch(reader, order, workers)) as epoch:
        timed = consume(epoch, len(order), workers, seconds)
    return _trial(workload, timed, workers, began, opened)


def time_streamtrain(workload: Workload, workers: int | None, later_seconds: float) -> Trial:
    """Time the first epoch of a long run, which fills the cache, and then epochs for `later_seconds`."""
    count = len(epoch_order(workload))
    began = time.perf_counter()
    dataset = workload.open()
    opened = time.perf_counter()
    with st.EpisodeStream(dataset, workload.batch_size, epochs=ENDLESS, workers=workers) as stream:
        deliveries = delivered(stream)
        epochs = [consume(deliveries, count)]
        while epochs[-1].end - epochs[0].end < later_seconds:
            epochs.append(consume(deliveries, count))
        loaders = len(psutil.Process().children()) if workers is None else workers
    trial = _trial(workload, epochs[0], loaders, began, opened)
    if later := epochs[1:]:
        seconds = later[-1].end - epochs[0].end
        trial["later"] = {
            "workers": loaders,
            "steps_per_second": sum(timed.steps for timed in later) / seconds,
            "epoch_seconds": seconds / len(later),
            "complete": True,
            "steps": later[-1].steps,
            "checksum": later[-1].checksum,
        }
    return trial


def steady_rate(name: str, workload: Workload, workers: int, seconds: float) -> float:
    """Measure steps per second of streamtrain (no cache) or plain torch, once all workers have started."""
    order = list(epoch_order(workload)) * _MANY_EPOCHS
    if name == OURS:
        source = st.EpisodeStream(
            workload.open(), workload.batch_size, epochs=_MANY_EPOCHS, workers=workers, cache_bytes=0
        )
        deliveries = delivered(source)
    else:
        source = deliveries = other_loaders.torch_loader(PlainReader(workload), order, workers)
    with closing(source):
        warm_up(deliveries, workers, seconds)
        return consume(deliveries, len(order), workers, seconds).rate(workers)


def _trial(workload: Workload, timed: TimedBatches, workers: int, began: float, opened: float) -> Trial:
    rate, missing = timed.rate(workers), sum(workload.episode_lengths()) - timed.steps
    return {
        "workers": workers,
        "steps_per_second": rate,
        "steps_per_second_after_first_batch": timed.rate_after(1),
        "steps_per_second_after_first_round": timed.rate_after(workers),
        "open_seconds": opened - began,
        "first_batch_seconds": timed.arrivals[0].time - opened,
        "epoch_seconds": timed.end - began + missing / rate,  # opening and start-up included
        "complete": len(timed.arrivals) == len(epoch_order(workload)),
        "steps": timed.steps,
        "checksum": timed.checksum,
    }
