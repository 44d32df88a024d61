"""Finds what small text files beside an episode say of it: one file for each episode, or a table of many."""

import csv
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from streamtrain.data.episode import flattened
from streamtrain.data.health.failures import Evidence, Mark, is_outcome, outcome, stored_mark
from streamtrain.data.limits import check_expansion
from streamtrain.data.text_columns import is_instruction, stated_instruction
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.folders import CSV_SUFFIXES, in_order, suffix
from streamtrain.formats.csv.table import read_records
from streamtrain.storage.files import File, is_folder, list_folder, read_bytes
from streamtrain.storage.text import decode
from streamtrain.storage.versions import note_listing

_OWN_SUFFIXES = (".json", ".yaml", ".yml")
_SUFFIXES = (*_OWN_SUFFIXES, ".jsonl", *CSV_SUFFIXES)
_LARGEST_BYTES, _LARGEST_YAML_BYTES = 32 << 20, 256 << 10
_MOST_TABLES = 16  # in one folder
_NUMBER = re.compile(r"[0-9]+")
_KEY_COLUMN = re.compile(
    r"(episode|ep|demo|traj|trajectory|file)([_ ]?(id|index|idx|number|no|name|key|path))?|id|key|name|path",
    re.IGNORECASE,
)


class Subject(NamedTuple):
    """What to look for."""

    words: re.Pattern[bytes]  # a file that has none of them, in lower case, is not parsed
    is_name: Callable[[str], bool]  # of a key, a column or a file
    value_in: Callable[[Mapping[str, Any], str], Any]  # from a flat record and its file's name; or None
    is_text: bool = False  # it may be the first line of a .txt file, and may hold for a whole folder

    @property
    def suffixes(self) -> tuple[str, ...]:
        return (*_SUFFIXES, ".txt") if self.is_text else _SUFFIXES


OUTCOME = Subject(re.compile(rb"succe|fail"), is_outcome, stored_mark)
INSTRUCTION = Subject(
    re.compile(rb"instruction|mission|prompt|lang|task"), is_instruction, stated_instruction, is_text=True
)


@dataclass
class _Contents:
    """What one file says: of the episode that it belongs to, or of the episodes that it names."""

    whole: Any = None
    by_name: dict[str, Any] = field(default_factory=dict)  # without a suffix
    by_number: dict[int, Any] = field(default_factory=dict)

    def add(self, episode: object, mark: Any) -> None:
        if mark and isinstance(episode, str | int):
            name = _stem(str(episode).strip().replace("\\", "/"))
            with suppress(ValueError):  # a spreadsheet may save the number 7 as 7.0 or 7,00E+00
                if not _NUMBER.fullmatch(name) and (value := float(name.replace(",", "."))).is_integer():
                    name = f"{value:.0f}" if "_" not in name else name
            # A log of steps has many rows for an episode, and one success is enough.
            self.by_name[name] = max(mark, self.by_name.get(name, mark))
            if "/" not in name and (number := _only_number(name)) is not None:
                self.by_number[number] = self.by_name[name]

    def of(self, key: str) -> Any:
        """What is said of the episode whose key, counted from this file's folder, is `key`."""
        folder, _, name = _stem(key).rpartition("/")
        own = _stem(key) if _NUMBER.search(name) or not folder else folder  # as in episode_7/steps.npz
        number = None if "/" in own else _only_number(own)
        found = self.by_name.get(_stem(key)) or self.by_name.get(own)
        return found or (None if number is None else self.by_number.get(number))


class _Folder:
    def __init__(self, path: Path, episodes: Collection[str], prefix: str, subject: Subject) -> None:
        self.path, self._subject = path, subject
        entries: list[tuple[str, bool]] = []
        note_listing(path)
        note_listing(path / "meta")
        with suppress(StreamtrainError):
            entries = list(list_folder(path))
        self.folders = {name for name, is_subfolder in entries if is_subfolder}
        files = [name for name, is_subfolder in entries if not is_subfolder and not name.startswith(".")]
        self.texts = {
            name
            for name in files
            if name.lower().endswith(subject.suffixes) and prefix + name not in episodes
        }
        self.data_stems = {_stem(name) for name in files if name not in self.texts} if self.texts else set()
        tables = (name for name in self.texts if not _NUMBER.search(name) and "stats" not in name)
        self.general = in_order(tables)[:_MOST_TABLES]
        self._kept: dict[str, _Contents] = {}

    def contents(self, name: str) -> _Contents:
        if name not in self._kept:  # of the files of single episodes, only the latest is kept
            self._kept = {other: it for other, it in self._kept.items() if other in self.general}
            self._kept[name] = _read(self.path / name, self._subject)
        return self._kept[name]


class Sidecars:
    """The sidecar files of the dataset at `path`. Only the folders of the latest episode are remembered."""

    def __init__(self, path: Path, keys: Collection[str], subject: Subject = OUTCOME) -> None:
        self._subject = subject
        self._only_file = "" if is_folder(path) else path.name
        self._root = path.parent if self._only_file else path
        self._episodes = {key for key in keys if key.lower().endswith(subject.suffixes)}
        self._folders: dict[str, _Folder] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_folders": {}, "_episodes": sorted(self._episodes)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _episodes=set(state["_episodes"]))

    def of(self, key: str) -> Any:
        """What the file that is nearest to the episode says, or None."""
        if self._only_file and key != self._only_file:
            key = f"{self._only_file}/{key}"
        known, self._folders = self._folders, {}
        prefix, found = "", None
        for name in [*key.split("/"), ""]:
            folder = self._folder(prefix, known)
            rest = key.removeprefix(prefix) if name else ""
            found = self._in_folder(folder, rest, is_own=_is_own_folder(prefix, rest)) or found
            if "meta" in folder.folders and name != "meta":
                found = self._in_folder(self._folder(f"{prefix}meta/", known), rest, is_own=False) or found
            if name not in folder.folders:
                break
            prefix += f"{name}/"
        return found

    def _folder(self, prefix: str, known: Mapping[str, _Folder]) -> _Folder:
        self._folders[prefix] = known.get(prefix) or _Folder(
            self._root / prefix, self._episodes, prefix, self._subject
        )
        return self._folders[prefix]

    def _in_folder(self, folder: _Folder, key: str, is_own: bool) -> Any:
        if not folder.texts:
            return None
        name, _, inner = key.partition("/")
        stems = dict.fromkeys((_stem(name), name, f"{_stem(name)}_meta", f"{_stem(name)}.meta"))
        for text in (stem + ending for stem in stems for ending in self._subject.suffixes):
            if text in folder.texts:
                contents = folder.contents(text)
                if mark := (contents.of(inner) if inner else None) or contents.whole:
                    return mark
        in_file = _stem(name) in folder.data_stems
        for text in folder.general:
            if in_file and _stem(text) in folder.data_stems:  # it belongs to another file
                continue
            contents = folder.contents(text)
            mark = contents.of(key) or (contents.of(inner) if self._only_file and inner else None)
            if mark := mark or (contents.whole if is_own or self._covers_folder(text) else None):
                return mark
        return None

    def _covers_folder(self, name: str) -> bool:
        """Whether a file such as instruction.txt speaks of every episode under its folder."""
        return self._subject.is_text and self._subject.is_name(_stem(name))


def _is_own_folder(prefix: str, rest: str) -> bool:
    """Whether a folder holds one episode: it is numbered, and the episode's file in it is not."""
    is_numbered = _NUMBER.search(os.path.basename(prefix[:-1]))
    return bool(is_numbered) and "/" not in rest and not _NUMBER.search(_stem(rest))


def _read(path: Path, subject: Subject) -> _Contents:
    found = _Contents()
    # Any other file may lie beside the episodes, so one that cannot be parsed is no error.
    with suppress(StreamtrainError, ValueError, RecursionError, csv.Error, yaml.YAMLError):
        kind = suffix(path.name)
        if File.at(path).size > (_LARGEST_YAML_BYTES if kind in (".yaml", ".yml") else _LARGEST_BYTES):
            return found
        data = read_bytes(path)
        if kind == ".txt" and (subject.is_name(_stem(path.name)) or _NUMBER.search(path.name)):
            lines = decode(data).removeprefix("\ufeff").strip().splitlines()
            is_sentence = lines and (subject.is_name(_stem(path.name)) or _is_sentence(lines))
            found.whole = lines[0].strip() if is_sentence else None
        elif kind != ".txt" and (
            subject.is_name(_stem(path.name)) or subject.words.search(data.replace(b"\0", b"").lower())
        ):
            _collect(found, _parsed(path, data, subject), _stem(path.name), path.name, subject)
    return found


def _is_sentence(lines: list[str]) -> bool:
    """Whether the text file of an episode is an instruction, and not a log or a list of numbers."""
    return len(lines) == 1 and sum(map(str.isalpha, lines[0])) > len(lines[0]) / 2


def _parsed(path: Path, data: bytes, subject: Subject) -> Any:
    if (kind := suffix(path.name)) in CSV_SUFFIXES:
        return read_records(str(path), lambda name: bool(_KEY_COLUMN.fullmatch(name)), subject.is_name)
    text = decode(data).removeprefix("\ufeff")
    if kind == ".json":
        return json.loads(text)
    if kind == ".jsonl":
        return [json.loads(line) for line in text.splitlines() if line.strip()]
    value = yaml.load(text, yaml.BaseLoader)
    check_expansion(str(path), value, len(data))
    return value


def _collect(found: _Contents, value: Any, name: str, file: str, subject: Subject) -> None:
    """Add what `value` says, which is stored under `name`."""
    value_in = subject.value_in
    if isinstance(value, list):
        listed = outcome(name.removesuffix("_episodes").removesuffix("_demos"), True)
        for item in value:
            if isinstance(item, dict):
                found.add(next(_keys_in(item), None), value_in(dict(flattened(item)), file))
            elif (
                listed is False and not subject.is_text and not isinstance(item, bool)
            ):  # as in {"failed": ["episode_3"]}
                found.add(item, Mark(Evidence.STORED, False, f"the list in {file}"))
    elif isinstance(value, dict):
        if subject.is_text:  # of several keys that could hold it, the likeliest counts
            found.whole = found.whole or value_in(value, file)
        for key, item in ((str(key), item) for key, item in value.items()):
            if not _NUMBER.search(key):
                found.whole = found.whole or value_in({key: item}, file)
                _collect(found, item, key, file, subject)
            elif isinstance(item, dict):
                found.add(key, value_in(dict(flattened(item)), file))
            else:  # as in {"episode_3": "failed"}, or {"episode_3": false} under the name `success`
                found.add(key, value_in({name: item, "outcome": item}, file))


def _keys_in(record: Mapping[Any, Any]) -> Iterator[Any]:
    names = [name for name in record if _KEY_COLUMN.fullmatch(str(name).strip())]
    return (record[name] for name in sorted(names, key=lambda name: name.lower() in ("id", "name")))


def _stem(name: str) -> str:
    return re.sub(r"\.[A-Za-z]\w*$", "", name)


def _only_number(name: str) -> int | None:
    numbers = _NUMBER.findall(name)
    return int(numbers[0][:18]) if len(numbers) == 1 else None
