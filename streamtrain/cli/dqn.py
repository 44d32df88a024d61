"""Train a policy for discrete actions with double Q-learning, from a replay buffer on disk."""

from streamtrain.algorithms.options import DQN
from streamtrain.cli.online import Command

add_flags, run = Command(DQN).add_flags, Command(DQN).run
