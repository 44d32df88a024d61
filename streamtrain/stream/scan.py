"""Runs a function on every episode in the pool, to check and measure a dataset before making batches."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TypeVar

from streamtrain.data.dataset import Dataset, resolve_spec
from streamtrain.data.episode import Description, as_episode_error, describe_episode
from streamtrain.data.fields import Spec
from streamtrain.data.health.checker import Findings
from streamtrain.data.loader import EpisodeLoader, is_built_in
from streamtrain.data.reader import Reader, map_here
from streamtrain.data.shrinking import Shrinker
from streamtrain.data.statistics import Statistics, merge_into
from streamtrain.data.summary import Summary, store_frames, summarize
from streamtrain.errors import EpisodeError
from streamtrain.storage.versions import LISTING, Stamp, Stamps
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.pool import Pool
from streamtrain.stream.worker import announce

Result = TypeVar("Result")
AnyReader = TypeVar("AnyReader", bound=Reader)

_MAX_CHUNK_EPISODES = 32
_MOST_FILES = 32  # watched for changes, of an episode with a file for each step


@dataclass
class DatasetScan:
    """The usable episodes of a dataset, in order, and their statistics."""

    keys: list[str] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    statistics: Statistics = field(default_factory=dict)
    heaviest: tuple[int, str] = (0, "")  # bytes and key of the episode that takes the most memory to load
    files: dict[str, tuple[Stamp, list[str]]] = field(default_factory=dict)  # each with its episodes' keys
    stamps: Stamps = field(default_factory=dict)  # of all that was read; `files` has only those to watch


def scan(
    pool: Pool,
    reader: Reader,
    keys: Sequence[str],
    error_policy: ErrorPolicy,
    advance: Callable[[], None],
    known: Mapping[str, Summary | EpisodeError] | None = None,
    findings: Findings | None = None,
    shrinker: Shrinker | None = None,
) -> DatasetScan:
    """Check every episode and gather statistics. Episodes in `known` are not read. `advance` counts each.

    With `findings`, the health checks run in the same pass, and add to it. A `shrinker` stores the frames.
    """
    result = DatasetScan()
    known = known or {}
    function = partial(summarize, checker=findings.checker if findings else None, shrinker=shrinker)
    found = map_episodes(pool, reader, [key for key in keys if key not in known], function)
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
            for path, found_stamp in summary.files:
                result.stamps.setdefault(path, found_stamp)
            watched = [it for it in summary.files if not it[0].endswith(LISTING)]
            for path, found_stamp in watched[:: len(watched) // _MOST_FILES + 1]:
                result.files.setdefault(path, (found_stamp, []))[1].append(key)
            if findings and summary.observations:
                findings.add(key, summary.digest, summary.observations)
        advance()
    return result


def find_spec(pool: Pool, dataset: Dataset) -> Spec:
    """Find `dataset.spec`. A user's `load` runs in the pool, so that its crash or hang is reported."""
    if pool.workers and not is_built_in(dataset.loader):
        registered = pool.register(partial(_describe, dataset.loader))
        return resolve_spec(dataset, lambda key: pool.result(pool.submit(registered, key)))
    return dataset.spec


def _describe(loader: EpisodeLoader, key: str) -> Description:
    announce(key)
    try:
        return describe_episode(loader, key, None)
    except Exception as error:
        raise as_episode_error(loader, key, error) from None


def episode_lengths(
    pool: Pool, reader: Reader, keys: Sequence[str], error_policy: ErrorPolicy, shrinker: Shrinker
) -> dict[str, int]:
    """The length of every usable episode. No field is read, apart from the frames that `shrinker` stores."""
    lengths = {}
    for key, length in map_episodes(pool, reader, keys, partial(store_frames, shrinker)):
        if isinstance(length, EpisodeError):
            error_policy.report(length)
        else:
            lengths[key] = length
    return lengths


def store_missing_frames(
    pool: Pool,
    reader: Reader,
    keys: Sequence[str],
    shrinker: Shrinker,
    advance: Callable[[], None],
) -> None:
    """Let `shrinker` store the frames that it lacks. Errors are left for the batch that needs the episode."""
    if missing := list(filter(shrinker.lacks, keys)):
        for _ in map_episodes(pool, reader, missing, partial(store_frames, shrinker)):
            advance()


def map_episodes(
    pool: Pool, reader: AnyReader, keys: Sequence[str], function: Callable[[AnyReader, str], Result]
) -> Iterator[tuple[str, Result | EpisodeError]]:
    """Run `function` on each episode in the pool. Yields each key in order, with its result or its error."""
    registered = pool.register(partial(_apply_to_chunk, reader, function))
    ahead = 2 * pool.workers + 1
    size = max(1, min(_MAX_CHUNK_EPISODES, len(keys) // (4 * ahead)))
    chunks = (list(keys[start : start + size]) for start in range(0, len(keys), size))
    submitted = ((chunk, pool.submit(registered, chunk)) for chunk in chunks)
    pending = deque(islice(submitted, ahead))
    while pending:
        chunk, future = pending.popleft()
        results: dict[str, Result | EpisodeError] = {}
        while len(results) < len(chunk):
            try:
                results |= pool.result(future)
            except EpisodeError as error:  # its process crashed or hung, so the chunk's results are lost
                results[error.key] = error
                future = pool.submit(registered, [key for key in chunk if key not in results])
        yield from ((key, results[key]) for key in chunk)
        pending.extend(islice(submitted, 1))


def _apply_to_chunk(
    reader: AnyReader, function: Callable[[AnyReader, str], Result], keys: list[str]
) -> dict[str, Result | EpisodeError]:
    results: dict[str, Result | EpisodeError] = {}
    for key in keys:
        announce(key)
        results.update(map_here(reader, [key], function))
    return results
