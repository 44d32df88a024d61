"""The inputs and labels that a model is trained on, made from an episode's fields."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from streamtrain.data.columns import ArrayColumn, Chunks, Column, GatheredRows, Mapped, Rows
from streamtrain.data.defaults import role
from streamtrain.data.episode import Columns, length_of, spec_of
from streamtrain.data.fields import FieldSpec, Output, Spec
from streamtrain.data.loader import EpisodeLoader
from streamtrain.data.reader import Reader
from streamtrain.data.seeding import episode_generator
from streamtrain.data.selection import Selection
from streamtrain.data.text import TextEncoder
from streamtrain.data.text_columns import EncodedColumn, TextColumn
from streamtrain.errors import StreamtrainError

GOAL_PREFIX = "goal/"

_TEXT = FieldSpec((), np.dtype(str))


def label_key(output: str) -> str:
    return f"{output} (label)"


def valid_key(output: str) -> str:
    return f"{output} (valid)"


def reach_key(output: str) -> str:
    """The key of the column that says how many of each chunk's leading steps have a label."""
    return f"{output} (reach)"


class ExampleReader(Reader):
    """Reads the input fields, and for each output a label and the steps on which it carries a loss.

    Labels and goals are taken from the whole episode, before any window is cut from it.

    Args:
        no_loss: a field that is nonzero on the steps that carry no loss.
        goals: fields whose value at a later step is an input too, called `goal/<field>`.
        random_goals: draw that step at random, instead of taking the episode's last.
        extra: other fields that the loss needs.
        encoders: for each text input, what turns it into numbers.

    Attributes:
        measured: the inputs that are not text.
        idle: the number of steps to drop from the start of each episode, by episode key.
    """

    def __init__(
        self,
        loader: EpisodeLoader,
        spec: Spec,
        inputs: Sequence[str],
        outputs: Sequence[Output],
        no_loss: str | None = None,
        goals: Sequence[str] = (),
        random_goals: bool = False,
        extra: Sequence[str] = (),
        encoders: Mapping[str, TextEncoder] | None = None,
    ) -> None:
        self.no_loss, self.encoders = no_loss, dict(encoders or {})
        needed = [*inputs, *(output.field for output in outputs), *filter(None, [no_loss]), *goals, *extra]
        super().__init__(loader, {it: spec[it] for it in needed if it not in self.encoders}, self.encoders)
        self.source_spec = self.spec | dict.fromkeys(self.texts, _TEXT)
        self.inputs = [*inputs, *(GOAL_PREFIX + name for name in goals)]
        self.measured = [name for name in self.inputs if name not in self.encoders]
        self.outputs = list(outputs)
        self.idle: Mapping[str, int] = {}
        self._passed = [*inputs, *extra]
        self._goals = goals
        self._random_goals = bool(goals) and random_goals
        self._validity = {label_key(output.name): valid_key(output.name) for output in outputs}
        blank = {name: _one_step(field) for name, field in self.spec.items()}
        blank |= dict.fromkeys(self.texts, TextColumn([""], [0], 1))
        self.spec = spec_of(self._derive(blank, "", None))

    @property
    def is_random(self) -> bool:
        return self._random_goals or super().is_random

    def with_stored_labels(self) -> "ExampleReader":
        """A reader of the same inputs and steps, whose labels are neither chunked nor relative."""
        inputs = self.inputs[: len(self.inputs) - len(self._goals)]
        outputs = [replace(it, chunk=0, relative=None) for it in self.outputs]
        goals = self._goals, self._random_goals
        reader = ExampleReader(
            self.loader, self.source_spec, inputs, outputs, self.no_loss, *goals, encoders=self.encoders
        )
        reader.idle = self.idle
        return reader.with_shrinker(self.shrinker)

    def source_of(self, name: str) -> str:
        goal = name.removeprefix(GOAL_PREFIX)
        return goal if goal in self._goals else name

    def counted_rows(self, name: str, columns: Columns) -> np.ndarray | None:
        return columns[self._validity[name]].read() if name in self._validity else None

    def is_label(self, name: str) -> bool:
        return name in self._validity

    def _derive(self, columns: Columns, key: str, rng: np.random.Generator | None) -> Columns:
        length = length_of(columns)
        if idle := min(self.idle.get(key, 0), length - 1):
            columns = {
                name: it.part(idle, length) if isinstance(it, TextColumn) else Rows(it, idle, length)
                for name, it in columns.items()
            }
            length -= idle
        derived = {name: columns[name] for name in self._passed}
        for name, encoder in self.encoders.items():
            derived[name] = EncodedColumn(TextColumn.of(name, columns[name]), encoder)
        if self._goals:
            rows = np.full(length, length - 1)
            if self._random_goals:
                _draw_goals(rows, rng or episode_generator(key, 0, 0))
            derived |= {GOAL_PREFIX + name: GatheredRows(columns[name], rows) for name in self._goals}
        usable = columns[self.no_loss].read().reshape(length) == 0 if self.no_loss else np.ones(length, bool)
        for output in self.outputs:
            valid, reach = usable, np.zeros(length, np.uint8)
            if output.shift or output.chunk:
                labelled = usable if self.no_loss and role(output.field) in ("action", "reward") else None
                reach[:] = _consecutive_labels(length, labelled, output.shift).clip(max=output.chunk or 1)
                valid = usable & (reach > 0)
            derived[label_key(output.name)] = _label(output, columns, reach)
            derived[valid_key(output.name)] = ArrayColumn(valid)
            if output.chunk:
                derived[reach_key(output.name)] = ArrayColumn(reach)
        return derived


def _consecutive_labels(length: int, labelled: np.ndarray | None, shift: int) -> np.ndarray:
    """For each step, the number of consecutive steps that have a label, starting `shift` steps later."""
    rows = np.arange(shift, shift + length)
    ends: np.ndarray | int = length
    if labelled is not None:
        gaps = np.append(np.flatnonzero(~labelled), length)
        ends = gaps[np.searchsorted(gaps, rows.clip(max=length))]
    return np.where(rows < 0, 0, np.maximum(ends - rows, 0))


def _label(output: Output, columns: Columns, reach: np.ndarray) -> Column:
    label = columns[output.field]
    if output.part:
        label = Mapped(label, Selection(output.field, output.part).take)
    if output.chunk:
        label = Chunks(label, output.shift, output.chunk, reach)
    elif output.shift:
        label = Rows(label, output.shift, output.shift + label.shape[0])
    if output.relative:
        label = Mapped(label, partial(_relative, output), columns[output.relative.field])
    return label


def _relative(output: Output, labels: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    assert output.relative is not None
    origin = output.relative.take(inputs)
    step = labels.shape[2:] if output.chunk else labels.shape[1:]
    if origin.shape[1:] != step:
        raise StreamtrainError(
            f"--relative-to: output {output.name!r} is {list(step)}, but {output.relative} is "
            f"{list(origin.shape[1:])}. Name a part of the same shape, as FIELD[START:STOP]."
        )
    dtype = np.result_type(labels, origin, np.float32)
    return np.subtract(labels, origin[:, None] if output.chunk else origin, dtype=dtype)


def _draw_goals(rows: np.ndarray, rng: np.random.Generator) -> None:
    """Fill `rows` with random later steps as goals. Each is kept until it is reached, as in deployment."""
    step = 0
    while step < len(rows) - 1:
        goal = int(rng.integers(step + 1, len(rows)))
        rows[step:goal] = goal
        step = goal


def _one_step(field: FieldSpec) -> Column:
    return ArrayColumn(np.broadcast_to(np.zeros((), field.dtype), (1, *field.shape)))
