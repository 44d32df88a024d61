"""Every contender on one workload, taking turns."""

import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from harness.contenders import CONTENDERS, KEPT, LATER, LIMIT, OURS, Trial, run_ours, run_peer
from harness.isolation import Hosts, TrialError
from harness.workloads import Workload
from streamtrain.stream.platform import usable_cores

_BRIEF_SHARE = 1 / 8  # of the time limit: for each trial of a sweep
_LATER_SECONDS = 0.75
_MEASURES = ("steps_per_second", "open_seconds", "first_batch_seconds", "epoch_seconds")


def compare(
    hosts: Hosts, workload: Workload, names: Sequence[str], repeats: int, seconds: float, workers: int | None
) -> dict[str, Any]:
    """Medians and trials by contender, and what went wrong. `workers` is streamtrain's."""
    workload.made().warm()
    names = [name for name in names if name != KEPT or workload.is_hdf5]  # only HDF5 has an index
    trials: dict[str, list[Trial]] = defaultdict(list)
    sweeps: dict[str, dict[int, float]] = {}
    failures: dict[str, str] = {}

    def run(name: str, home: str) -> Trial:
        contender = CONTENDERS[name]
        if name == OURS:
            return hosts.call("numpy", run_ours, workload, workers, _LATER_SECONDS)
        if name == KEPT:
            if not trials[name]:
                hosts.call("numpy", run_ours, workload, workers, 0, home=home)
            return hosts.call("numpy", run_ours, workload, workers, 0, home=home)
        if contender.swept and name not in sweeps:
            sweeps[name] = _sweep(hosts, name, workload, seconds * _BRIEF_SHARE)
        count = max(sweeps[name], key=sweeps[name].__getitem__) if contender.swept else usable_cores()
        return hosts.call(contender.framework, run_peer, name, workload, count, seconds * contender.patience)

    with tempfile.TemporaryDirectory() as home:
        for repeat in range(repeats):
            print(f"{workload.name}: round {repeat + 1} of {repeats}", file=sys.stderr)
            for name in [name for name in (names[::-1] if repeat % 2 else names) if name not in failures]:
                try:
                    trial = run(name, home)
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


def _sweep(hosts: Hosts, name: str, workload: Workload, seconds: float) -> dict[int, float]:
    """Steps a second by number of workers. Where decoding is the cost, idle cores cannot be best."""
    cores = usable_cores()
    counts = {0, cores, cores + max(1, cores // 2)} | (set() if workload.is_decoded else {cores // 2})
    framework = CONTENDERS[name].framework
    return {
        count: hosts.call(framework, run_peer, name, workload, count, seconds)["steps_per_second"]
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
    """Those whose whole epochs lack steps, or hold other bytes than most. The limit delivers no bytes."""
    whole = [(name, trial) for name, own in trials.items() for trial in own if trial["complete"]]
    sums = [trial["checksum"] for name, trial in whole if name != LIMIT]
    return sorted(
        {
            name
            for name, trial in whole
            if trial["steps"] != steps or (name != LIMIT and trial["checksum"] != statistics.mode(sums))
        }
    )
