"""Keeps shrunk frames on disk between runs: one entry per episode and camera, with a checksum per frame."""

import math
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import IO

import numpy as np

from streamtrain.data.columns import Column
from streamtrain.data.episode import Columns
from streamtrain.data.loader import EpisodeLoader
from streamtrain.data.shrinking import Shrinker, Shrinking
from streamtrain.storage.cache import DatasetCache
from streamtrain.storage.cache_home import digest
from streamtrain.storage.versions import Stamps, recording, shows_changes
from streamtrain.stream.cache.keys import cache_of, key_of
from streamtrain.stream.worker import announce

_BLOCK_FRAMES = 32


def make_shrinker(loader: EpisodeLoader, shrinkings: Mapping[str, Shrinking], cached: bool) -> Shrinker:
    """A shrinker that keeps its frames between runs, if that is asked for and safe for this loader."""
    if (
        cached
        and shrinkings
        and (cache := cache_of(loader))
        and (loader_key := key_of(loader, listings=False))
    ):
        return FrameCache(shrinkings, cache, loader_key)
    return Shrinker(shrinkings)


class FrameCache(Shrinker):
    """Reads a camera's frames from the cache, and from their source if they are missing or damaged there."""

    def __init__(self, shrinkings: Mapping[str, Shrinking], cache: DatasetCache, loader_key: str) -> None:
        super().__init__(shrinkings)
        self._cache = cache
        self._loader_key = loader_key

    def lacks(self, key: str) -> bool:
        return not all([self._cache.touch(self._name(key, name)) for name in self.shrinkings])  # noqa: C419

    def store(self, key: str, columns: Columns, stamps: Stamps) -> None:
        if not all(map(shows_changes, stamps.values())):
            return
        for name, shrinking in self.shrinkings.items():
            source, entry = columns[name], self._name(key, name)
            is_worth_it = shrinking.changes_size or not source.is_plain
            if is_worth_it and self._cache.read(entry) is None:
                with suppress(Exception):  # a damaged frame is reported when a batch needs it
                    frames = self.shrunk(name, source)
                    size = math.prod(frames.shape) * frames.dtype.itemsize
                    self._cache.write(entry, size, partial(_write, key, frames, stamps))

    def cached(self, key: str, name: str, frames: Column) -> Column:
        checksums = self._cache.read(entry := self._name(key, name))
        if checksums is None or len(checksums) != frames.shape[0]:
            return frames
        return _StoredFrames(self._cache, entry, checksums, frames)

    def _name(self, key: str, name: str) -> str:
        return f"{digest((self._loader_key, key, name, self.shrinkings[name]))}.frames"


def _write(key: str, frames: Column, stamps: Stamps, file: IO[bytes]) -> tuple[Stamps, np.ndarray]:
    """Decode the frames in order, so that a video is read once and without a seek."""
    checksums: list[int] = []
    with recording() as read:
        for start in range(0, frames.shape[0], _BLOCK_FRAMES):
            announce(key)  # a long episode is not a hang
            block = frames.read(start, min(start + _BLOCK_FRAMES, frames.shape[0]))
            checksums += map(zlib.crc32, block)
            file.write(block.data)
    return read | stamps, np.array(checksums, np.uint32)


class _StoredFrames(Column):
    """The frames of a cache entry. Another run may evict or replace it at any time."""

    def __init__(self, cache: DatasetCache, entry: str, checksums: np.ndarray, fallback: Column) -> None:
        self.shape, self.dtype = fallback.shape, fallback.dtype
        self._cache, self._entry = cache, entry
        self._checksums = checksums
        self._fallback = fallback

    def read_into(self, out: np.ndarray, start: int) -> None:
        with suppress(OSError), open(self._cache.folder / self._entry, "rb") as file:
            file.seek(start * out[0].nbytes)
            file.readinto(out.data)
            if list(map(zlib.crc32, out)) == self._checksums[start : start + len(out)].tolist():
                return
            self._cache.remove(self._entry)
        self._fallback.read_into(out, start)
