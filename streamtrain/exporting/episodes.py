"""The recorded episodes that an export is checked on."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from streamtrain.data.dataset import Dataset
from streamtrain.data.episode import as_episode_error, length_of
from streamtrain.data.examples import GOAL_PREFIX, ExampleReader
from streamtrain.data.fields import check_numeric
from streamtrain.errors import StreamtrainError, warn
from streamtrain.planning.sources import open_run_episodes
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.observations import ObservationAdapter
from streamtrain.runtime.signature import Arrays, Signature
from streamtrain.storage.tables import read_csv

LEAST_STEPS = 200
LONGEST = 120  # steps taken from one episode. It is below LEAST_STEPS, so the check includes a reset.


def real_sequences(
    run: RunFolder, signature: Signature, data: object, given: Mapping[str, Any]
) -> list[Arrays]:
    """Read episodes from `data` or the `given` settings, or else the run's own. Empty if those are gone."""
    chosen, steps = [], 0
    try:
        dataset, _ = open_run_episodes(run, given, data)
        for sequence in itertools.cycle(_sequences(run, signature, dataset)):
            chosen.append(sequence)
            if (steps := steps + len(next(iter(sequence.values())))) >= LEAST_STEPS:
                break
    except StreamtrainError as error:
        if data is not None or given:
            raise
        why = "it was trained on embeddings" if run.record.get("cameras") else str(error).split(". ")[0]
        loader = f" with --loader FILE.py:{name}" if (name := run.record["own_loader"]) else ""
        warn(
            f"the export is checked on random inputs, since the run's episodes are not available ({why}). "
            f"For real ones, give --episodes-dir{loader}; or in Python, a `dataset`."
        )
        return []
    return chosen


def _sequences(run: RunFolder, signature: Signature, dataset: Dataset) -> Iterator[Arrays]:
    names, goals = [port.name for port in signature.inputs], run.settings.goal
    inputs = [name for name in names if name not in {GOAL_PREFIX + goal for goal in goals}]
    check_numeric([*inputs, *goals], dataset.spec)
    reader = ExampleReader(dataset.loader, dataset.spec, inputs, [], goals=goals)
    checked = ObservationAdapter(signature)
    skipped = {row["episode"] for row in read_csv(run / "episodes.csv") if row["skipped"]}
    for key in [key for key in dataset.episode_keys if key not in skipped] or dataset.episode_keys:
        try:
            columns = reader.open(key)
            rows = {name: columns[name].read(0, min(length_of(columns), LONGEST)) for name in names}
            steps = [checked(dict(zip(rows, step, strict=True))) for step in zip(*rows.values(), strict=True)]
        except Exception as error:
            raise as_episode_error(dataset.loader, key, error) from error
        yield {name: np.concatenate([step[name] for step in steps]) for name in names}
