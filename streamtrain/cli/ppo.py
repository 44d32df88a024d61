"""Improve a policy by its rewards, from scratch or from a cloned run (proximal policy optimisation)."""

from streamtrain.algorithms.options import PPO
from streamtrain.cli.online import Command

add_flags, run = Command(PPO).add_flags, Command(PPO).run
