"""Diffusion Policy's replay buffer: Zarr arrays of all episodes end to end, cut by `episode_ends`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from streamtrain.data.columns import Column, Rows
from streamtrain.data.defaults import Defaults, guess_defaults, role
from streamtrain.data.fields import Spec, image_layout
from streamtrain.data.health.failures import Mark, stored_mark
from streamtrain.data.limits import check_claim, check_episode_count
from streamtrain.data.loader import Episode
from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.formats.base import FileLoader, choice
from streamtrain.formats.common.attributes import from_attributes
from streamtrain.formats.common.columns import Deferred, Repeated, as_text, broken
from streamtrain.formats.common.folders import Survey, in_order, splits_by_folder, suffix, walk
from streamtrain.formats.zarr.array import ZarrArray, open_array
from streamtrain.formats.zarr.attributes import attributes
from streamtrain.formats.zarr.store import ENDS, HEADERS, FolderStore, Store, ZipStore, zip_stores
from streamtrain.formats.zarr.videos import camera_column, cameras_in, surplus_frames
from streamtrain.storage.files import Location, exists, is_folder

_PROBED_ZIPS = 8
# Contacts result from the action, `stage` is the operator's mark, and UMI repeats each demo's first and
# last pose on all its rows.
_NEVER_INPUT = re.compile(r"n_contacts|stage|.*demo_(start|end)_pose")
_UMI_ACTION = re.compile(r"robot\d+_(eef_pos|eef_rot_axis_angle|gripper_width)")
_OUTCOME_ARRAYS = ("success", "successes", "is_success", "episode_success", "failed")
_CACHE_NAME = re.compile(r"[0-9a-f]{32}\.zarr")


class ZarrLoader(FileLoader):
    """Replay buffers of Diffusion Policy and UMI, as folders or zips.

    A key is the episode's number, or `<store>/<number>` if there are several stores.

    Args:
        missing_chunks: `error`, or `fill` to read an absent chunk as the array's fill value.
    """

    format_name = "zarr"

    def __init__(self, path: Location, *, missing_chunks: str = "error", **options: Any) -> None:
        super().__init__(path, **options)
        fill_missing = choice("missing_chunks", missing_chunks, ("error", "fill")) == "fill"
        self._buffers: dict[str, _Buffer] = {}
        self._errors: dict[str, str] = {}  # stores that cannot be opened
        for place in _candidates(self.path):
            name = place.relative_to(self.path).as_posix() if self.path in place.parents else place.name
            try:
                stores: Sequence[Store] = [FolderStore(place)] if is_folder(place) else zip_stores(place)
                for store in stores:
                    inner = f"/{getattr(store, 'prefix', '')}".rstrip("/") if len(stores) > 1 else ""
                    self._buffers[name + inner] = _Buffer(store, fill_missing)
            except StreamtrainError as error:
                if is_folder(place) or place == self.path or _named_as_store(place):
                    self._errors[name] = str(error)
        if not self._buffers:
            raise StreamtrainError(
                next(iter(self._errors.values()), f"found no Zarr store with {ENDS} at {self.path}")
            )
        self._drop_copies()
        for store in (buffer.store for buffer in self._buffers.values() if not buffer.cameras):
            if isinstance(store, ZipStore) and store.videos:
                warn(
                    f"the {store.videos} video(s) in {store.path} are not read. Unzip it to use its cameras."
                )
        if absent := sum(len(buffer.ends) - buffer.present for buffer in self._buffers.values()):
            warn(f"{absent} episode(s) that {ENDS} declares lie past the end of the arrays in {self.path}")

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        folders = {file.parent for file in survey.files}
        if _enclosing(survey.path) or any(map(_enclosing, folders)):
            return True
        zips = [path for path in survey.ending(".zip") if path == survey.path or not _is_hdf5_cache(path)]
        if any(map(_named_as_store, zips)):
            return True
        for path in zips[:_PROBED_ZIPS]:
            with suppress(StreamtrainError):
                if zip_stores(path):
                    return True
        return False

    def list_episodes(self) -> list[str]:
        several = len(self._buffers) + len(self._errors) > 1
        keys = []
        for name in in_order([*self._buffers, *self._errors]):
            if name in self._errors:  # listed as one episode, to be reported or skipped like any other
                keys.append(name)
            else:
                keys += [f"{name}/{n}" if several else str(n) for n in range(self._buffers[name].present)]
        return keys

    def list_splits(self) -> Mapping[str, Sequence[str]]:
        """The splits given by folders called `train` and `val`, or stores such as `train.zarr`."""
        plain = {re.sub(r"(?i)(\.zarr)?(\.zip)?/", "/", key, count=1): key for key in self.list_episodes()}
        return {name: [plain[key] for key in keys] for name, keys in splits_by_folder(plain).items()}

    def load(self, key: str) -> Episode:
        if key in self._errors:
            raise StreamtrainError(self._errors[key])
        return self._matched_by_name(key, self._buffers[self._metadata_part_of(key)].episode(_number(key)))

    def default_fields(self, spec: Spec) -> Defaults:
        constant = {name for buffer in self._buffers.values() for name in buffer.per_episode}
        allowed = {n: field for n, field in spec.items() if not (_NEVER_INPUT.fullmatch(n) or n in constant)}
        guess = guess_defaults(allowed)
        cameras = [name for name in allowed if role(name) == "other" and image_layout(name, spec[name])]
        inputs = tuple(dict.fromkeys((*guess.inputs, *cameras)))
        if guess.outputs:
            return Defaults(inputs, guess.outputs)
        poses = " ".join(f"{name}@1" for name in inputs if _UMI_ACTION.fullmatch(name))
        note = (
            f"UMI stores no action. To predict the gripper's next pose, pass --outputs {poses}"
            if poses
            else "This buffer stores no action. To predict a field's next value, pass --outputs FIELD@1"
        )
        return Defaults(inputs, (), notes=(note,))

    def _metadata_parts(self) -> Sequence[str]:
        return list(self._buffers)

    def _metadata_part_of(self, key: str) -> str:
        return key.rpartition("/")[0] or next(iter(self._buffers))

    def _stated_metadata(self, part: str) -> Metadata:
        return self._buffers[part].metadata

    def _stored_mark(self, key: str) -> Mark | None:
        outcomes, number = self._buffers[self._metadata_part_of(key)].outcomes, _number(key)
        return stored_mark({name: it.read(number, number + 1) for name, it in outcomes.items()}, "meta")

    def _surplus_frames(self, key: str, camera: str) -> str | None:
        buffer, number = self._buffers[self._metadata_part_of(key)], _number(key)
        if camera not in buffer.cameras or "timestamp" not in buffer.arrays:
            return None
        path = f"{buffer.videos}/{number}/{buffer.cameras[camera]}"
        return surplus_frames(path, buffer.episode(number)["timestamp"])

    def _drop_copies(self) -> None:
        """Leave out a zip whose episodes are also in a folder, such as a download or a recording's cache."""
        folders = [buffer for buffer in self._buffers.values() if isinstance(buffer.store, FolderStore)]
        copies = [name for name, buffer in self._buffers.items() if any(map(buffer.is_zip_of, folders))]
        for name in copies:
            del self._buffers[name]
        if copies:
            warn(f"left out, as the same episodes are also there unzipped: {listing(copies, 5)}")


class _Buffer:
    """One store: where its episodes end, and the headers of its arrays."""

    def __init__(self, store: Store, fill_missing: bool) -> None:
        self.store = store
        self.ends = _episode_ends(store)
        self.arrays: dict[str, ZarrArray] = {}
        self.errors: dict[str, str] = {}
        for node in in_order(store.nodes()):
            try:
                if array := open_array(store, node, fill_missing):
                    self.arrays[node.removeprefix("data/")] = array
            except StreamtrainError as error:
                self.errors[node.removeprefix("data/")] = str(error)
        if not self.arrays:
            raise StreamtrainError(next(iter(self.errors.values()), f"{store.name('data')} holds no arrays"))
        total, count = int(self.ends[-1]), len(self.ends)
        rows = {name: array.shape[0] if array.shape else 1 for name, array in self.arrays.items()}
        longest = max(rows.values())
        self.per_episode = {name for name in rows if rows[name] in (1, count) and rows[name] < longest}
        self.per_episode |= {name for name, array in self.arrays.items() if not array.shape}
        self.present = int(np.searchsorted(self.ends, longest, side="right"))
        if not self.present:
            raise StreamtrainError(
                f"{store.name(ENDS)} ends the first episode at row {self.ends[0]:,}, "
                f"but the arrays have {longest:,} rows"
            )
        # Other surplus rows are harmless: an interrupted recording extends the arrays before the ends.
        for name in rows:
            if count > 1 and rows[name] == total + count and total in rows.values():
                self.errors[name] = (
                    f"{store.name(f'data/{name}')} has {rows[name]:,} rows for {total:,} steps, one too many "
                    f"for each episode, so {ENDS} does not apply to it"
                )
        self.videos = store.path.parent / "videos"
        recorded = store.path.name.lower().startswith("replay_buffer") and is_folder(self.videos)
        self.cameras = cameras_in(self.videos) if recorded else {}

    def episode(self, number: int) -> dict[str, Column]:
        start, stop = int(self.ends[number - 1]) if number else 0, int(self.ends[number])
        columns: dict[str, Column] = {}
        for name, array in self.arrays.items():
            if name in self.per_episode:
                own = array.shape[:1] == (len(self.ends),)
                column: Column = Repeated(Rows(array, number, number + 1) if own else array, stop - start)
            elif stop > array.shape[0]:
                column = broken(
                    f"{self.store.name(array.node)} has {array.shape[0]:,} rows, "
                    f"but the episode ends at row {stop:,}"
                )
            else:
                column = Rows(array, start, stop)
            columns[name] = column if array.dtype.kind in "biuf" else Deferred(as_text, column)
        columns |= {name: broken(reason) for name, reason in self.errors.items()}
        for name, file in self.cameras.items():
            make = partial(camera_column, stop - start, columns.get("timestamp"))
            columns.setdefault(name, Deferred(make, f"{self.videos}/{number}/{file}"))
        return columns

    @cached_property
    def outcomes(self) -> dict[str, ZarrArray]:
        """The arrays under `meta/` that say how each episode ended."""
        nodes = (f"meta/{name}" for name in _OUTCOME_ARRAYS)
        stored = (node for node in nodes if any(self.store.version(f"{node}/{it}") for it in HEADERS))
        arrays = filter(None, (open_array(self.store, node, fill_missing=True) for node in stored))
        return {
            array.node.removeprefix("meta/"): array for array in arrays if array.shape[:1] == self.ends.shape
        }

    @cached_property
    def metadata(self) -> Metadata:
        groups = attributes(self.store, "") | attributes(self.store, "meta") | attributes(self.store, "data")
        by_field = {name: attributes(self.store, array.node) for name, array in self.arrays.items()}
        return from_attributes(groups, by_field)

    def is_zip_of(self, folder: "_Buffer") -> bool:
        path, other = self.store.path, folder.store.path
        if isinstance(self.store, FolderStore) or path.parent not in other.parents:
            return False
        unpacked_as = {path.stem, f"{path.stem}.zarr", self.store.prefix.partition("/")[0]}
        related = other.relative_to(path.parent).parts[0] in unpacked_as or _CACHE_NAME.fullmatch(path.stem)
        return bool(related) and np.array_equal(self.ends, folder.ends)


def _number(key: str) -> int:
    return int(key.rpartition("/")[2])


def _episode_ends(store: Store) -> np.ndarray:
    array = open_array(store, ENDS)
    if array is None or len(array.shape) != 1 or array.dtype.kind not in "iuf":
        raise StreamtrainError(f"{store.name(ENDS)} must be a list of row numbers")
    check_claim(store.name(ENDS), array.shape, array.dtype.itemsize, 0)
    ends = array.read()
    if not len(ends):
        raise StreamtrainError(f"{store.name(ENDS)} is empty: no episode was recorded")
    if not (np.all(ends[1:] >= ends[:-1]) and ends[0] >= 0 and ends[-1] < 2**62) or np.any(ends % 1):
        raise StreamtrainError(
            f"{store.name(ENDS)} must hold cumulative row counts, not {listing(ends[:100], 8)}"
        )
    check_episode_count(f"{store.name(ENDS)}, in empty episodes alone,", int((np.diff(ends) == 0).sum()), 0)
    return ends.astype(np.int64)


def _enclosing(path: Path) -> Path | None:
    """The store that `path` is, or is a part of."""
    if is_folder(path / ENDS):
        return path
    for part in (path, *path.parents):
        inside = part.name in ("data", "meta", ".zgroup", ".zattrs", ".zmetadata", "zarr.json")
        if inside and is_folder(part.parent / ENDS):
            return part.parent
        if part.name == "videos" and is_folder(part.parent / "replay_buffer.zarr" / ENDS):
            return part.parent / "replay_buffer.zarr"
    return None


def _candidates(path: Path) -> Iterator[Path]:
    """The folders that are stores, and the files that may be zips of some."""
    if (store := _enclosing(path)) or not is_folder(path):
        yield store or path
        return
    for prefix, folders, files in walk(path):
        stores = [name for name in folders if is_folder(path / prefix / name / ENDS)]
        folders[:] = [name for name in folders if name not in stores]
        zips = [name for name in files if suffix(name) == ".zip" and not _is_hdf5_cache(path / prefix / name)]
        yield from (path / prefix / name for name in in_order(stores + zips))


def _named_as_store(path: Path) -> bool:
    return path.name.lower().endswith(".zarr.zip")


def _is_hdf5_cache(path: Path) -> bool:
    """Whether this is the cache, such as `image.hdf5.zarr.zip`, that Diffusion Policy leaves beside HDF5."""
    return path.name.endswith(".hdf5.zarr.zip") and exists(str(path).removesuffix(".zarr.zip"))
