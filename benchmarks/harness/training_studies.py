"""The studies of training.py. Each returns the rows of its table, and its docstring is the table's title."""

import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from harness import baseline_training, training_trials, update_cases
from harness.command_trials import fitting, importing
from harness.isolation import ForkServers
from harness.loaders import time_streamtrain
from harness.workloads import Workload
from harness.writers import written

Rows = dict[str, dict[str, Any]]
_WINDOW = 16


@dataclass(frozen=True)
class StudyContext:
    servers: ForkServers
    workloads: dict[str, Workload]
    repeats: int
    seconds: float
    epochs: int
    image_size: int

    def alternating(self, *calls: tuple[Any, ...]) -> list[Any]:
        """Repeat the calls in turn, and return each one's median: a number, or a dict of numbers."""
        rounds = [[self.servers.call(*call) for call in calls] for _ in range(self.repeats)]
        return [_median(results) for results in zip(*rounds, strict=True)]


def _median(results: tuple[Any, ...]) -> Any:
    if isinstance(results[0], dict):
        numbers = [key for key, value in results[0].items() if isinstance(value, float)]
        return {key: statistics.median(result[key] for result in results) for key in numbers}
    return statistics.median(results)


def update(context: StudyContext) -> Rows:
    """Time of one update inside fit, against torch on the same network with its batch in memory"""
    sides = [("tensorflow", update_cases.time_update)] + [("torch", _torch_update)] * bool(find_spec("torch"))
    rows = {}
    for name, case in update_cases.CASES.items():
        ours, *torch = context.alternating(*((*side, name, context.seconds) for side in sides))
        if (
            torch and abs(torch[0]["parameters"] / ours["parameters"] - 1) > 0.01
        ):  # torch's LSTM has two biases
            raise AssertionError(f"the {name} networks differ: ours {ours}, torch's {torch[0]}")
        rows[f"{name}, {case.rows} x {case.steps} steps"] = {
            "ours, ms": 1000 * ours["seconds"],
            "torch, ms": 1000 * torch[0]["seconds"] if torch else "not installed",
            "ours / torch": ours["seconds"] / torch[0]["seconds"] if torch else None,
        }
    return rows


def _torch_update(name: str, seconds: float) -> dict[str, float]:
    from harness.torch_networks import time_update

    return time_update(name, 2 * seconds)


def fit(context: StudyContext) -> Rows:
    """Time of a whole fit, against a Queue pool with one model.fit() call per batch"""
    images = context.workloads["png"]
    rows = {}
    for workload in (context.workloads["low-dim"], replace(images, episodes=16)):
        written(workload).warm()
        ours, theirs = (
            context.servers.call("tensorflow", run, workload, context.epochs, context.image_size)
            for run in (training_trials.whole_fit, baseline_training.fit_per_batch)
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
        }
    return rows


def overhead(context: StudyContext) -> Rows:
    """Time of the fit command on 50 demos apart from its updates, against importing TensorFlow"""
    workload, rows = written(replace(context.workloads["low-dim"], episodes=50)), {}
    for name, flags in (("plain, 10 epochs", "--recipe plain --epochs 10"), ("automatic", "--effort 0.05")):
        rounds = []
        for _ in range(context.repeats):
            with tempfile.TemporaryDirectory() as home:
                rounds.append((fitting(workload, home, *flags.split(), updates=False), importing()))
        ours, imports = map(statistics.median, zip(*rounds, strict=True))
        rows[name] = {"fit, s": ours, "import, s": imports, "fit / import": ours / imports}
    return rows


def cameras(context: StudyContext) -> Rows:
    """Time of the fit command on video of 640x480, against raw frames that already have the network's size"""
    video = replace(context.workloads["video"], episodes=16, is_wide=True)
    large, small = (
        written(replace(video, name=name, side=side))
        for name, side in (("video", 5 * video.side), ("raw", 96))
    )
    flags, rounds = ("--updates", str(max(2, round(500 * context.seconds)))), []
    for _ in range(context.repeats):
        with tempfile.TemporaryDirectory() as home:
            rounds.append([fitting(workload, home, *flags) for workload in (large, large, small)])
    first, second, plain = map(statistics.median, zip(*rounds, strict=True))
    return {
        name: {"video, s": seconds, "small frames, s": plain, "ratio": seconds / plain}
        for name, seconds in (("first run", first), ("second run", second))
    }


def repeat(context: StudyContext) -> Rows:
    """Time of the fit command to its first update on very many episodes, the first time and again"""
    few = context.workloads["low-dim"]
    workload, rounds = written(replace(few, episodes=25 * few.episodes)), []
    flags = "--epoch-updates", "1", "--val-fraction", "0"  # so that the first epoch's line marks the update
    for _ in range(context.repeats):
        with tempfile.TemporaryDirectory() as home:
            rounds.append([fitting(workload, home, *flags, until="epoch 1/") for _ in range(2)])
    first, again = map(statistics.median, zip(*rounds, strict=True))
    return {f"{workload.episodes:,} episodes": {"first, s": first, "again, s": again, "ratio": again / first}}


def wait(context: StudyContext) -> Rows:
    """Share of fit spent waiting for data, after the first epoch"""
    rows = {}
    for name, workload in context.workloads.items():
        share = context.servers.call(
            "tensorflow",
            training_trials.data_wait,
            written(workload),
            context.image_size,
            2 * context.seconds,
        )
        rows[name] = {"data wait, %": 100 * share}
    return rows


def supply(context: StudyContext) -> Rows:
    """Steps per second of the stream and of the model, in batches of 256 low-dimensional windows of 16"""
    arguments = written(context.workloads["low-dim"]), 256, _WINDOW, context.seconds
    [stream] = context.alternating(("numpy", training_trials.stream_rate, *arguments))
    rate, model = (
        stream["steps_per_second"],
        context.servers.call("tensorflow", training_trials.model_rate, *arguments),
    )
    return {"low-dim": {"stream": rate, "default model": model, "ratio": rate / model}}


def windows(context: StudyContext) -> Rows:
    """Microseconds per step in windows of 16, from short episodes and from ones ten times as long"""
    rows = {}
    for name in ("raw", "png", "video"):
        workload = context.workloads[name]
        length = _WINDOW * -(-workload.lengths[0] // _WINDOW)
        pair = (
            written(replace(workload, episodes=count, lengths=(steps, steps)))
            for count, steps in ((40, length), (4, 10 * length))
        )
        results = context.alternating(
            *(("numpy", training_trials.stream_rate, own, 8, _WINDOW, context.seconds / 2) for own in pair)
        )
        short, long = (1e6 / result["steps_per_second"] for result in results)
        rows[name] = {"short": short, "long": long, "long / short": long / short}
    return rows


def scale(context: StudyContext) -> Rows:
    """Speed of the first epoch of low-dimensional demos, and of ten times as many"""
    small = replace(context.workloads["low-dim"], episodes=context.workloads["low-dim"].episodes // 2)
    pair = written(small), written(replace(small, episodes=10 * small.episodes))
    results = context.alternating(*(("numpy", time_streamtrain, workload, None, 0) for workload in pair))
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
    }


def idle(context: StudyContext) -> Rows:
    """Resident memory of an idle loader"""
    return {
        name: {"MB": context.servers.call("numpy", training_trials.idle_loader_bytes, written(own)) / 1e6}
        for name, own in context.workloads.items()
    }


def padding(context: StudyContext) -> Rows:
    """Padding, in percent of a batch, where lengths vary threefold"""
    workload = written(context.workloads["low-dim"])
    plain, sorted_ = (
        100 * context.servers.call("numpy", training_trials.padding_share, workload, on)
        for on in (False, True)
    )
    return {"low-dim": {"shuffled": plain, "by length": sorted_}}


STUDIES: dict[str, Callable[[StudyContext], Rows]] = {
    study.__name__: study
    for study in (update, fit, overhead, cameras, repeat, wait, supply, windows, scale, idle, padding)
}
