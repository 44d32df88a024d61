"""Demonstrations for online training. They are read in place, not copied into the replay buffer."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from streamtrain.data.columns import ArrayColumn, Mapped
from streamtrain.data.dataset import Dataset
from streamtrain.data.defaults import MASK, action_fields
from streamtrain.data.episode import columns_of, formatted, length_of
from streamtrain.data.fields import FieldSpec, Spec
from streamtrain.data.loader import Episode, EpisodeLoader
from streamtrain.data.reader import Reader
from streamtrain.data.text import TextEncoder
from streamtrain.data.text_columns import EncodedColumn, instruction_field, text_or_blank
from streamtrain.envs.action_source import ACTION, EXECUTED
from streamtrain.envs.mapping import matching_name
from streamtrain.errors import StreamtrainError, listing
from streamtrain.runs.display import Display
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.pool import Pool
from streamtrain.stream.scan import scan

_OTHER_NAMES = {"reward": ("rewards",), "terminated": ("terminations", "terminals", "is_terminal")}


class DemoLoader(EpisodeLoader):
    """Gives demonstrations the field names, shapes and dtypes of collected episodes."""

    def __init__(self, dataset: Dataset, spec: Spec, encoders: Mapping[str, TextEncoder]) -> None:
        self._loader = dataset.loader
        self._spec = spec
        names = (name for name in spec if name not in encoders)
        self._sources = {name: found for name in names if (found := _source(name, spec[name], dataset.spec))}
        self._texts = {
            name: (matching_name(name, dataset.spec) or instruction_field(dataset.spec) or name, encoder)
            for name, encoder in encoders.items()
        }

    def load(self, key: str) -> Episode:
        entries = formatted(self._loader, key)
        stored = columns_of(entries, list(dict.fromkeys(self._sources.values())))
        episode: dict[str, Any] = {
            name: Mapped(stored[source], partial(_conformed, self._spec[name]))
            for name, source in self._sources.items()
        }
        for name, (source, encoder) in self._texts.items():
            episode[name] = EncodedColumn(text_or_blank(entries, source, length_of(stored)), encoder)
        if MASK in self._spec and MASK not in episode:
            episode[MASK] = ArrayColumn(np.ones((length_of(stored), *self._spec[MASK].shape), bool))
        return episode


@dataclass(frozen=True)
class Demos:
    loader: DemoLoader
    lengths: Mapping[str, int]
    fingerprint: str


def checked_demos(
    dataset: Dataset,
    spec: Spec,
    encoders: Mapping[str, TextEncoder],
    pool: Pool,
    skip: bool,
    display: Display,
) -> Demos:
    loader = DemoLoader(dataset, spec, encoders)
    with display.counting("checking episodes", len(dataset)) as advance:
        found = scan(pool, Reader(loader, spec), dataset.episode_keys, ErrorPolicy(skip), advance)
    if not found.keys:
        raise StreamtrainError("every demonstration is unusable")
    digest = hashlib.blake2b(repr((found.keys, found.digests)).encode(), digest_size=16).hexdigest()
    return Demos(loader, dict(zip(found.keys, found.lengths, strict=True)), digest)


def _source(name: str, field: FieldSpec, offered: Spec) -> str | None:
    actions = action_fields(offered) if name in (ACTION, EXECUTED) else ()
    others = (*_OTHER_NAMES.get(name, ()), *actions[: len(actions) == 1])
    found = matching_name(name, offered) or next(
        (other for other in (*others, f"{name}s") if other in offered), None
    )
    if found is None and name != MASK:
        raise StreamtrainError(
            f"the demonstrations have no field {name!r}. Make it with --define {name}=FIELD from: "
            f"{listing(offered)}"
        )
    if found and (offered[found].size != field.size or not offered[found].is_numeric):
        raise StreamtrainError(f"field {found!r} is {offered[found]} in the demonstrations, but {field} here")
    return found


def _conformed(field: FieldSpec, rows: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        converted = rows.astype(field.dtype)
    if field.dtype.kind != "f" and (converted != rows).any():
        raise StreamtrainError(
            f"it holds {rows.dtype} values that are not {field.dtype}, as the environment's are"
        )
    return converted.reshape(len(rows), *field.shape)
