"""DonkeyCar's tubs: catalogs of JSON Lines, or in the older layout a JSON file for each record."""

import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from streamtrain.data.defaults import Defaults
from streamtrain.data.fields import Spec, image_layout
from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError
from streamtrain.formats.common.folders import Survey, in_order, walk
from streamtrain.formats.common.tables import Fields, TableLoader
from streamtrain.formats.common.timestamps import rate_in_episode
from streamtrain.formats.json_logs.records import Record, fields_of, read_values
from streamtrain.storage.files import File, Location, exists, is_folder, read_bytes
from streamtrain.storage.lru import Lru

_MANIFEST = "manifest.json"
_OLD_RECORD = re.compile(r"record_(\d+)\.json")
_CLOCKS = ("_timestamp_ms", "milliseconds")
_OUTPUTS = ("user/angle", "user/throttle")
_LONGEST_PAUSE = 1000  # in milliseconds. The car stops recording while its throttle is at zero

_records = Lru(64 * 2**20)


class _Run(NamedTuple):
    """Records that follow each other without a break."""

    tub: str  # its folder's path within the dataset, ending in a slash
    catalogs: tuple[str, ...]  # none in the older layout
    start: int
    stop: int


class DonkeyCarLoader(TableLoader):
    """Tubs in any depth of folders. A key is a tub's path and the index of the episode's first record.

    An episode ends with its session, at deleted records, and where the recording has paused.
    """

    format_name = "donkeycar"

    def __init__(self, path: Location, **options: Any) -> None:
        super().__init__(path, **options)
        self._root = self.path if is_folder(self.path) else self.path.parent
        self._runs: dict[str, _Run] = {}
        for prefix, folders, files in walk(self._root):
            if _MANIFEST in files and any(name.endswith(".catalog") for name in files):
                folders.clear()
                records = self._catalogued(prefix)
            else:
                records = self._loose(prefix, files)
            self._runs |= {f"{prefix}{run.start}": run for run in _runs(prefix, records)}
        if not self._runs:
            raise StreamtrainError(f"found no records of a DonkeyCar tub in {self.path} that are not deleted")
        self._use_keys(list(self._runs))

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        beside = (it.with_name(_MANIFEST) for it in survey.ending(".catalog"))
        old = (it for it in survey.ending(".json") if _OLD_RECORD.fullmatch(it.name))
        with suppress(StreamtrainError):
            return any(map(exists, beside)) or any(b'"user/angle"' in read_bytes(it, 4096) for it in old)
        return False

    def default_fields(self, spec: Spec) -> Defaults:
        """As in DonkeyCar's own default model: the camera gives the steering and the throttle."""
        cameras = tuple(name for name, it in spec.items() if it.is_numeric and image_layout(name, it))
        if not set(_OUTPUTS) <= spec.keys():
            return super().default_fields(spec)
        return Defaults(cameras, _OUTPUTS, notes=self._notes())

    def _stated_metadata(self, part: str) -> Metadata:
        fields = self._fields(max(self._runs, key=lambda key: self._runs[key].stop - self._runs[key].start))
        clocks = {f"{name}/time_ms": fields[name] for name in _CLOCKS if name in fields}
        return Metadata(rate_in_episode(clocks, Metadata()), units=dict.fromkeys(_CLOCKS, "ms"))

    def _parsing_options(self, key: str) -> Hashable:
        return self._runs[key]  # deleting records changes the episodes, but no catalog

    def _table_path(self, key: str) -> Path:
        return self._root / self._runs[key].tub / _MANIFEST

    def _files(self, key: str) -> tuple[File, ...]:
        run = self._runs[key]
        names = run.catalogs or (f"record_{index}.json" for index in range(run.start, run.stop))
        return tuple(File.at(f"{self._root}/{run.tub}{name}") for name in names)

    def _parse(self, key: str, files: tuple[File, ...]) -> Fields:
        run, folder = self._runs[key], self._table_path(key).parent
        indices = range(run.start, run.stop)
        records = [
            it for file in files for it in _read(file) if not run.catalogs or it.get("_index") in indices
        ]
        if len(records) != len(indices):
            raise StreamtrainError(f"{folder} has changed since the dataset was opened")
        return fields_of(records, str(folder), sum(file.size for file in files))

    def _catalogued(self, prefix: str) -> Iterator[tuple[int, str, Record]]:
        """The index, the catalog and the values of each record that is not deleted."""
        manifest = File.at(self._root / prefix / _MANIFEST)
        try:
            stated = read_values(manifest)[4]
            names, deleted = list(stated["paths"]), set(stated["deleted_indexes"])
        except (LookupError, TypeError):
            raise StreamtrainError(
                f"{manifest.path} is damaged: its fifth line must list the catalogs"
            ) from None
        for name in (str(it).replace("\\", "/").rpartition("/")[2] for it in names):
            file = File.at(self._root / prefix / name)
            for record in _read(file) if file.size else ():
                if not isinstance(record.get("_index"), int):
                    raise StreamtrainError(f"{file.path} has a record without an _index")
                if record["_index"] not in deleted:
                    yield record["_index"], name, record

    def _loose(self, prefix: str, files: list[str]) -> Iterator[tuple[int, str, Record]]:
        """In the older layout, records are deleted as files, or listed in exclude.json."""
        excluded = (
            read_values(File.at(self._root / prefix / "exclude.json"))[0] if "exclude.json" in files else ()
        )
        for match in filter(None, map(_OLD_RECORD.fullmatch, in_order(files))):
            if int(match[1]) not in excluded:
                yield int(match[1]), "", _read(File.at(self._root / prefix / match[0]))[0]


def _read(file: File) -> list[Record]:
    if (records := _records.get(file)) is None:
        records = read_values(file)
        if not records or not all(isinstance(it, dict) for it in records):
            raise StreamtrainError(f"{file.path} holds something else than the records of a tub")
        _records.put(file, records, 8 * file.size)
    return records


def _runs(tub: str, records: Iterator[tuple[int, str, Record]]) -> Iterator[_Run]:
    run, session, time = None, None, 0.0
    for index, catalog, record in records:
        now = next((it for it in map(record.get, _CLOCKS) if isinstance(it, int | float)), time)
        if run and (
            index != run.stop or record.get("_session_id") != session or abs(now - time) > _LONGEST_PAUSE
        ):
            yield run
            run = None
        run = run or _Run(tub, (), index, index)
        is_new = catalog and catalog not in run.catalogs[-1:]
        run = run._replace(stop=index + 1, catalogs=(*run.catalogs, catalog) if is_new else run.catalogs)
        session, time = record.get("_session_id"), now
    if run:
        yield run
