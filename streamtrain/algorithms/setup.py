"""All that an algorithm is given. Free of TensorFlow."""

from dataclasses import dataclass
from typing import Any

from streamtrain.algorithms.demos import Demos
from streamtrain.algorithms.options import Algorithm
from streamtrain.algorithms.settling import config_of
from streamtrain.algorithms.world import World
from streamtrain.envs.conduct import Expert
from streamtrain.envs.rollout import Ground
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.settings import Settings
from streamtrain.stream.pool import Pool
from streamtrain.stream.pressure import Relief


@dataclass(frozen=True)
class Setup:
    algorithm: Algorithm
    settings: Settings
    options: Any  # of the type that the algorithm names
    world: World
    demos: Demos | None
    helper: Expert | None  # an expert or a guide
    run: RunFolder
    ground: Ground
    pool: Pool
    relief: Relief

    @property
    def has_helper(self) -> bool:
        return self.helper is not None

    @property
    def config(self) -> dict[str, Any]:
        return config_of(self.algorithm, self.settings, self.options)
