"""Who takes part, and one timed epoch of each."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import psutil

import streamtrain as st
from harness import peers
from harness.clock import Lap, consume, delivered, warm_up
from harness.readers import OurReader, PlainReader, epoch_order
from harness.workloads import Workload

ENDLESS = 10**6  # epochs
_MANY_EPOCHS = 2000  # as good as that, where the batches are listed
OURS, KEPT, LATER, LIMIT = "streamtrain", "streamtrain-kept", "streamtrain-later", "limit"

Trial = dict[str, Any]


@dataclass(frozen=True)
class Contender:
    """Attributes:
    epoch: None for streamtrain itself.
    swept: whether its best number of workers is searched for. Otherwise it gets one for each core.
    patience: its share of the time limit. Those that no target refers to are cut short sooner.
    """

    label: str
    framework: str
    epoch: Callable[..., peers.Epoch] | None = None
    our_reader: bool = False
    swept: bool = False
    patience: float = 1.0

    @property
    def is_installed(self) -> bool:
        return find_spec(self.framework) is not None


CONTENDERS = {
    OURS: Contender("streamtrain, first run", "numpy"),
    KEPT: Contender("streamtrain, index kept", "numpy"),
    "queue": Contender("multiprocessing.Queue", "numpy", peers.queue, patience=0.25),
    "pydataset": Contender("Keras PyDataset", "tensorflow", peers.pydataset, patience=0.25),
    "tf.data": Contender("tf.data", "tensorflow", peers.tf_data, patience=0.25),
    "torch": Contender("torch, plain reader", "torch", peers.torch_loader, swept=True),
    "torch-ours": Contender("torch, our reader", "torch", peers.torch_loader, our_reader=True, swept=True),
    "grain": Contender("Grain, plain reader", "grain", peers.grain_loader, swept=True, patience=0.25),
    "grain-ours": Contender("Grain, our reader", "grain", peers.grain_loader, our_reader=True, swept=True),
    LIMIT: Contender("limit: only read and decode", "numpy", peers.limit, our_reader=True),
}
LABELS = {name: contender.label for name, contender in CONTENDERS.items()}
LABELS = {OURS: LABELS[OURS], KEPT: LABELS[KEPT], LATER: "streamtrain, later epochs"} | LABELS


def run_peer(name: str, workload: Workload, workers: int, seconds: float) -> Trial:
    contender, order = CONTENDERS[name], epoch_order(workload)
    assert contender.epoch is not None
    began = time.perf_counter()
    reader = OurReader(workload.open()) if contender.our_reader else PlainReader(workload)
    opened = time.perf_counter()
    with closing(contender.epoch(reader, order, workers)) as epoch:
        lap = consume(epoch, len(order), workers, seconds)
    return _trial(workload, lap, workers, began, opened)


def run_ours(workload: Workload, workers: int | None, later_seconds: float) -> Trial:
    """The first epoch of a long run, which also fills the cache; then whole epochs for `later_seconds`."""
    count = len(epoch_order(workload))
    began = time.perf_counter()
    dataset = workload.open()
    opened = time.perf_counter()
    with st.EpisodeStream(dataset, workload.batch_size, epochs=ENDLESS, workers=workers) as stream:
        deliveries = delivered(stream)
        laps = [consume(deliveries, count)]
        while laps[-1].end - laps[0].end < later_seconds:
            laps.append(consume(deliveries, count))
        loaders = len(psutil.Process().children()) if workers is None else workers
    trial = _trial(workload, laps[0], loaders, began, opened)
    if later := laps[1:]:
        seconds = later[-1].end - laps[0].end
        trial["later"] = {
            "workers": loaders,
            "steps_per_second": sum(lap.steps for lap in later) / seconds,
            "epoch_seconds": seconds / len(later),
            "complete": True,
            "steps": later[-1].steps,
            "checksum": later[-1].checksum,
        }
    return trial


def steady_rate(name: str, workload: Workload, workers: int, seconds: float) -> float:
    """Steps a second of streamtrain with no cache, or of plain torch, once all loaders are under way."""
    order = list(epoch_order(workload)) * _MANY_EPOCHS
    if name == OURS:
        source = st.EpisodeStream(
            workload.open(), workload.batch_size, epochs=_MANY_EPOCHS, workers=workers, cache_bytes=0
        )
        deliveries = delivered(source)
    else:
        source = deliveries = peers.torch_loader(PlainReader(workload), order, workers)
    with closing(source):
        warm_up(deliveries, workers, seconds)
        return consume(deliveries, len(order), workers, seconds).rate(workers)


def _trial(workload: Workload, lap: Lap, workers: int, began: float, opened: float) -> Trial:
    rate, missing = lap.rate(workers), sum(workload.episode_lengths()) - lap.steps
    return {
        "workers": workers,
        "steps_per_second": rate,
        "steps_per_second_after_first_batch": lap.rate_after(1),
        "steps_per_second_after_first_round": lap.rate_after(workers),
        "open_seconds": opened - began,
        "first_batch_seconds": lap.arrivals[0].time - opened,
        "epoch_seconds": lap.end - began + missing / rate,  # opening and start-up included
        "complete": len(lap.arrivals) == len(epoch_order(workload)),
        "steps": lap.steps,
        "checksum": lap.checksum,
    }
