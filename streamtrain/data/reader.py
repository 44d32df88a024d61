"""What a loader process reads: a dataset's numeric fields, or the inputs and labels made from them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column, Mapped, Rows
from streamtrain.data.defaults import role
from streamtrain.data.episode import Columns, check_against, length_of, open_episode, spec_of
from streamtrain.data.fields import FieldSpec, Output, Spec
from streamtrain.data.limits import check_size
from streamtrain.data.loader import EpisodeLoader
from streamtrain.errors import StreamtrainError


class Reader:
    """Opens episodes as unread columns that all match `spec`."""

    def __init__(self, loader: EpisodeLoader, spec: Spec) -> None:
        self.loader = loader
        self.spec = {name: field for name, field in spec.items() if field.is_numeric}
        self.fields = list(self.spec)
        for name, field in self.spec.items():
            check_size(f"one step of field {name!r}", field.step_bytes)
        if not self.fields:
            raise StreamtrainError(f"there is no numeric field to stream among: {', '.join(spec)}")

    @property
    def step_bytes(self) -> int:
        return sum(field.step_bytes for field in self.spec.values())

    def open(
        self, key: str, rng: np.random.Generator | None = None, entries: Mapping[str, Any] | None = None
    ) -> Columns:
        """Augments if `rng` is given. Callers pass any exception through `episode.blame`."""
        columns = self._derive(open_episode(self.loader, key, self.fields, rng, entries))
        check_against(columns, self.spec)
        return columns

    def counted_rows(self, name: str, columns: Columns) -> np.ndarray | None:
        """Bool [T]: the rows of a column that hold real values. None if all do."""
        return None

    def _derive(self, columns: Columns) -> Columns:
        return columns


def label_key(output: str) -> str:
    return f"{output} (label)"


def valid_key(output: str) -> str:
    return f"{output} (valid)"


class ExampleReader(Reader):
    """Reads the input fields, and for each output a label and the steps on which it carries a loss.

    Labels are shifted along the whole episode, before any window is cut from it. Rows on which the
    field `no_loss` is set carry no loss.
    """

    def __init__(
        self,
        loader: EpisodeLoader,
        spec: Spec,
        inputs: Sequence[str],
        outputs: Sequence[Output],
        no_loss: str | None = None,
    ) -> None:
        self.no_loss = no_loss
        needed = [*inputs, *(output.field for output in outputs), *([no_loss] if no_loss else [])]
        super().__init__(loader, {name: spec[name] for name in needed})
        self.source_spec = self.spec
        self.inputs = list(inputs)
        self.outputs = list(outputs)
        self._validity = {label_key(output.name): valid_key(output.name) for output in outputs}
        self.spec = spec_of(self._derive({name: _one_step(field) for name, field in self.spec.items()}))

    def counted_rows(self, name: str, columns: Columns) -> np.ndarray | None:
        return columns[self._validity[name]].read() if name in self._validity else None

    def _derive(self, columns: Columns) -> Columns:
        length = length_of(columns)
        derived = {name: columns[name] for name in self.inputs}
        usable = columns[self.no_loss].read().reshape(length) == 0 if self.no_loss else np.ones(length, bool)
        for output in self.outputs:
            label = columns[output.field]
            valid = usable
            if output.part:
                label = Mapped(label, partial(_part, slice(*output.part)))
            if output.shift:
                label = Rows(label, output.shift, output.shift + length)
                source_rows = np.arange(length) + output.shift
                valid = usable & (source_rows >= 0) & (source_rows < length)
                if self.no_loss and role(output.field) in ("action", "reward"):
                    valid &= np.roll(usable, -output.shift)
            derived[label_key(output.name)] = label
            derived[valid_key(output.name)] = ArrayColumn(valid)
        return derived


def _part(part: slice, rows: np.ndarray) -> np.ndarray:
    return rows[..., part]


def _one_step(field: FieldSpec) -> Column:
    return ArrayColumn(np.broadcast_to(np.zeros((), field.dtype), (1, *field.shape)))
