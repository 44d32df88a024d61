"""One pass over a dataset in the pool, before any batch is made."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from streamtrain.data.dataset import Dataset, settle_spec
from streamtrain.data.episode import Description, blame, describe_episode, length_of
from streamtrain.data.fields import Spec
from streamtrain.data.loader import EpisodeLoader, is_built_in
from streamtrain.data.reader import Reader
from streamtrain.data.statistics import Statistics, merge_into
from streamtrain.data.summary import Summary, summarize
from streamtrain.errors import EpisodeError
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.pool import Pool
from streamtrain.stream.worker import announce

Result = TypeVar("Result")
AnyReader = TypeVar("AnyReader", bound=Reader)

_LARGEST_CHUNK = 32


@dataclass
class DatasetScan:
    """The usable episodes of a dataset, in order."""

    keys: list[str] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    statistics: Statistics = field(default_factory=dict)
    heaviest: tuple[int, str] = (0, "")  # the most bytes that loading one episode holds, and its key


def scan(
    pool: Pool,
    reader: Reader,
    keys: Sequence[str],
    error_policy: ErrorPolicy,
    advance: Callable[[], None],
    known: Mapping[str, Summary] | None = None,
) -> DatasetScan:
    """Check every episode and gather statistics. `advance` is called once for each."""
    result = DatasetScan()
    known = known or {}
    found = visit(pool, reader, [key for key in keys if key not in known], summarize)
    for key in keys:
        summary = known.get(key) or next(found)[1]
        if isinstance(summary, EpisodeError):
            error_policy.report(summary)
        else:
            result.keys.append(key)
            result.lengths.append(summary.length)
            result.digests.append(summary.digest)
            result.heaviest = max(result.heaviest, (summary.held_bytes, key))
            merge_into(result.statistics, summary.statistics)
        advance()
    return result


def find_spec(pool: Pool, dataset: Dataset) -> Spec:
    """`dataset.spec`. A user's `load` is called in the pool, where a crash or a hang is survived."""
    if pool.workers and not is_built_in(dataset.loader):
        job = pool.job(partial(_describe, dataset.loader))
        return settle_spec(dataset, lambda key: pool.result(pool.submit(job, key)))
    return dataset.spec


def _describe(loader: EpisodeLoader, key: str) -> Description:
    announce(key)
    try:
        return describe_episode(loader, key, None)
    except Exception as error:
        raise blame(loader, key, error) from None


def measure(pool: Pool, reader: Reader, keys: Sequence[str], error_policy: ErrorPolicy) -> dict[str, int]:
    """The length of every usable episode. Built-in readers find it without reading any field."""
    lengths = {}
    for key, length in visit(pool, reader, keys, _length):
        if isinstance(length, EpisodeError):
            error_policy.report(length)
        else:
            lengths[key] = length
    return lengths


def visit(
    pool: Pool, reader: AnyReader, keys: Sequence[str], look: Callable[[AnyReader, str], Result]
) -> Iterator[tuple[str, Result | EpisodeError]]:
    """Each key in order, with what `look` returned for it in a loader process, or with its error."""
    job = pool.job(partial(_look_at_each, reader, look))
    ahead = 2 * pool.workers + 1
    size = max(1, min(_LARGEST_CHUNK, len(keys) // (4 * ahead)))
    chunks = deque(list(keys[start : start + size]) for start in range(0, len(keys), size))
    pending = deque((chunk, pool.submit(job, chunk)) for chunk in _take(chunks, ahead))
    while pending:
        chunk, future = pending.popleft()
        results: dict[str, Result | EpisodeError] = {}
        while len(results) < len(chunk):
            try:
                results |= pool.result(future)
            except EpisodeError as error:  # it crashed or hung its process, and took the chunk with it
                results[error.key] = error
                future = pool.submit(job, [key for key in chunk if key not in results])
        yield from ((key, results[key]) for key in chunk)
        pending.extend((chunk, pool.submit(job, chunk)) for chunk in _take(chunks, 1))


def _take(chunks: deque[list[str]], count: int) -> list[list[str]]:
    return [chunks.popleft() for _ in range(min(count, len(chunks)))]


def _length(reader: Reader, key: str) -> int:
    return length_of(reader.open(key))


def _look_at_each(
    reader: AnyReader, look: Callable[[AnyReader, str], Result], keys: list[str]
) -> dict[str, Result | EpisodeError]:
    results: dict[str, Result | EpisodeError] = {}
    for key in keys:
        announce(key)
        try:
            results[key] = look(reader, key)
        except Exception as error:
            results[key] = blame(reader.loader, key, error)
    return results
