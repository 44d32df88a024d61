"""Runs every loader on one workload, in alternating order, and takes the medians."""

import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from harness.isolation import ForkServers, TrialError
from harness.loaders import INDEXED, LATER, LIMIT, LOADERS, OURS, Trial, time_other_loader, time_streamtrain
from harness.workloads import Workload
from harness.writers import written
from streamtrain.stream.platform import usable_cores

_SWEEP_SHARE = 1 / 8  # share of the time limit for each trial of a worker sweep
_MEASURES = ("steps_per_second", "open_seconds", "first_batch_seconds", "epoch_seconds")


def compare(
    servers: ForkServers,
    workload: Workload,
    names: Sequence[str],
    repeats: int,
    seconds: float,
    workers: int | None,
    later_seconds: float,
) -> dict[str, Any]:
    """Return each loader's medians, trials and failures.

    `workers` applies to streamtrain only, and `later_seconds` is how long its later epochs are timed.
    """
    written(workload).warm()
    names = [name for name in names if name != INDEXED or workload.is_hdf5]  # only HDF5 has an index
    trials: dict[str, list[Trial]] = defaultdict(list)
    sweeps: dict[str, dict[int, float]] = {}
    failures: dict[str, str] = {}

    def run(name: str, cache_home: str) -> Trial:
        loader = LOADERS[name]
        if name == OURS:
            return servers.call("numpy", time_streamtrain, workload, workers, later_seconds)
        if name == INDEXED:
            if not trials[name]:
                servers.call("numpy", time_streamtrain, workload, workers, 0, cache_home=cache_home)
            return servers.call("numpy", time_streamtrain, workload, workers, 0, cache_home=cache_home)
        if loader.swept and name not in sweeps:
            sweeps[name] = _sweep(servers, name, workload, seconds * _SWEEP_SHARE)
        count = max(sweeps[name], key=sweeps[name].__getitem__) if loader.swept else usable_cores()
        return servers.call(
            loader.framework, time_other_loader, name, workload, count, seconds * loader.time_share
        )

    with tempfile.TemporaryDirectory() as cache_home:
        for repeat in range(repeats):
            print(f"{workload.name}: round {repeat + 1} of {repeats}", file=sys.stderr)
            for name in [name for name in (names[::-1] if repeat % 2 else names) if name not in failures]:
                try:
                    trial = run(name, cache_home)
                except TrialError as error:
                    failures[name] = str(error)
                    continue
                if (later := trial.pop("later", None)) and name == OURS:
                    trials[LATER].append(later)
                trials[name].append(trial)
    rows = {name: _summary(own, sweeps.get(name)) for name, own in trials.items() if own}
    steps = sum(workload.episode_lengths())
    return {"episodes": workload.episodes, "steps": steps, "rows": rows, "failures": failures} | {
        "mismatches": _mismatches(trials, steps)
    }


def _sweep(servers: ForkServers, name: str, workload: Workload, seconds: float) -> dict[int, float]:
    """Measure steps per second by number of workers. Half the cores cannot be best for decoding."""
    cores = usable_cores()
    counts = {0, cores, cores + max(1, cores // 2)} | (set() if workload.is_decoded else {cores // 2})
    framework = LOADERS[name].framework
    return {
        count: servers.call(framework, time_other_loader, name, workload, count, seconds)["steps_per_second"]
        for count in sorted(counts)
    }


def _summary(trials: list[Trial], sweep: dict[int, float] | None) -> dict[str, Any]:
    medians = {
        key: statistics.median(trial[key] for trial in trials) for key in _MEASURES if key in trials[0]
    }
    complete = all(trial["complete"] for trial in trials)
    return {
        **medians,
        "workers": trials[0]["workers"],
        "complete": complete,
        "sweep": sweep,
        "trials": trials,
    }


def _mismatches(trials: dict[str, list[Trial]], steps: int) -> list[str]:
    """Name the loaders whose complete epochs have the wrong step count or an unusual checksum.

    The read-only limit delivers no data, so only its steps are compared.
    """
    whole = [(name, trial) for name, own in trials.items() for trial in own if trial["complete"]]
    sums = [trial["checksum"] for name, trial in whole if name != LIMIT]
    return sorted(
        {
            name
            for name, trial in whole
            if trial["steps"] != steps or (name != LIMIT and trial["checksum"] != statistics.mode(sums))
        }
    )
