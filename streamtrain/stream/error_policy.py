"""What to do about an episode that cannot be used."""

from streamtrain.errors import EpisodeError, StreamtrainError, warn

_MAX_WARNINGS = 5


class ErrorPolicy:
    """Raises the error of an unusable episode or, with `skip`, records it in `skipped`."""

    def __init__(self, skip: bool = False, max_skipped: int | None = None) -> None:
        self.skipped: dict[str, str] = {}  # the reason for each skipped episode, by key
        self._skip = skip
        self._max_skipped = max_skipped

    def report(self, error: EpisodeError) -> None:
        if not self._skip:
            raise error
        if error.key in self.skipped:
            return
        self.skipped[error.key] = error.reason.partition("\n")[0]
        if self._max_skipped is not None and len(self.skipped) > self._max_skipped:
            raise StreamtrainError(
                f"{len(self.skipped)} episodes are unusable, and --max-skipped allows {self._max_skipped}. "
                f"The latest is {error}"
            ) from error
        if len(self.skipped) <= _MAX_WARNINGS:
            more = " (further skips are only recorded)" if len(self.skipped) == _MAX_WARNINGS else ""
            warn(f"skipping episode {error.key!r}: {self.skipped[error.key]}{more}")
