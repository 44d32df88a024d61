"""The recorded episodes that an export is checked on."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from streamtrain.data.dataset import Dataset
from streamtrain.data.episode import as_episode_error, length_of
from streamtrain.data.examples import GOAL_PREFIX, ExampleReader
from streamtrain.data.fields import check_numeric
from streamtrain.data.text_columns import EncodedColumn
from streamtrain.errors import StreamtrainError, warn
from streamtrain.planning.language import check_text_inputs, stored_encoders
from streamtrain.planning.sources import open_run_episodes
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.observations import ObservationAdapter
from streamtrain.runtime.signature import Arrays, Signature
from streamtrain.storage.tables import read_csv

LEAST_STEPS = 200
LONGEST = 120  # steps taken from one episode. It is below LEAST_STEPS, so the check includes a reset.


def real_sequences(
    run: RunFolder, signature: Signature, data: object, given: Mapping[str, Any]
) -> tuple[list[Arrays], list[str]]:
    """Read episodes from `data` or the `given` settings, or else the run's own, and their sentences.

    Both are empty if the episodes are gone.
    """
    chosen, sentences, steps = [], list[str](), 0
    try:
        dataset, _ = open_run_episodes(run, given, data)
        for sequence in itertools.cycle(_sequences(run, signature, dataset, sentences)):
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
        return [], []
    return chosen, sentences


def _sequences(
    run: RunFolder, signature: Signature, dataset: Dataset, sentences: list[str]
) -> Iterator[Arrays]:
    names, goals = [port.name for port in signature.inputs], run.settings.goal
    inputs = [name for name in names if name not in {GOAL_PREFIX + goal for goal in goals}]
    encoders = stored_encoders(run) if run.command == "fit" else {}  # a replay buffer holds the tokens
    check_numeric([name for name in (*inputs, *goals) if name not in encoders], dataset.spec)
    check_text_inputs(signature, encoders, dataset.spec)
    reader = ExampleReader(dataset.loader, dataset.spec, inputs, [], goals=goals, encoders=encoders)
    checked = ObservationAdapter(signature)
    skipped = {row["episode"] for row in read_csv(run / "episodes.csv") if row["skipped"]}
    for key in [key for key in dataset.episode_keys if key not in skipped] or dataset.episode_keys:
        try:
            columns = reader.open(key)
            for column in columns.values():
                sentences += column.text.sentences if isinstance(column, EncodedColumn) else []
            rows = {name: columns[name].read(0, min(length_of(columns), LONGEST)) for name in names}
            steps = [checked(dict(zip(rows, step, strict=True))) for step in zip(*rows.values(), strict=True)]
        except Exception as error:
            raise as_episode_error(dataset.loader, key, error) from error
        yield {name: np.concatenate([step[name] for step in steps]) for name in names}
