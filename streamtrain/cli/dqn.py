"""Learn discrete actions from a replay on disk, with memory and an optional guide (double Q-learning)."""

from streamtrain.algorithms.options import DQN
from streamtrain.cli.online import Command

add_flags, run = Command(DQN).add_flags, Command(DQN).run
