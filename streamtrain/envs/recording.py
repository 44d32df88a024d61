"""An episode from an environment, as the arrays that `fit` reads."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streamtrain.data.defaults import MASK
from streamtrain.errors import StreamtrainError, listing
from streamtrain.runtime.policy import Arrays


class Recording:
    """What was `observed` has one more row than the other fields: the final observation is kept.

    It keeps the arrays that it is given, so they must be copies.
    """

    def __init__(self, observed: Arrays) -> None:
        self._observed = [observed]
        self._steps: list[Mapping[str, Any]] = []

    def add(self, seen: Arrays, done: Mapping[str, Any]) -> None:
        """An action, and what came of it. A step that is refused leaves the others as they were."""
        first = self._observed[0]
        if MASK in first:  # an environment may give none once the episode is over
            seen.setdefault(MASK, np.ones_like(first[MASK]))
        for row, like in ((seen, first), (done, self._steps[0] if self._steps else done)):
            if changed := [
                name
                for name in {**row, **like}
                if name not in row or name not in like or row[name].shape != like[name].shape
            ]:
                raise StreamtrainError(
                    f"{listing(changed)} came, went or changed shape at step {len(self._steps)} of an episode"
                )
        self._observed.append(seen)
        self._steps.append(done)

    def arrays(self) -> Arrays:
        return {
            name: np.array([row[name] for row in rows])
            for rows in (self._observed, self._steps)
            for name in (rows[0] if rows else ())
        }
