"""The contents of verdict.json. The fields are a stored format: add new ones, but never rename one.

A figure that does not exist is NaN here, and null in the file.
"""

import json
import math
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from streamtrain.storage.atomic import write_text

FILE = "verdict.json"
BASELINES = ("mean", "hold", "linear")


@dataclass(frozen=True)
class ColumnFigures:
    """One column of an output. Errors and jumps are mean absolute values in its unit.

    For classes, an error is the share of wrong steps.
    """

    output: str
    name: str
    unit: str
    discrete: bool
    follows_state: bool  # it is a target for a position that the policy observes
    judged: bool  # it counts for `passed`
    spread: float  # the labels' mean distance from their mean
    error: float
    mean: float  # this and the next two: the errors of the baselines
    hold: float
    linear: float
    agreement: float  # 0 is chance and 1 is perfect
    linear_agreement: float
    first_jump: float  # from the position to the first command
    demo_first_jump: float
    border_jump: float  # from a chunk's last command to the next chunk's first
    demo_border_jump: float
    outside_range: float  # the share of steps
    sensitivity: float  # the change of the command over a small change of the state, each in spreads


@dataclass(frozen=True)
class InputFigures:
    error_ratio: float  # the error with this input shuffled, over the error without
    matters: bool


@dataclass(frozen=True)
class TaskFigures:
    """The replayed episodes with one instruction. The figures are means over the judged columns."""

    task: str
    episodes: int
    steps: int
    agreement: float
    error: float  # as a share of the labels' spread in all tasks


@dataclass(frozen=True)
class Verdict:
    """What a replay of the deployed policy found.

    Attributes:
        passed: None if nothing could be judged.
        reasons: why it failed, or why there is no verdict. Empty for a pass.
        advice: the likely cause of a failure, and the next step.
        warnings: signs of trouble that do not decide the verdict.
        notes: what was left out.
        checkpoint: the name of the weights, or `final`.
        split: what the episodes are: `val`, `train`, or `unseen` for others that the run did not train on.
        outputs: the error and those of the baselines, averaged over each output's columns.
        episodes: the error of each output, by episode.
        tasks: the worst first; empty unless there are several.
        uses_instruction: whether another task's instruction raises the error. None if that was not tried.
    """

    passed: bool | None
    reasons: list[str]
    advice: str = ""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    checkpoint: str = "final"
    update: int = 0
    split: str = "val"
    steps: int = 0
    agreement: float = math.nan
    linear_agreement: float = math.nan
    outside_range: float = math.nan  # the share of steps on which any column is outside
    outputs: dict[str, dict[str, float]] = field(default_factory=dict)
    inputs: dict[str, InputFigures] = field(default_factory=dict)
    columns: list[ColumnFigures] = field(default_factory=list)
    episodes: dict[str, dict[str, float]] = field(default_factory=dict)
    tasks: list[TaskFigures] = field(default_factory=list)
    uses_instruction: bool | None = None

    def to_json(self) -> dict[str, Any]:
        return _with_nulls(asdict(self))

    def write(self, folder: Path) -> None:
        write_text(folder / FILE, json.dumps(self.to_json(), indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Verdict | None":
        """The stored verdict, or None if the folder has none."""
        if not (folder / FILE).exists():
            return None
        data = json.loads((folder / FILE).read_bytes())
        values = _with_nans(data)
        values |= {name: data.get(name) for name in ("passed", "uses_instruction")}
        values["tasks"] = [_made(TaskFigures, entry) for entry in values.get("tasks", ())]
        values["inputs"] = {name: _made(InputFigures, entry) for name, entry in values["inputs"].items()}
        values["columns"] = [_made(ColumnFigures, entry) for entry in values["columns"]]
        return _made(cls, values)


def _made(kind: Any, values: dict[str, Any]) -> Any:
    """An instance of a dataclass, without the keys that a later release has added."""
    return kind(**{part.name: values[part.name] for part in fields(kind) if part.name in values})


def _with_nulls(value: Any) -> Any:
    return _mapped(value, lambda it: None if isinstance(it, float) and not math.isfinite(it) else it)


def _with_nans(value: Any) -> Any:
    return _mapped(value, lambda it: math.nan if it is None else it)


def _mapped(value: Any, function: Any) -> Any:
    if isinstance(value, dict):
        return {name: _mapped(item, function) for name, item in value.items()}
    return [_mapped(item, function) for item in value] if isinstance(value, list) else function(value)
