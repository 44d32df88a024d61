"""`EpisodeStream`: the public iterator of batches, for use with any training loop."""

import os
from collections.abc import Iterator
from typing import Self

from streamtrain.data.dataset import Dataset
from streamtrain.data.reader import Reader
from streamtrain.data.shrinking import shrinkings
from streamtrain.errors import StreamtrainError, check_whole, unknown
from streamtrain.stream.batch import Batch
from streamtrain.stream.cache.episodes import make_cache
from streamtrain.stream.cache.frames import make_shrinker
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.feed import Feed, default_buffer_bytes
from streamtrain.stream.pool import Pool
from streamtrain.stream.sampler import Sampler, check_windows
from streamtrain.stream.scan import episode_lengths, find_spec


class EpisodeStream:
    """An iterator of padded batches, loaded ahead by a pool of processes. Use it in a `with` block.

    The batches depend on the dataset and the seed alone, never on the number or speed of the loaders.
    Every episode or window appears exactly once per epoch, so an epoch's last batch may be short.

    Args:
        batch_size: episodes, or windows, in a batch.
        window: cut each episode into consecutive windows of this many steps. Default: whole episodes.
        workers: loader processes; 0 loads in the caller. Default: from the cores available.
        buffer_bytes: the memory limit for prefetched batches, though one is always loaded.
            Default: a quarter of what is available.
        on_error: `raise` stops at an unusable episode; `skip` leaves it out and lists it in `skipped`.
        augment: whether to apply the loader's `augment`.
        load_timeout: seconds after which an episode that is still loading counts as unusable.
        cache_bytes: size of the cache of decoded episodes; 0 for none. Default: a quarter of the available
            memory, if there are several epochs and a built-in loader has to decode.
        cache_dir: keep the cache on disk in this folder, rather than in memory.
        by_length: put episodes of similar length in one batch, for less padding.
        stride: steps between the starts of windows. Default: `window`, so that none overlap.
        burn_in: earlier steps to put before each window, which `batch.loss_mask` leaves out.
        pad: if false, an episode's last window starts earlier, so that it needs no padding.
        image_size: shrink images to at most this many pixels on their longer side, as `fit` does. Unless
            `cache_bytes` is 0, they are all decoded before the first batch, and kept on disk for later runs.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int = 4,
        *,
        epochs: int = 1,
        window: int | None = None,
        workers: int | None = None,
        seed: int = 0,
        buffer_bytes: int | None = None,
        on_error: str = "raise",
        shuffle: bool = True,
        augment: bool = True,
        load_timeout: float | None = None,
        cache_bytes: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        by_length: bool = False,
        stride: int | None = None,
        burn_in: int = 0,
        pad: bool = True,
        image_size: int | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise StreamtrainError(f"EpisodeStream needs a Dataset or open_dataset(...), not {dataset!r}")
        _check_counts(1, batch_size=batch_size, window=window, buffer_bytes=buffer_bytes, stride=stride)
        _check_counts(0, epochs=epochs, workers=workers, seed=seed, cache_bytes=cache_bytes, burn_in=burn_in)
        _check_counts(8, image_size=image_size)
        check_windows(window, stride, burn_in, pad)
        if on_error not in ("raise", "skip"):
            raise StreamtrainError(unknown("on_error", on_error, ("raise", "skip")))
        self._error_policy = ErrorPolicy(skip=on_error == "skip")
        self._pool = Pool(workers, load_timeout)
        try:
            keys, lengths, self._count = dataset.episode_keys, None, 0
            self._batches: Iterator[tuple[int, Batch | None]] = iter(())
            if not keys:
                return
            spec = find_spec(self._pool, dataset)
            reader = Reader(dataset.loader, spec, [name for name, field in spec.items() if field.is_text])
            cameras = shrinkings(reader.spec, image_size) if image_size else {}
            shrinker = make_shrinker(reader.loader, cameras, cached=cache_bytes != 0)
            if window or by_length or cameras:
                measured = episode_lengths(self._pool, reader, keys, self._error_policy, shrinker)
                keys, lengths = list(measured), list(measured.values())
            reader = reader.with_shrinker(shrinker)
            sampler = Sampler(
                keys,
                batch_size,
                seed=seed,
                shuffle=shuffle,
                window=window,
                lengths=lengths,
                stride=stride,
                pad=pad,
                lead=burn_in,
                by_length=by_length,
            )
            buffer_bytes = buffer_bytes or default_buffer_bytes()
            self._count = epochs * sampler.batches_per_epoch
            size = 0 if cache_bytes is None and epochs == 1 else cache_bytes
            folder = os.fspath(cache_dir) if cache_dir else None
            cache = make_cache(reader, keys, size, default_buffer_bytes(), folder)
            feed = Feed(self._pool, reader, sampler, self._error_policy, buffer_bytes, augment, cache)
            self._batches = feed.batches(0, self._count)
        except BaseException:
            self.close()
            raise

    @property
    def skipped(self) -> dict[str, str]:
        """The reason for each episode skipped so far, by key."""
        return dict(self._error_policy.skipped)

    def __len__(self) -> int:
        """The number of batches over all epochs, if no episode is skipped."""
        return self._count

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        try:
            while (batch := next(self._batches)[1]) is None:
                pass
        except BaseException:
            self.close()
            raise
        return batch

    def close(self) -> None:
        """Stop the loader processes. Batches that were already returned stay valid."""
        self._pool.close()
        self._batches = iter(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None or name in ("batch_size", "epochs", "seed", "burn_in"):  # others may be None
            check_whole(name, count, least)
