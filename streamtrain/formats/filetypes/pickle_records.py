"""Finding the episodes in a pickle, and turning their lists and dicts into named arrays."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.defaults import role
from streamtrain.data.limits import MAX_ARRAYS, check_array_count, check_episode_count, check_size
from streamtrain.formats.common.alignment import follows_action
from streamtrain.formats.common.columns import broken
from streamtrain.formats.common.folders import suffix
from streamtrain.formats.common.spill import Store, unpacked
from streamtrain.formats.filetypes.pickles import read_pickle
from streamtrain.formats.filetypes.torch_files import TORCH_SUFFIXES, read_torch_file
from streamtrain.storage.files import File

PICKLE_SUFFIXES = (".pkl", ".pickle", ".pck", ".p")

_ACTION = re.compile(r"act(ion)?s?", re.IGNORECASE)
_OBSERVATION = re.compile(r"obs|observations?|states?", re.IGNORECASE)
_OUTCOME = re.compile(r"rew(ard)?s?|dones?|terminals?|terminated", re.IGNORECASE)
_INFO = re.compile(r"(\w+_)?infos?(/|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Contents:
    parts: list[dict[str, Column]]  # none if the pickle holds something else
    listed: bool  # whether the pickle itself separates episodes; otherwise it is one sequence of rows


def contents(file: File) -> Contents:
    """The episodes in a pickle file, which is loaded once per process."""
    return unpacked(file, "pickle", partial(_unpickled, file))


def stacked(values: Any, label: str) -> np.ndarray:
    """Stack nested lists into one array. Raises ValueError if they are ragged."""
    count, item = 1, values
    while _is_list(item) and item:  # a pickle can repeat one list at no cost in bytes
        count, item = count * len(item), item[0]
    check_size(label, count * np.asarray(item).nbytes)
    return np.asarray(values)


def _unpickled(file: File, store: Store) -> Contents:
    top = _plain((read_torch_file if suffix(file.path) in TORCH_SUFFIXES else read_pickle)(file))
    episodes = _episodes(top)
    listed = episodes is not None
    if episodes is None:
        episodes = [top] if isinstance(top, dict) or _all_dicts(top) else []
    check_episode_count(file.path, len(episodes), file.size)
    parts = []
    for episode in episodes:
        parts.append(dict(islice(_columns(episode, "", file.path, store), MAX_ARRAYS + 1)))
        check_array_count(f"an episode in {file.path}", len(parts[-1]))
    return Contents(parts if any(parts) else [], listed and any(parts))


def _episodes(top: Any) -> Sequence[Any] | None:
    """The episodes, if `top` is a collection of them."""
    if _is_list(top) and top:
        first = next((item for item in map(_plain, top) if isinstance(item, dict | list) and item), None)
        return top if _all_dicts(first) or (isinstance(first, dict) and not _is_step(first)) else None
    if not isinstance(top, dict) or not top:
        return None
    actions = _entry(top, _ACTION)
    if actions is not None:
        return _transposed(top, actions)
    for candidate in (list(top.values()), *map(_plain, top.values())):  # {name: episode}, {"paths": [...]}
        if _all_dicts(candidate) and _entry(candidate[0], _ACTION) is not None:
            return _episodes(candidate)
    return None


def _transposed(top: dict[Any, Any], actions: Any) -> list[Any] | None:
    """The episodes of `{"obs": [first, second], "action": [first, second]}`; None if items are steps."""
    if not _is_list(actions) or not actions or not all(map(_shape, actions)):
        return None
    lengths = [_shape(item)[0] for item in actions]
    for pattern in (_OUTCOME, _OBSERVATION):
        other = _entry(top, pattern)
        if not _is_list(other) or len(other) != len(actions) or not all(map(_shape, other)):
            continue
        agree = all(_shape(item)[0] - rows in (0, 1) for item, rows in zip(other, lengths, strict=True))
        # Equal lengths might be the width of a vector, but a reward or a flag has none.
        if agree and (len(set(lengths)) > 1 or (pattern is _OUTCOME and lengths[0] > 1)):
            lists = {name: _plain(value) for name, value in top.items()}
            lists = {name: v for name, v in lists.items() if _is_list(v) and len(v) == len(actions)}
            return [{name: items[index] for name, items in lists.items()} for index in range(len(actions))]
    return None


def _is_step(record: dict[Any, Any]) -> bool:
    """Whether a dict holds one transition and not an episode."""
    action, seen, outcome = (_entry(record, pattern) for pattern in (_ACTION, _OBSERVATION, _OUTCOME))
    action, seen = _first_leaf(action), _first_leaf(seen)
    if action is None:
        return seen is not None and len(_shape(seen)) < 2 and not _shape(outcome)
    if len(_shape(action)) != 1:
        return not _shape(action)
    if seen is not None and (not _shape(seen) or _shape(seen)[0] - _shape(action)[0] not in (0, 1)):
        return True
    return outcome is not None and not _shape(outcome) and len(_shape(seen)) < 2


def _columns(value: Any, name: str, path: str, store: Store) -> Iterator[tuple[str, Column]]:
    """Yield the arrays of numbers or text under `value`. Any other action or observation raises on use."""
    value, prefix = _plain(value), f"{name}/" if name else ""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _columns(item, f"{prefix}{key}", path, store)
    elif _all_dicts(value):
        for key in dict.fromkeys(key for step in value for key in step):
            items = [step.get(key) for step in value]
            if items[-1] is None and not name and follows_action(str(key)):
                items.pop()  # the final observation has no action
            yield from _columns(items, f"{prefix}{key}", path, store)
    elif name and value is not None and not (_is_list(value) and value and all(v is None for v in value)):
        label = f"{path}: field {name!r}"
        try:
            array = stacked(value, label)
        except ValueError:
            if not _INFO.match(name):
                yield name, broken(f"{label} has steps that differ in shape")
            return
        essential = role(name) in ("action", "observation") and not _INFO.match(name)
        if array.dtype.kind not in "biufSU":
            if essential:
                yield name, broken(f"{label} has steps that are missing or are not numbers")
        # CS285 stores an empty `image_obs` unless it renders; `imitation` an empty `indices` for one episode.
        elif essential or name == "indices" or array.shape[:1] != (0,):
            yield name, store.keep(array)


def _entry(record: dict[Any, Any], pattern: re.Pattern[str]) -> Any:
    return next((_plain(value) for key, value in record.items() if pattern.fullmatch(str(key))), None)


def _first_leaf(value: Any) -> Any:
    while isinstance(value, dict):
        value = next(iter(value.values()), None)
    return value


def _shape(value: Any) -> tuple[int, ...]:
    """The shape of an array or of nested lists, judged from the first items alone."""
    if _is_list(value):
        return (len(value), *(_shape(value[0]) if value else ()))
    return value.shape if isinstance(value, np.ndarray) else ()


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype.hasobject else value


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _all_dicts(value: Any) -> bool:
    return _is_list(value) and bool(value) and all(isinstance(item, dict) for item in value)
