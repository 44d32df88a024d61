"""All that an algorithm is given. Free of TensorFlow."""

from dataclasses import dataclass
from typing import Any

from streamtrain.algorithms.defaults import config_of
from streamtrain.algorithms.demos import Demos
from streamtrain.algorithms.env_description import EnvDescription
from streamtrain.algorithms.options import Algorithm
from streamtrain.envs.action_source import Expert
from streamtrain.envs.runner import EnvRunner
from streamtrain.runs.folder import RunFolder
from streamtrain.settings.definitions import Settings
from streamtrain.stream.memory_guard import MemoryGuard
from streamtrain.stream.pool import Pool


@dataclass(frozen=True)
class Setup:
    algorithm: Algorithm
    settings: Settings
    options: Any  # of the type that the algorithm names
    description: EnvDescription
    demos: Demos | None
    helper: Expert | None  # an expert or a guide
    run: RunFolder
    runner: EnvRunner
    pool: Pool
    guard: MemoryGuard

    @property
    def has_helper(self) -> bool:
        return self.helper is not None

    @property
    def config(self) -> dict[str, Any]:
        return config_of(self.algorithm, self.settings, self.options)
