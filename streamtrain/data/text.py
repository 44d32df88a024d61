"""Turns an instruction into the numbers that a model takes. Each export's runner.py holds this module."""

import unicodedata
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamtrain.data.sentence_model import SentenceModel
from streamtrain.errors import StreamtrainError, listing

NO_WORD, FIRST_WORD = 1, 2  # so that no instruction is all ones, as for any optional input

_MOST_CHARACTERS = 4096
_MOST_NEW_SENTENCES = 4096  # that are remembered, besides those of the training data
_UNSPACED = ((0x0E00, 0x0EFF), (0x2E80, 0x9FFF), (0x20000, 0x3FFFF))  # Thai, Lao, Chinese and Japanese


@dataclass(frozen=True)
class TextCoding:
    """How a text input is encoded. The fields are keys in stored files."""

    size: int  # tokens in a step, or numbers in an embedding
    words: tuple[str, ...] = ()  # words[i] has the token FIRST_WORD + i
    capacity: int = 0  # words that the model has room for
    encoder: str | None = None  # a pretrained sentence encoder, in place of `words`

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.encoder else np.int32)


class Encoded(NamedTuple):
    values: np.ndarray
    complaint: str | None = None  # what was lost, to follow the input's name


def split_words(text: str) -> list[str]:
    """The words of a sentence, in lower case and without punctuation. docs/language.md has the rules."""
    text = unicodedata.normalize("NFKC", text[:_MOST_CHARACTERS]).casefold()
    words, word = list[str](), ""
    for character, following in zip(text, text[1:] + " ", strict=False):
        kind = unicodedata.category(character)[0]
        is_sign = character == "-" and not word and following.isalnum()
        is_unspaced = kind in "LMN" and any(low <= ord(character) <= high for low, high in _UNSPACED)
        if kind == "S" or is_sign or is_unspaced:
            words, word = [*words, word, character], ""
        elif kind in "LMN":
            word += character
        elif word:
            words, word = [*words, word], ""
    return [word for word in (*words, word) if word]


def text_of(value: Any) -> str | None:
    """A string, UTF-8 bytes or an array of one of those, as a string. None for anything else."""
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    return (
        value.decode(errors="replace")
        if isinstance(value, bytes)
        else value
        if isinstance(value, str)
        else None
    )


class TextEncoder:
    """Encodes each distinct sentence once.

    Args:
        folder: holds the pretrained encoder, if the coding has one.
    """

    def __init__(self, coding: TextCoding, folder: Path | None = None) -> None:
        self.coding, self.folder = coding, folder
        self.nothing = np.full(coding.size, NO_WORD, coding.dtype)
        self._kept: dict[str, Encoded] = {}
        self._recent: dict[str, Encoded] = {}

    def __call__(self, text: str) -> Encoded:
        text = text[: _MOST_CHARACTERS + 1]
        if (found := self._kept.get(text) or self._recent.get(text)) is None:
            if len(self._recent) >= _MOST_NEW_SENTENCES:
                self._recent = {}
            found = self._recent[text] = self._embedded(text) if self.coding.encoder else self._tokens(text)
        return found

    def keep(self, text: str) -> None:
        """Encode a sentence now, for every process that gets a copy of this encoder."""
        self._kept[text] = self(text)

    @property
    def kept(self) -> np.ndarray:
        """The values of the kept sentences, one in each row."""
        return np.reshape([it.values for it in self._kept.values()], (-1, self.coding.size))

    @cached_property
    def model(self) -> SentenceModel:
        if self.folder is None:
            raise StreamtrainError(f"the text encoder {self.coding.encoder} is in the run folder. Load that.")
        return SentenceModel(self.folder)

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return {word: token for token, word in enumerate(self.coding.words, FIRST_WORD)}

    def _tokens(self, text: str) -> Encoded:
        words, size, values = split_words(text), self.coding.size, self.nothing.copy()
        tokens = [self._vocabulary[word] for word in words if word in self._vocabulary]
        values[: len(tokens)] = tokens[:size]
        lost = []
        if strange := [repr(word[:40]) for word in dict.fromkeys(words) if word not in self._vocabulary]:
            result = "they are left out" if tokens else "the policy has no instruction"
            lost.append(f"has words that training did not have, so {result}: {listing(strange)}")
        if len(tokens) > size or len(text) > _MOST_CHARACTERS:
            lost.append(f"is too long, so at most its first {size} known words are used")
        return Encoded(values, ". It ".join(lost) or None)

    def _embedded(self, text: str) -> Encoded:
        if not text.strip():
            return Encoded(self.nothing)
        values, is_cut = self.model(text.encode(errors="replace").decode())
        too_long = f"is too long, so only its first {self.model.most_pieces} word pieces are used"
        return Encoded(values, too_long if is_cut else None)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: vars(self)[name] for name in ("coding", "folder", "nothing", "_kept")}
        return own | {"_recent": {}}
