"""Everything that an online job is given, apart from its model."""

from dataclasses import dataclass
from typing import Any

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
    options: Any  # an instance of `algorithm.options`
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
        """The values of all the options and settings that the algorithm's command takes."""
        values = self.options.to_values() | self.settings.to_values()
        return {name: values[name] for name in self.algorithm.names}
