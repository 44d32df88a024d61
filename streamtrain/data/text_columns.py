"""Reads the text fields of an episode, and finds the one that holds its instruction."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.episode import as_column, flattened
from streamtrain.data.fields import Spec
from streamtrain.data.text import TextEncoder, text_of
from streamtrain.errors import StreamtrainError
from streamtrain.storage.faults import is_from_the_system

_BLOCK_STEPS = 4096
# In order of preference. Only the last part of a nested name counts, but not the `data` of a ROS message.
_INSTRUCTION_NAMES = (
    "(natural_)?(language|lang|task|text)?_?instructions?",
    "mission",
    "(language|task)?_?prompt",
    "(language|task)_(description|text|goal|annotation)",
    "lang|language",
    "task|task_name",
)


def instruction_rank(name: str) -> int | None:
    """0 for the surest name of an instruction, and None for a name that suggests none."""
    last = re.sub(r"[\s-]+", "_", re.split(r"[/.]", name.removesuffix("/data"))[-1].strip().lower())
    return next((rank for rank, it in enumerate(_INSTRUCTION_NAMES) if re.fullmatch(it, last)), None)


def likeliest_instruction(names: Iterable[str]) -> str | None:
    ranks = {name: rank for name in names if (rank := instruction_rank(name)) is not None}
    return min(ranks, key=ranks.__getitem__, default=None)


def stated_instruction(record: Mapping[str, Any], file: str = "") -> str | None:
    texts = {str(name): it[0] if isinstance(it, list) and it else it for name, it in record.items()}
    name = likeliest_instruction(name for name, it in texts.items() if isinstance(it, str) and it.strip())
    return texts[name].strip() if name else None


def is_instruction(name: str) -> bool:
    return instruction_rank(name) is not None


def instruction_field(spec: Spec, inputs: Iterable[str] = ()) -> str | None:
    """The field that tells the tasks apart: the first text input, or else one named like an instruction."""
    texts = [name for name, field in spec.items() if field.is_text]
    return next((name for name in inputs if name in texts), None) or likeliest_instruction(texts)


class TextColumn(Column):
    """A text field, held as runs of equal steps: `sentences[i]` lasts from `starts[i]` to the next start."""

    is_plain = True

    def __init__(self, sentences: list[str], starts: list[int], length: int) -> None:
        self.sentences, self.starts = sentences, starts
        self.shape, self.dtype = (length,), np.dtype((str, max(1, *map(len, sentences))))

    @classmethod
    def of(cls, name: str, value: Any, length: int | None = None) -> Self:
        """Read a field with a text for each step, or one for the episode, which then lasts `length`."""
        if isinstance(value, cls) and length in (None, value.shape[0]):
            return value
        column = as_column(name, value)
        if not column.shape or (column.shape == (1,) and length):
            whole = np.empty(1, column.dtype)
            whole[:] = getattr(column, "array", None) if not column.shape else column.read()
            return cls([_sentence(name, whole[0])], [0], length or 1)
        if length not in (None, column.shape[0]) or not column.shape[0] or np.prod(column.shape[1:]) != 1:
            raise StreamtrainError(f"field {name!r} has shape {column.shape}, and not one text for each step")
        sentences, starts = list[str](), []
        for first in range(0, column.shape[0], _BLOCK_STEPS):
            rows = column.read(first, min(first + _BLOCK_STEPS, column.shape[0])).ravel()
            for row in [0, *(np.flatnonzero(rows[1:] != rows[:-1]) + 1).tolist()]:
                if [sentence := _sentence(name, rows[row])] != sentences[-1:]:
                    sentences.append(sentence)
                    starts.append(first + row)
        return cls(sentences, starts, column.shape[0])

    def read_into(self, out: np.ndarray, start: int) -> None:
        part = self.part(start, start + len(out))
        out[...] = np.repeat(part.sentences, part.counts)

    @property
    def size(self) -> int:
        """Roughly, in bytes."""
        return sum(len(sentence) + 100 for sentence in self.sentences)

    @property
    def counts(self) -> list[int]:
        return np.diff([*self.starts, self.shape[0]]).tolist()

    def part(self, start: int, stop: int) -> "TextColumn":
        if len(self.starts) == 1:
            return TextColumn(self.sentences, self.starts, stop - start)
        first, last = np.searchsorted(self.starts, [start, stop - 1], side="right")
        starts = [max(0, it - start) for it in self.starts[first - 1 : last]]
        return TextColumn(self.sentences[first - 1 : last], starts, stop - start)

    def distinct(self) -> tuple[str, ...]:
        """The sentences that are not blank, the one with the most steps first."""
        steps = Counter[str]()
        for sentence, count in zip(self.sentences, self.counts, strict=True):
            steps[sentence] += count
        return tuple(sentence for sentence, _ in steps.most_common() if sentence.strip())


def _sentence(name: str, value: Any) -> str:
    if (text := text_of(value)) is None and value is not None and value == value:  # NaN is a missing text
        raise StreamtrainError(f"field {name!r} holds {type(value).__name__}, and not text")
    return text or ""


def read_text(entries: Mapping[str, Any], name: str, length: int | None) -> TextColumn | StreamtrainError:
    """A text field of an episode, or why it has none. The numbers of such an episode are still usable."""
    entries = entries if name in entries else dict(flattened(entries))
    try:
        if name not in entries:
            raise StreamtrainError(f"it has no field {name!r}")
        return TextColumn.of(name, entries[name], length)
    except StreamtrainError as error:
        if is_from_the_system(error):
            raise
        return error


def text_or_blank(entries: Mapping[str, Any], name: str, length: int) -> TextColumn:
    found = read_text(entries, name, length)
    return found if isinstance(found, TextColumn) else TextColumn([""], [0], length)


class EncodedColumn(Column):
    """A text field as the tokens or the embedding of each step."""

    is_plain = True

    def __init__(self, text: TextColumn, encoder: TextEncoder) -> None:
        self.text, self._encoder = text, encoder
        self.shape, self.dtype = (text.shape[0], encoder.coding.size), encoder.coding.dtype

    def read_into(self, out: np.ndarray, start: int) -> None:
        part = self.text.part(start, start + len(out))
        for sentence, first, stop in zip(part.sentences, part.starts, [*part.starts[1:], None], strict=True):
            out[first:stop] = self._encoder(sentence).values
