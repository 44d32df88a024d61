"""Keeps the results of a pass over the episodes, so that a repeated run reads none of them again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from streamtrain.data.health.problems import Problem
from streamtrain.data.summary import Summary, summarize
from streamtrain.errors import EpisodeError
from streamtrain.planning.splits import Split
from streamtrain.stream.cache.keys import cache_of, key_of
from streamtrain.stream.pool import Pool
from streamtrain.stream.scan import DatasetScan, map_episodes, store_missing_frames


@dataclass(frozen=True)
class Scanned:
    """The results of one pass. `scans` and `idle` have an entry for each split."""

    scans: list[DatasetScan]
    idle: list[Mapping[str, int]]
    problems: list[Problem]
    copies: list[list[str]]  # groups of training or validation episodes with the same values


def reused_or_scanned(
    pool: Pool,
    splits: Sequence[Split],
    unread: Mapping[str, Summary | EpisodeError],
    depends_on: object,
    scan: Callable[[], Scanned],
    advance: Callable[[], None],
) -> Scanned:
    """The stored result of `scan` if its files are unchanged, or else a new one, which is then stored.

    Args:
        splits: still without their scans.
        depends_on: all that shapes the result, besides the splits' readers and keys and `unread`.
    """
    caches = [cache_of(split.reader.loader) for split in splits]
    key = all(caches) and key_of(([(it.reader, it.asked) for it in splits], unread, depends_on))
    if not (key and (cache := caches[0])):
        return scan()
    stored: Scanned | None = cache.read(name := f"{key}.scan")
    if stored and _fail_again(pool, splits, stored, unread):
        for split, found in zip(splits, stored.scans, strict=True):
            store_missing_frames(pool, split.reader, found.keys, split.shrinker, advance)
        return stored
    new = scan()
    stamps = {path: stamp for found in new.scans for path, stamp in found.stamps.items()}
    kept = replace(new, scans=[replace(found, stamps={}) for found in new.scans])
    cache.write(name, 0, lambda _: (stamps, kept))
    return new


def _fail_again(
    pool: Pool, splits: Sequence[Split], stored: Scanned, unread: Mapping[str, Summary | EpisodeError]
) -> bool:
    """Whether the episodes that were unusable still are. If so, they are reported as a scan would."""
    errors = []
    for split, found, idle in zip(splits, stored.scans, stored.idle, strict=True):
        usable, split.reader.idle = set(found.keys), idle
        failed = [key for key in split.asked if key not in usable]
        again = dict(map_episodes(pool, split.reader, [it for it in failed if it not in unread], summarize))
        for key in failed:
            if not isinstance(error := unread.get(key) or again[key], EpisodeError):
                return False
            errors.append((split.error_policy, error))
    for policy, error in errors:
        policy.report(error)
    return True
