"""What to do about an episode that cannot be used."""

from streamtrain.errors import EpisodeError, StreamtrainError, warn

_WARNINGS = 5


class ErrorPolicy:
    """Raises an episode's error, or with `skip` records it.

    Attributes:
        skipped: the reason for each skipped episode, by key.
    """

    def __init__(self, skip: bool = False, most: int | None = None) -> None:
        self.skipped: dict[str, str] = {}
        self._skip = skip
        self._most = most

    def report(self, error: EpisodeError) -> None:
        if not self._skip:
            raise error
        if error.key in self.skipped:
            return
        self.skipped[error.key] = error.reason.partition("\n")[0]
        if self._most is not None and len(self.skipped) > self._most:
            raise StreamtrainError(
                f"{len(self.skipped)} episodes are unusable, and --max-skipped allows {self._most}. "
                f"The latest is {error}"
            ) from error
        if len(self.skipped) <= _WARNINGS:
            more = " (further skips are only recorded)" if len(self.skipped) == _WARNINGS else ""
            warn(f"skipping episode {error.key!r}: {self.skipped[error.key]}{more}")
