"""One JSON or JSON Lines file per episode, with a record for each step."""

import re
from contextlib import suppress
from typing import Any

from streamtrain.data.episode import flattened
from streamtrain.data.health.failures import Mark, stored_mark
from streamtrain.data.metadata import Metadata
from streamtrain.data.text_columns import stated_instruction
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.attributes import from_attributes, is_metadata
from streamtrain.formats.common.folders import CSV_SUFFIXES, Survey, find_files, may_be_episodes, suffix
from streamtrain.formats.common.tables import Fields, TableLoader
from streamtrain.formats.filetypes.named_arrays import ARRAY_SUFFIXES
from streamtrain.formats.json_logs.records import Log, NoStepsError, Record, fields_of, read_log
from streamtrain.storage.files import COLUMN_BYTES, File, Location, known

_LINES_SUFFIXES = (".jsonl", ".ndjson")
_SUFFIXES = (*_LINES_SUFFIXES, ".json")
_PROBED_FILES = 16


class JSONLoader(TableLoader):
    """A folder of JSON or JSON Lines files, one per episode. A key is the file's path within the folder."""

    format_name = "json"

    def __init__(self, path: Location, **options: Any) -> None:
        super().__init__(path, **options)
        root, names = find_files(self.path, _SUFFIXES)
        if not names:
            raise StreamtrainError(f"found no .json or .jsonl files in {self.path}")
        # Files whose names differ only by a number are of one kind, such as every episode's meta.json.
        kinds: dict[str, list[str]] = {}
        for name in names:
            kinds.setdefault(re.sub(r"\d+", "0", name.rpartition("/")[2]), []).append(name)
        logs = {it for own in kinds.values() if any(_may_be_log(root / it) for it in own[:3]) for it in own}
        if not logs:
            read_log(File.at(root / names[0]))  # raises, if it has no records at all
            raise StreamtrainError(f"no JSON file in {self.path} has numbers at two or more steps")
        self._use_files(root, [name for name in names if name in logs])

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        paths = may_be_episodes(survey, survey.ending(*_SUFFIXES))[:_PROBED_FILES]
        if survey.ending(*ARRAY_SUFFIXES, *CSV_SUFFIXES):  # then one JSON file is more likely a report
            return sum(_may_be_log(it, if_damaged=False) for it in paths) > 1
        return any(map(_may_be_log, paths))

    def _parse(self, key: str, files: tuple[File, ...]) -> Fields:
        log = read_log(file := files[0])
        _remember(file, log)
        return fields_of(log.records, file.path, file.size)

    def _about(self, key: str) -> Record:
        file = File.at(self._root / key)
        found = known.get((file, "about"))
        return _remember(file, read_log(file)) if found is None else found

    def _stated_metadata(self, part: str) -> Metadata:
        for key in self._names:
            with suppress(StreamtrainError):
                stated = {name.rpartition("/")[2]: it for name, it in self._about(key).items()}
                general = {name: it for name, it in stated.items() if is_metadata(name)}
                return from_attributes(general, {name: {} for name in self._fields(key)})
        return Metadata()

    def _stored_mark(self, key: str) -> Mark | None:
        return stored_mark(self._about(key), "the file")

    def _stored_instruction(self, key: str) -> str | None:
        return stated_instruction(self._about(key))


def _remember(file: File, log: Log) -> Record:
    about = dict(flattened(log.about))
    return known.put((file, "about"), about, COLUMN_BYTES + len(repr(about)))


def _may_be_log(path: Location, if_damaged: bool = True) -> bool:
    """A file that cannot be parsed may be one, and is then reported as a bad episode."""
    try:
        file = File.at(path)
        records = read_log(file).records
        columns = fields_of(records[:_PROBED_FILES], file.path, file.size).values()
    except NoStepsError:
        return False
    except StreamtrainError:
        return if_damaged
    has_steps = len(records) > 1 or suffix(file.path) in _LINES_SUFFIXES
    return has_steps and any(isinstance(it, str) or it.dtype.kind == "f" for it in columns)
