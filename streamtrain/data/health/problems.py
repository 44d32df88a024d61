"""What a check reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    """One finding. `message` says what was found, without the episode's key."""

    episode: str | None  # None: the dataset as a whole
    kind: str
    field: str | None
    message: str
    unusable: bool = False  # `fit` would stop with an error
    column: str | None = None  # its name, as `Metadata.column_names` gives it
    step: int | None = None  # the first that is affected
    handled: bool = False  # the run's settings deal with it, so it is only a remark
