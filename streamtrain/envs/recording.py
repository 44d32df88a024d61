"""Collects the steps of an episode into the arrays that `fit` reads."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streamtrain.data.defaults import MASK
from streamtrain.errors import StreamtrainError, listing
from streamtrain.runtime.signature import Arrays


class Recording:
    """The steps of one episode. Observations have one extra row, since the final observation is kept.

    It stores the arrays that it is given without copying them.
    """

    def __init__(self, observed: Arrays) -> None:
        self._observed = [observed]
        self._steps: list[Mapping[str, Any]] = []

    def add(self, observed: Arrays, step: Mapping[str, Any]) -> None:
        """Add a step's action and results, and the next observation. A rejected step changes nothing."""
        first = self._observed[0]
        if MASK in first:  # an environment may give none once the episode is over
            observed.setdefault(MASK, np.ones_like(first[MASK]))
        observed, step = _with_texts_of(first, observed), _with_texts_of(next(iter(self._steps), step), step)
        for row, expected in ((observed, first), (step, self._steps[0] if self._steps else step)):
            if changed := [
                name
                for name in {**row, **expected}
                if name not in row or name not in expected or row[name].shape != expected[name].shape
            ]:
                raise StreamtrainError(
                    f"{listing(changed)} "
                    f"appeared, vanished or changed shape at step {len(self._steps)} of an episode"
                )
        self._observed.append(observed)
        self._steps.append(step)

    def arrays(self) -> Arrays:
        return {
            name: np.array([row[name] for row in rows])
            for rows in (self._observed, self._steps)
            for name in (rows[0] if rows else ())
        }


def _with_texts_of(first: Mapping[str, Any], row: Mapping[str, Any]) -> Arrays:
    """A text may come and go, unlike a number. Those of the first row are kept, empty where absent."""
    texts = {name: row.get(name, np.array("")) for name, value in first.items() if value.dtype.kind == "U"}
    return {name: value for name, value in row.items() if value.dtype.kind != "U"} | texts
