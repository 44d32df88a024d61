"""`compare`: the settings in which runs differ, and their verdicts on episodes that none trained on."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from streamtrain.errors import StreamtrainError
from streamtrain.planning.sources import open_run_episodes
from streamtrain.runs.display import Display
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.verdict import Verdict
from streamtrain.stream.pool import Pool
from streamtrain.workflows.stored_run import StoredRun

_SAME_SPLIT = (
    "Train each run with the same --split-seed N, so that they share their validation episodes, "
    "or give new episodes with --episodes-dir."
)


@dataclass(frozen=True)
class Comparison:
    """The lists have one entry for each run.

    Attributes:
        settings: the values of each setting that differs.
        episodes: the keys of the episodes that no run trained on.
        verdicts: on those episodes; empty if there are none.
        advice: how to get more such episodes, if there are few or none.
    """

    settings: dict[str, list[Any]]
    episodes: list[str]
    verdicts: list[Verdict]
    advice: str


def compare_runs(
    runs: Sequence[RunFolder], given: Mapping[str, Any], checkpoint: str | None, display: Display
) -> Comparison:
    """Compare runs on their own dataset, or on the one that the `given` settings name."""
    for run in runs:
        if run.command != "fit":
            raise StreamtrainError(
                f"{run.path} is a run of `streamtrain {run.command}`, which has no validation episodes. "
                "Measure it with `streamtrain rollout`."
            )
    settings = differing_settings(runs)
    is_own_data = not (given.get("episodes_dir") or given.get("loader"))
    if is_own_data and len({_source_of(run) for run in runs if "cameras" not in run.record}) > 1:
        advice = "The runs were trained on different datasets. Name the episodes to use with --episodes-dir."
        return Comparison(settings, [], [], advice)
    opened = [open_run_episodes(run, given) for run in runs]
    with Pool(opened[0][1].workers, opened[0][1].load_timeout) as pool:
        stored = [StoredRun(pool, run, *pair, checkpoint) for run, pair in zip(runs, opened, strict=True)]
        keys = _in_all([it.dataset.episode_keys for it in stored])
        if is_own_data:  # in other data, the same key may name another episode
            trained = {key for it in stored for key in it.episodes("train")}
            keys = [key for key in keys if key not in trained]
        splits = [it.scanned("unseen", keys, display) for it in stored]
        keys = _in_all([it.unseen(split) for it, split in zip(stored, splits, strict=True)])
        if not keys:
            return Comparison(settings, [], [], f"Every episode was trained on by some run. {_SAME_SPLIT}")
        verdicts = []
        with display.counting("judging runs", len(runs)) as advance:
            for it, split in zip(stored, splits, strict=True):
                verdicts.append(it.judgement(split, keys, split.name).verdict)
                advance()
    is_few = is_own_data and len(keys) < min(len(it.episodes("val")) for it in stored)
    advice = f"The runs were split differently, which leaves few episodes. {_SAME_SPLIT}" if is_few else ""
    return Comparison(settings, keys, verdicts, advice)


def differing_settings(runs: Sequence[RunFolder]) -> dict[str, list[Any]]:
    """A setting that is newer than a run counts with the value that the run behaves by."""
    configs = [run.settings.to_values() for run in runs]
    columns = {name: [config[name] for config in configs] for name in configs[0]}
    return {name: values for name, values in columns.items() if any(it != values[0] for it in values)}


def _source_of(run: RunFolder) -> str:
    """What decides which episode a key names."""
    settings = run.settings
    return json.dumps([settings.episodes_dir, settings.loader])


def _in_all(lists: Sequence[Sequence[str]]) -> list[str]:
    shared = set(lists[0]).intersection(*lists[1:])
    return [key for key in lists[0] if key in shared]
