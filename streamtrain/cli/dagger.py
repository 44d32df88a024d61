"""Let the policy act, have an expert label what it meets, and train on all episodes so far."""

from streamtrain.algorithms.options import DAGGER
from streamtrain.cli.online import Command

add_flags, run = Command(DAGGER).add_flags, Command(DAGGER).run
