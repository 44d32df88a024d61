"""The questions that training.py answers. Each study returns the rows of its table."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from harness import measurements, rivals
from harness.contenders import run_ours
from harness.isolation import Hosts
from harness.workloads import Workload

Rows = dict[str, dict[str, Any]]
_WINDOW = 16


@dataclass(frozen=True)
class Bench:
    hosts: Hosts
    workloads: dict[str, Workload]
    repeats: int
    seconds: float
    epochs: int
    image_size: int

    def in_turns(self, *calls: tuple[Any, ...]) -> list[Any]:
        """The median result of each call: a number, or a dict of them."""
        rounds = [[self.hosts.call(*call) for call in calls] for _ in range(self.repeats)]
        return [_median(results) for results in zip(*rounds, strict=True)]


def _median(results: tuple[Any, ...]) -> Any:
    if isinstance(results[0], dict):
        numbers = [key for key, value in results[0].items() if isinstance(value, float)]
        return {key: statistics.median(result[key] for result in results) for key in numbers}
    return statistics.median(results)


def update(bench: Bench) -> Rows:
    """One update of Dense 128, a memory of 128 and two heads, on [16, 100, 40]"""
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    episodes = {
        "observation": normal((16, 100, 40)),
        "action": normal((16, 100, 7)),
        "grip": normal((16, 100)) > 0,
    }
    sides = [("tensorflow", measurements.update)] + [("torch", rivals.torch_update)] * bool(
        find_spec("torch")
    )
    rows = {}
    for memory, target in (("lstm", "at most 1.3"), ("gru", "at most 1")):
        ours, *torch = bench.in_turns(*((*side, episodes, memory, bench.seconds) for side in sides))
        rows[memory] = {
            "ours, ms": 1000 * ours,
            "torch, ms": 1000 * torch[0] if torch else "not installed",
            "ours / torch": ours / torch[0] if torch else None,
            "target": target,
        }
    return rows


def fit(bench: Bench) -> Rows:
    """Whole fit, against a Queue pool with one model.fit() call for each batch"""
    images = bench.workloads["png"]
    rows = {}
    for workload, target in ((bench.workloads["low-dim"], 4), (replace(images, episodes=16), 2)):
        workload.made().warm()
        ours, theirs = (
            bench.hosts.call("tensorflow", run, workload, bench.epochs, bench.image_size)
            for run in (measurements.whole_fit, rivals.fit_per_batch)
        )
        for count in ("updates", "parameters"):
            if ours[count] != theirs[count]:
                raise AssertionError(f"{count} differ: ours {ours[count]}, theirs {theirs[count]}")
        rows[workload.name] = {
            "updates": ours["updates"],
            "ours, s": ours["seconds"],
            "theirs, s": theirs["seconds"],
            "speed-up": theirs["seconds"] / ours["seconds"],
            "ours, ms an update": 1000 * ours["seconds_per_update"],
            "theirs, ms an update": 1000 * theirs["seconds_per_update"],
            "speed-up of updates": theirs["seconds_per_update"] / ours["seconds_per_update"],
            "target": f"at least {target}",
        }
    return rows


def wait(bench: Bench) -> Rows:
    """Share of fit spent waiting for data, after the first epoch"""
    rows = {}
    for name, workload in bench.workloads.items():
        share = bench.hosts.call(
            "tensorflow", measurements.data_wait, workload.made(), bench.image_size, 2 * bench.seconds
        )
        rows[name] = {"data wait, %": 100 * share, "target": "under 2"}
    return rows


def supply(bench: Bench) -> Rows:
    """Steps a second in batches of 256 low-dimensional windows of 16"""
    arguments = bench.workloads["low-dim"].made(), 256, _WINDOW, bench.seconds
    [stream] = bench.in_turns(("numpy", measurements.stream_rate, *arguments))
    rate, model = (
        stream["steps_per_second"],
        bench.hosts.call("tensorflow", measurements.model_rate, *arguments),
    )
    return {
        "low-dim": {"stream": rate, "default model": model, "ratio": rate / model, "target": "at least 10"}
    }


def windows(bench: Bench) -> Rows:
    """Microseconds a step in windows of 16, from short episodes and from ones ten times as long"""
    rows = {}
    for name in ("raw", "png", "video"):
        workload = bench.workloads[name]
        length = _WINDOW * -(-workload.lengths[0] // _WINDOW)
        pair = (
            replace(workload, episodes=count, lengths=(steps, steps)).made()
            for count, steps in ((40, length), (4, 10 * length))
        )
        results = bench.in_turns(
            *(("numpy", measurements.stream_rate, own, 8, _WINDOW, bench.seconds / 2) for own in pair)
        )
        short, long = (1e6 / result["steps_per_second"] for result in results)
        rows[name] = {"short": short, "long": long, "long / short": long / short, "target": "about 1"}
    return rows


def scale(bench: Bench) -> Rows:
    """The first epoch of low-dimensional demos, and of ten times as many"""
    small = replace(bench.workloads["low-dim"], episodes=bench.workloads["low-dim"].episodes // 2)
    pair = small.made(), replace(small, episodes=10 * small.episodes).made()
    results = bench.in_turns(*(("numpy", run_ours, workload, None, 0) for workload in pair))
    columns = {
        "steps/s": "steps_per_second",
        "opening, s": "open_seconds",
        "first batch, s": "first_batch_seconds",
    }
    few, many = ({title: result[key] for title, key in columns.items()} for result in results)
    return {
        f"{pair[0].episodes} episodes": few,
        f"{pair[1].episodes} episodes": many,
        "ratio": {title: many[title] / few[title] for title in columns},
        "target": dict(zip(columns, ("about 1", "at most 10", None), strict=True)),
    }


def idle(bench: Bench) -> Rows:
    """Resident memory of an idle loader"""
    return {
        name: {
            "MB": bench.hosts.call("numpy", measurements.idle_loader_bytes, own.made()) / 1e6,
            "target": "under 80",
        }
        for name, own in bench.workloads.items()
    }


def padding(bench: Bench) -> Rows:
    """Padding, in percent of a batch, where lengths vary threefold"""
    workload = bench.workloads["low-dim"].made()
    plain, sorted_ = (
        100 * bench.hosts.call("numpy", measurements.padding_share, workload, on) for on in (False, True)
    )
    return {"low-dim": {"shuffled": plain, "by length": sorted_, "target": "under 10"}}


STUDIES: dict[str, Callable[[Bench], Rows]] = {
    study.__name__: study for study in (update, fit, wait, supply, windows, scale, idle, padding)
}
