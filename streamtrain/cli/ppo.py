"""Train a policy on rewards with proximal policy optimisation, from scratch or from an earlier run."""

from streamtrain.algorithms.options import PPO
from streamtrain.cli.online import Command

add_flags, run = Command(PPO).add_flags, Command(PPO).run
