"""Train with DAgger: the policy acts, an expert labels each step, and all episodes so far are trained on."""

from streamtrain.algorithms.options import DAGGER
from streamtrain.cli.online import Command

add_flags, run = Command(DAGGER).add_flags, Command(DAGGER).run
