"""Find the settings that feed a user's model fastest, one setting at a time."""

import math
import shlex
import tempfile
from dataclasses import replace
from typing import Any

from harness import tuning_trials
from harness.isolation import ForkServers
from harness.output import table
from streamtrain.settings.definitions import Settings
from streamtrain.settings.options import flag
from streamtrain.stream.memory import capacity
from streamtrain.stream.platform import usable_cores

_MIB = 1 << 20
_NEAR_BEST = 0.9  # a cheaper setting wins if it reaches this share of the best rate
_HEADROOM = 2  # loaders share the cores with the model, so alone they should be this much faster than it
_MIN_SPEEDUP = 1.25  # the speed-up for which a cache, or another batch size, is advised
_MAX_WAIT = 0.25  # share of training time; with a tiny model, handing over batches alone can cost this
_MAX_EPISODES = 2000


class Tuner:
    """Measures alternatives for one setting at a time, and keeps the best.

    Attributes:
        settings: the best settings so far.
    """

    def __init__(self, servers: ForkServers, settings: Settings, seconds: float, cache_home: str) -> None:
        self._servers, self._given, self._seconds, self._cache_home = servers, settings, seconds, cache_home
        self.data = data = self._call("tensorflow", tuning_trials.describe, settings)
        self.settings = replace(
            settings, batch_size=data["batch_size"], window=data["window"], workers=usable_cores(), cache=0
        )
        self.trials: list[dict[str, Any]] = []
        self._rows = math.ceil(data["mean_length"] / data["window"]) if data["window"] else 1

    def choose_batch_size(self) -> float:
        """Choose the batch size, and return the model's steps per second at that size."""
        default = self.settings.batch_size
        sizes = [default] if self._given.batch_size else sorted({max(1, default // 2), default, 2 * default})
        model = self._call(
            "tensorflow", tuning_trials.model_rates, self.settings, self._rows, sizes, self._seconds
        )
        both = {}
        for size in sizes:
            both[size] = min(model[size], self._try(f"--batch-size {size}", batch_size=size))
            self.trials[-1]["model_steps_per_second"] = model[size]
        best = max(both, key=both.__getitem__)
        size = best if both[best] > _MIN_SPEEDUP * both[default] else default
        self.settings = replace(self.settings, batch_size=size)
        return model[size]

    def choose_workers(self, model_rate: float) -> float:
        """Choose the number of loaders, and return their steps per second.

        `--workers 0` is measured but never chosen, since its loading cannot overlap with training.
        """
        cores = usable_cores()
        counts = sorted({0, cores, cores + 1, *(2**power for power in range(cores.bit_length()))})
        rates = {count: self._try(f"--workers {count}", workers=count) for count in counts}
        del rates[0]
        return self._adopt("workers", rates, _HEADROOM * model_rate)

    def choose_buffer(self) -> float:
        data, workers = self.data, self.settings.workers
        batch_bytes = self.settings.batch_size * (data["window"] or data["longest"]) * data["step_bytes"]
        most = capacity().available // 4
        sizes = sorted(
            {_mib(min(most, n * batch_bytes)) for n in (workers + 2, 2 * workers + 2, 4 * workers + 4)}
        )
        return self._adopt(
            "buffer", {size: self._try(f"--buffer {_text(size)}", buffer=size) for size in sizes}
        )

    def choose_cache(self, rate: float) -> float:
        """Try a cache on as many episodes as one trial can load. Return the rate expected on all episodes."""
        data = self.data
        episode_bytes = data["mean_length"] * data["step_bytes"]
        needed = _mib(1.25 * data["episodes"] * episode_bytes)
        size = min(needed, _mib(capacity().available / 2))
        count = max(1, int(min(rate * self._seconds / data["mean_length"], 0.8 * size / episode_bytes)))
        warm = self._try(f"--cache {_text(size)}, later epochs", count, cache=size)
        held = size / needed
        expected = 1 / (held / warm + (1 - held) / rate)
        if expected < _MIN_SPEEDUP * rate:
            return rate
        self.settings = replace(self.settings, cache=size)
        return expected

    def time_spent(self, rate: float) -> dict[str, dict[str, float]]:
        """Break down a loader's time, and the trainer's in a short `fit` with the chosen settings."""
        stages = self._call("numpy", tuning_trials.stages, self.settings, self.data["fields"], self._seconds)
        two_batches = math.ceil(2 * self.settings.batch_size / self._rows)
        count = max(two_batches, int(rate * self._seconds / self.data["mean_length"]))
        wait = self._call("tensorflow", tuning_trials.data_wait, self.settings, count, self._seconds)
        return {
            "loader": {name: seconds / sum(stages.values()) for name, seconds in stages.items()},
            "trainer": {"wait": wait, "train": 1 - wait},
        }

    def _call(self, framework: str, *call: Any) -> Any:
        return self._servers.call(framework, *call, cache_home=self._cache_home)

    def _try(self, label: str, episodes: int = _MAX_EPISODES, **changes: int) -> float:
        settings = replace(self.settings, **changes)
        fields, cached = self.data["fields"], bool(settings.cache)
        trial = self._call("numpy", tuning_trials.stream, settings, fields, episodes, self._seconds, cached)
        megabytes = trial["steps_per_second"] * self.data["step_bytes"] / 1e6
        self.trials.append({"setting": label, "megabytes_per_second": megabytes, **trial})
        return trial["steps_per_second"]

    def _adopt(self, name: str, rates: dict[int, float], enough: float = math.inf) -> float:
        """Keep the smallest value that is fast enough, or else nearly the fastest. Return its rate."""
        value = min(
            value for value, rate in rates.items() if rate >= min(enough, _NEAR_BEST * max(rates.values()))
        )
        self.settings = replace(self.settings, **{name: value})
        return rates[value]


def tune(servers: ForkServers, settings: Settings, seconds: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache_home:
        tuner = Tuner(servers, settings, seconds, cache_home)
        model_rate = tuner.choose_batch_size()
        tuner.choose_workers(model_rate)
        loading_rate = tuner.choose_cache(tuner.choose_buffer())
        shares = tuner.time_spent(min(model_rate, loading_rate))
    chosen = tuner.settings
    names = ("batch_size", "window", "workers", "buffer", "cache")
    flags = [
        word
        for name in names
        if (value := getattr(chosen, name)) or name != "window" or settings.window == 0
        for word in (flag(name), _text(value) if name in ("buffer", "cache") else str(value))
    ]
    starved = loading_rate < model_rate or shares["trainer"]["wait"] > _MAX_WAIT
    return {
        "data": tuner.data,
        "trials": tuner.trials,
        "time": shares,
        "loading_steps_per_second": loading_rate,
        "model_steps_per_second": model_rate,
        "bottleneck": "loading" if starved else "the model",
        "flags": flags,
    }


def advice(result: dict[str, Any]) -> str:
    header = ["", "steps/s", "MB/s", "first batch, s", "peak MiB", "model alone, steps/s"]
    rows = [
        [
            *(
                trial[key]
                for key in ("setting", "steps_per_second", "megabytes_per_second", "first_batch_seconds")
            ),
            trial["peak_bytes"] // _MIB,
            trial.get("model_steps_per_second"),
        ]
        for trial in result["trials"]
    ]
    loader, trainer = (
        ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
        for shares in result["time"].values()
    )
    return (
        f"{table('Loading ' + ', '.join(result['data']['fields']), header, rows)}\n\n"
        f"A loader's time, without the cache: {loader}\n"
        f"The trainer's time, after the first epoch: {trainer}\n"
        f"The bottleneck is {result['bottleneck']}: the loaders give "
        f"{result['loading_steps_per_second']:,.0f} steps/s, and the model takes "
        f"{result['model_steps_per_second']:,.0f}.\n\n"
        "Flags for `streamtrain fit` (the batch size also changes what is learned):\n"
        f"{shlex.join(result['flags'])}"
    )


def _mib(size: float) -> int:
    return math.ceil(size / _MIB) * _MIB


def _text(size: int) -> str:
    return f"{size // _MIB}MiB" if size else "0"
