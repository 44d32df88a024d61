"""Each algorithm's own options, and its defaults for the settings that it shares with `fit`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from streamtrain.algorithms.env_description import EnvDescription
from streamtrain.envs.action_source import ACTION, EXECUTED
from streamtrain.envs.success import NO_SUCCESS_RULE
from streamtrain.errors import StreamtrainError
from streamtrain.settings.definitions import settings_of
from streamtrain.settings.options import Options, Role, option

DEFAULT_STEPS = 100_000
NOISE_HELP = (
    "noise on the executed actions: the probability of a random action, or for continuous actions "
    "a standard deviation as a fraction of half their range"
)

# Help texts of the settings that mean something else in online training.
HELPS = {
    "steps": "train until N environment steps are taken; episodes under way are finished "
    f"(default: {DEFAULT_STEPS:,}, unless --episodes is given)",
    "env": "the environment to train in, as a Gymnasium id or FILE.py:FUNCTION; further ones are only "
    "for rollouts",
    "inputs": "the fields that the policy observes (default: the whole observation)",
    "ids": "integer inputs that get a learned embedding (default: those of Discrete spaces)",
    "history": "number of recent observations to stack as the input (default: 1)",
    "episodes_dir": "a dataset of demonstrations to train on, besides the collected episodes",
    "batch_size": "windows in a batch",
    "patience_on": "the result of rollouts that --patience watches: success or return",
    "seed": "random seed for the episodes, batch order and initial weights",
}

_SMALL = {"units": 64, "dense": (64,), "id_size": 32, "rollout_episodes": 10}
_GROUP, FREE = "algorithm", Role.FREE


# fmt: off
def _round_steps(default: int) -> Any:
    return option(default, _GROUP, "N", least=1,
        help="environment steps to collect, roughly, before each round of updates")


def _discount(default: float) -> Any:
    return option(default, _GROUP, "X", least=0, most=1, help="discount factor of future rewards, gamma")


@dataclass(frozen=True)
class RoundOptions(Options):
    episodes: int | None = option(None, _GROUP, "N", least=1, role=FREE,
        help="stop after N episodes, or at --steps if that comes first")
    round_steps: int = _round_steps(2048)


@dataclass(frozen=True)
class DaggerOptions(RoundOptions):
    expert: str | None = option(None, _GROUP, "FILE.py:NAME", role=FREE,
        help="the expert: a function from an observation to an action")
    expert_decay: float = option(0.5, _GROUP, "X", least=0, most=1,
        help="factor by which the fraction of steps that the expert controls shrinks each round")
    noise: float = option(0.0, _GROUP, "X", least=0, help=NOISE_HELP)
    round_updates: int = option(150, _GROUP, "N", least=1, help="gradient updates in each round")


@dataclass(frozen=True)
class PpoOptions(RoundOptions):
    round_steps: int = _round_steps(1024)
    passes: int = option(10, _GROUP, "N", least=1, help="training passes over each round's episodes")
    discount: float = _discount(0.995)
    gae_lambda: float = option(0.95, _GROUP, "X", least=0, most=1,
        help="lambda of the advantage estimate: 0 relies on the critic, 1 on the observed rewards")
    clip_range: float = option(0.2, _GROUP, "X", above=0,
        help="clip the ratio of an action's new to its old probability at 1 plus or minus X")
    entropy_weight: float = option(0.003, _GROUP, "X", least=0,
        help="weight of the entropy bonus in the loss")
    novelty_weight: float = option(1.0, _GROUP, "X", least=0, legacy=0.0,
        help="weight of reaching unusual observations, in rounds where every step gives the same reward "
        "and no episode has done worse; 0 for none")
    value_weight: float = option(0.5, _GROUP, "X", above=0, help="weight of the critic's loss")
    critic_units: int = option(128, _GROUP, "N", least=0, role=Role.NETWORK, legacy=0,
        help="least width of the critic's dense layers, which are otherwise as the policy's")
    spread: float = option(0.7, _GROUP, "X", above=0,
        help="initial standard deviation of continuous actions, as a fraction of half their range; "
        "with --init-from, of the standard deviation of that run's actions")


@dataclass(frozen=True)
class DqnOptions(RoundOptions):
    round_steps: int = _round_steps(512)
    guide: str | None = option(None, _GROUP, "FILE.py:NAME", role=FREE,
        help="a guide for exploration: a function from an observation to an action or None")
    guide_share: float = option(0.8, _GROUP, "X", least=0, below=1,
        help="probability of following --guide; it falls as the agent succeeds without it")
    discount: float = _discount(0.98)
    trace_decay: float = option(0.8, _GROUP, "X", least=0, most=1, legacy=0.0,
        help="lambda of the targets: 0 looks one step ahead, 1 follows the rewards to the window's end")
    huber: bool = option(False, _GROUP, legacy=True,
        help="train on the Huber loss, instead of the squared error about the batch's mean")
    epsilon: float = option(0.05, _GROUP, "X", least=0, most=1, help="final probability of a random action")
    longest_repeat: int = option(20, _GROUP, "N", least=1, legacy=1,
        help="keep a random action for a random number of steps, up to N")
    explore_steps: int = option(5000, _GROUP, "N", least=0,
        help="steps over which the probability of a random action falls from 1 to --epsilon")
    replay_steps: int = option(100_000, _GROUP, "N", least=1,
        help="capacity of the replay buffer on disk, in steps; the oldest episodes are deleted")
    learn_after: int = option(500, _GROUP, "N", least=0,
        help="steps that the replay buffer must hold before the first update")
    update_every: int = option(32, _GROUP, "N", least=1, help="environment steps for each gradient update")
    target_period: int = option(15, _GROUP, "UPDATES", least=1,
        help="updates between copies of the weights to the target network")
    streak: int | None = option(None, _GROUP, "N", least=1, role=FREE,
        help="stop after N successful episodes in a row without --guide")
# fmt: on


@dataclass(frozen=True)
class Algorithm:
    """What is known of an algorithm before TensorFlow loads."""

    name: str  # of its command and of its module
    options: type[RoundOptions]
    defaults: dict[str, Any]  # of settings, where they differ from those of `fit`
    without_memory: dict[str, Any]  # further defaults for `--memory none`
    helper: str = ""  # the option that names its expert or guide
    needs_helper: bool = False  # if so, the helper also controls the episodes that measure the environment
    learned: tuple[str, ...] = (ACTION,)  # the fields that demonstrations must have besides the inputs
    # Rejects what it cannot train on, given the environment, the options and whether there is a helper.
    check: Callable[[EnvDescription, Any, bool], None] | None = None

    @property
    def names(self) -> list[str]:
        return [*self.options.names(), *settings_of(self.name)]


def _check_for_dqn(description: EnvDescription, options: DqnOptions, has_guide: bool) -> None:
    if not description.is_discrete or description.actions.shape:
        raise StreamtrainError(f"dqn needs Discrete actions, not {description.actions}. Use ppo.")
    if (has_guide or options.streak) and not description.measures_success:
        raise StreamtrainError(f"--guide and --streak need a measure of success, but {NO_SUCCESS_RULE}")


DAGGER = Algorithm(
    "dagger",
    DaggerOptions,
    _SMALL
    | {
        "memory": "gru",
        "batch_size": 32,
        "window": 32,
        "burn_in": 16,
        "learning_rate": 3e-3,
        "schedule": "cosine",
    },
    {"window": 8, "burn_in": 0},
    helper="expert",
    needs_helper=True,
)
PPO = Algorithm(
    "ppo",
    PpoOptions,
    _SMALL
    | {
        "memory": "none",
        "batch_size": 8,
        "window": 32,
        "burn_in": 16,
        "schedule": "linear",
        "learning_rate": 2e-3,
    },
    {"batch_size": 16, "window": 8, "burn_in": 0},
)
DQN = Algorithm(
    "dqn",
    DqnOptions,
    _SMALL
    | {
        "memory": "gru",
        "batch_size": 16,
        "window": 16,
        "burn_in": 16,
        "schedule": "linear",
        "learning_rate": 3e-3,
    },
    {"batch_size": 32, "window": 8, "burn_in": 0},
    helper="guide",
    learned=(EXECUTED, "reward", "terminated"),
    check=_check_for_dqn,
)
