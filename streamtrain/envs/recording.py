"""An episode from an environment, as a file that `fit` reads."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from streamtrain.envs.mapping import OBSERVATION, flat
from streamtrain.runs.files import publishing


class Recording:
    """Observations have one more row than the other fields: the final observation is kept."""

    def __init__(self, observation: Any) -> None:
        self._rows: dict[str, list[np.ndarray]] = defaultdict(list)
        self._add(**{OBSERVATION: observation})

    def add(self, observation: Any, action: Any, reward: float, terminated: bool, truncated: bool) -> None:
        """An action, and what came of it."""
        self._add(
            **{OBSERVATION: observation},
            action=action,
            reward=reward,
            terminated=terminated,
            truncated=truncated,
        )

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {name: np.stack(rows) for name, rows in self._rows.items()}
        with publishing(path) as draft:
            np.savez(draft, **arrays)

    def _add(self, **values: Any) -> None:
        for name, array in flat(values, ""):
            self._rows[name].append(array)
