"""Notices files that are replaced or rewritten after the scan, so that no run trains on unchecked data."""

import time

import numpy as np

from streamtrain.data.fields import image_layout
from streamtrain.data.reader import Reader
from streamtrain.data.summary import Summary, summarize
from streamtrain.errors import EpisodeError, warn
from streamtrain.storage import remote
from streamtrain.storage.versions import stamp
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.pool import Pool
from streamtrain.stream.scan import DatasetScan, map_episodes

_LEAST_SECONDS = 2.0  # between two checks within a pass
_TIME_SHARE = 0.01  # the most that those checks may take


class ChangeDetector:
    """Compares the files' stamps with those of the scan. An episode whose files differ is read again."""

    def __init__(self, pool: Pool, reader: Reader, scan: DatasetScan) -> None:
        self._pool, self._reader, self._scan = pool, reader, scan
        self._pass: int | None = None
        self._due = 0.0
        self._samples_frames = any(
            field.dtype == np.uint8 and image_layout(name, field) for name, field in reader.spec.items()
        )

    def check(self, current_pass: int, error_policy: ErrorPolicy) -> None:
        """Report the episodes whose values have changed. It looks in each pass, and every few seconds."""
        started = time.monotonic()
        if current_pass == self._pass and started < self._due:
            return
        changed: dict[str, str] = {}
        for path, (before, keys) in self._scan.files.items():
            if (now := stamp(path)) != before:
                self._scan.files[path] = now, keys
                changed |= {key: path for key in keys if key not in error_policy.skipped}
        self._pass = current_pass
        self._due = started + max(_LEAST_SECONDS, (time.monotonic() - started) / _TIME_SHARE)
        if changed:
            self._compare(changed, error_policy)

    def _compare(self, changed: dict[str, str], error_policy: ErrorPolicy) -> None:
        digests = dict(zip(self._scan.keys, self._scan.digests, strict=True))
        for key, summary in map_episodes(self._pool, self._reader, list(changed), _summarize_afresh):
            if isinstance(summary, EpisodeError):
                error_policy.report(summary)
            elif summary.digest != digests[key]:
                reason = (
                    f"{changed[key]} was replaced or rewritten during the run. Restore it and resume, "
                    "or resume with --allow-changes to train on the new values."
                )
                error_policy.report(EpisodeError(key, reason))
            elif self._samples_frames:
                self._samples_frames = False
                warn(
                    f"{changed[key]} was touched or modified during the run. The run continues, since its "
                    "values are the same as before, but only three frames of each episode were compared."
                )


def _summarize_afresh(reader: Reader, key: str) -> Summary:
    remote.forget()  # this process may not have seen the change yet
    return summarize(reader, key)
