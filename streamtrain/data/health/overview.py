"""What a dataset holds and every problem in it, for `inspect` and for `Dataset.statistics`."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from streamtrain.data.examples import ExampleReader
from streamtrain.data.fields import FieldSpec, Output, Spec, check_numeric
from streamtrain.data.health import constants
from streamtrain.data.health.blank_cameras import blank_cameras, blank_problems
from streamtrain.data.health.cameras import MANY_FRAMES
from streamtrain.data.health.checker import Checker, Findings
from streamtrain.data.health.checks import Range, examine, merge_ranges, problem_of
from streamtrain.data.health.duplicates import on_both_sides, overlap_problems
from streamtrain.data.health.kinds import as_records
from streamtrain.data.health.problems import Problem
from streamtrain.data.loader import EpisodeLoader
from streamtrain.data.reader import EpisodeMap, Reader, map_here
from streamtrain.data.text_columns import instruction_field
from streamtrain.errors import EpisodeError, StreamtrainError


class Overview:
    """Reads every value of every field in `spec`, and checks the fields of `reader`.

    Args:
        each: runs a function on each episode.
        advance: is called once for each episode.

    Attributes:
        lengths: of the usable episodes.
    """

    def __init__(
        self, reader: Reader, spec: Spec, keys: Sequence[str], each: EpisodeMap, advance: Callable[[], None]
    ) -> None:
        self.checker = Checker(reader, spec, MANY_FRAMES)
        self.lengths: dict[str, int] = {}
        self.problems: list[Problem] = []
        self._spec, self._keys = spec, keys
        self._ranges: dict[str, Range] = {}
        self._idle_steps = 0
        self._instruction = instruction_field(spec, reader.texts)
        self._tasks: dict[str, str] = {}
        findings = Findings(self.checker)
        for key, found in each(reader, keys, partial(examine, spec, self._instruction, self.checker)):
            advance()
            if isinstance(found, EpisodeError):
                self.problems.append(problem_of(found, None))
                continue
            self.problems += found.problems
            if found.observations is None:
                continue
            self.lengths[key], self._tasks[key] = found.length, found.task
            merge_ranges(self._ranges, found.ranges)
            self._idle_steps += found.observations.idle_steps
            findings.add(key, found.digest, found.observations)
        self.add([*findings.problems(), *constants.judge(self._ranges)])
        self._copies = findings.copies()

    def check_splits(self, train: Collection[str], validation: Collection[str]) -> None:
        """Report the copies that the data's own splits put on both sides."""
        used, held_out = {*train, *validation}, set(validation)
        groups = on_both_sides(([key for key in group if key in used] for group in self._copies), held_out)
        self.problems += overlap_problems([key for group in groups for key in group if key in held_out])

    def add(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            self.problems.append(problem)
            if problem.unusable and problem.episode is not None:
                self.lengths.pop(problem.episode, None)

    def add_unreadable_fields(self, errors: Mapping[str, EpisodeError]) -> None:
        # If no outputs could be chosen, that is probably because such a field is missing.
        fatal = not isinstance(self.checker.reader, ExampleReader)
        for name, error in errors.items():
            self.problems.append(
                Problem(error.key, "unreadable", name, f"field {name!r}: {error.reason}", fatal)
            )
            self.lengths = {} if fatal else self.lengths

    def to_json(self, rate: float | None, splits: Mapping[str, int]) -> dict[str, Any]:
        counts = list(self.lengths.values())
        extent = counts and {"min": min(counts), "median": float(np.median(counts)), "max": max(counts)}
        return {
            "episodes": len(self._keys),
            "steps": sum(counts),
            "lengths": extent or None,
            "rate": rate,
            "episode_lengths": self.lengths,
            "splits": dict(splits),
            "instruction": self._instruction,
            "tasks": self._task_counts() if self._instruction else [],
            "fields": {name: _describe(field, self._ranges.get(name)) for name, field in self._spec.items()},
            "idle_share": self._idle_steps / max(1, sum(counts)),
            "unusable": [key for key in self._keys if key not in self.lengths],
            "problems": as_records(self.problems),
        }

    def _task_counts(self) -> list[dict[str, Any]]:
        episodes, steps = Counter[str](), Counter[str]()
        for key, length in self.lengths.items():
            episodes[self._tasks[key]] += 1
            steps[self._tasks[key]] += length
        return [
            {"task": task, "episodes": count, "steps": steps[task]} for task, count in episodes.most_common()
        ]


def overview_by_defaults(loader: EpisodeLoader, spec: Spec, keys: Sequence[str]) -> Overview:
    """Read the episodes in this process, and check the loader's default inputs and outputs."""
    blank: dict[str, str] = {}
    try:
        defaults = loader.default_fields(spec)
        outputs = [Output.parse(text, spec) for text in defaults.outputs]
        labels = {output.field for output in outputs if output.shift <= 0}
        inputs = {name: spec[name] for name in defaults.inputs if name in spec and name not in labels}
        check_numeric(inputs, spec)
    except StreamtrainError:
        inputs, outputs = {}, []
    if inputs and outputs:
        blank = blank_cameras(loader, inputs, keys, map_here)
        no_loss = defaults.no_loss if defaults.no_loss in spec else None
        reader: Reader = ExampleReader(
            loader, spec, [it for it in inputs if it not in blank], outputs, no_loss
        )
    else:
        reader = Reader(loader, spec)
    overview = Overview(reader, spec, keys, map_here, lambda: None)
    overview.add(blank_problems(blank))
    return overview


def _describe(field: FieldSpec, found: Range | None) -> dict[str, Any]:
    low, high = (None, None) if found is None else (float(found[0].min()), float(found[1].max()))
    units = field.units if isinstance(field.units, str) else list(field.units)
    meaning = {"names": list(field.names), "units": units}
    return {
        "shape": list(field.shape),
        "dtype": field.dtype.name if field.is_numeric else "text",
        "min": low,
        "max": high,
        **{key: value for key, value in meaning.items() if value},
    }
