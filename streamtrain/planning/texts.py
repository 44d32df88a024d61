"""Reads the sentences of every episode, which give the tasks and the vocabulary, before anything else."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from streamtrain.data.dataset import Dataset
from streamtrain.data.episode import tracked
from streamtrain.data.reader import Reader
from streamtrain.data.text_columns import TextColumn, instruction_field, read_text
from streamtrain.errors import EpisodeError, warn
from streamtrain.runs.display import Display
from streamtrain.settings.definitions import Settings
from streamtrain.storage.versions import Stamps, recording
from streamtrain.stream.cache.keys import cache_of, key_of
from streamtrain.stream.pool import Pool
from streamtrain.stream.scan import map_episodes

Tasks = Mapping[str, str]  # the instruction of each episode that has one, by key


class _Found(NamedTuple):
    sentences: tuple[str, ...]  # the one with the most steps first
    problem: str | None = None


class Texts:
    """The text fields of any episodes. Each episode is read once, and not at all if an earlier run has.

    Attributes:
        instruction: the field that tells the tasks apart, if the data has one.
    """

    def __init__(self, dataset: Dataset, settings: Settings, display: Display) -> None:
        self.instruction = instruction_field(dataset.spec, settings.inputs)
        self._settings, self._display = settings, display
        self._found: dict[tuple[int, str], dict[str, _Found]] = {}

    def tasks(self, dataset: Dataset, pool: Pool | None = None) -> Tasks:
        """The task of an episode is the instruction that it has on most steps."""
        found = self.sentences(dataset, self.instruction, pool) if self.instruction else {}
        return {key: sentences[0] for key, sentences in found.items() if sentences}

    def sentences(self, dataset: Dataset, field: str, pool: Pool | None = None) -> dict[str, tuple[str, ...]]:
        """The distinct sentences of each episode. The scan reports any that cannot be loaded."""
        known = self._found.setdefault((id(dataset.loader), field), {})
        if keys := [key for key in dataset.episode_keys if key not in known]:
            known |= self._read(dataset, field, keys, pool)
        return {key: known[key].sentences for key in dataset.episode_keys}

    def warn_of_gaps(self, dataset: Dataset, field: str) -> None:
        known = self._found[id(dataset.loader), field]
        if gaps := [key for key in dataset.episode_keys if known[key].problem]:
            warn(
                f"{len(gaps):,} episode(s) are trained on without an instruction in {field!r}. "
                f"The first is {gaps[0]!r}: {known[gaps[0]].problem}"
            )

    def _read(
        self, dataset: Dataset, field: str, keys: Sequence[str], pool: Pool | None
    ) -> dict[str, _Found]:
        settings, reader = self._settings, Reader(dataset.loader, dataset.spec, [field])
        cache = None if settings.cache == 0 else cache_of(dataset.loader)
        name = cache and (key := key_of((reader, keys))) and f"{key}.texts"
        if cache and name and (stored := cache.read(name)):
            return stored
        found: dict[str, _Found] = {}
        stamps: Stamps = {}
        distinct: dict[_Found, _Found] = {}  # so that episodes share them
        with (
            nullcontext(pool) if pool else Pool(settings.workers, settings.load_timeout) as own,
            self._display.counting("reading instructions", len(keys)) as advance,
        ):
            for episode, result in map_episodes(own, reader, keys, _sentences):
                if not isinstance(result, EpisodeError):
                    found[episode] = distinct.setdefault(result[0], result[0])
                    stamps.update(result[1])
                advance()
        if cache and name and len(found) == len(keys):
            cache.write(name, 0, lambda _: (stamps, found))
        return dict.fromkeys(keys, _Found(())) | found


def _sentences(reader: Reader, key: str) -> tuple[_Found, Stamps]:
    with recording() as stamps:
        text = read_text(tracked(reader.loader, key), reader.texts[0], None)
    if not isinstance(text, TextColumn):
        return _Found((), str(text)), stamps
    sentences = text.distinct()
    return _Found(sentences, None if sentences else "its text is empty"), stamps
