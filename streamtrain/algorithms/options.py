"""Each algorithm's own options, and the settings that it shares with `fit`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from streamtrain.algorithms.env_description import EnvDescription
from streamtrain.envs.action_source import ACTION, EXECUTED
from streamtrain.envs.success import NO_MEASURE
from streamtrain.errors import StreamtrainError
from streamtrain.settings.definitions import CHECKPOINTS, ENVIRONMENTS, ROLLOUTS, in_group
from streamtrain.settings.options import Options, option

DEFAULT_STEPS = 100_000
LIMITS = ("episodes", "streak")  # options that only say when to end, so that a resume may change them
NETWORK = ("inputs", "memory", "units", "layers", "dense", "history", "ids", "id_size", "image_size")
HELPS = {
    "steps": f"act for this many, and finish the episodes (default: {DEFAULT_STEPS:,})",
    "env": "a Gymnasium id, or FILE.py:FUNCTION; any further ones are only for rollouts",
    "inputs": "what the policy sees (default: the whole observation)",
    "ids": "integer inputs to embed (default: those of Discrete spaces)",
    "history": "steps of input stacked",
    "episodes_dir": "demonstrations to begin with",
    "batch_size": "windows per update",
    "patience": "stop after N rollouts that are no better",
    "patience_on": "the result that this goes by: success or return",
    "seed": "for the episodes, the order and the weights",
}

_SHARED = (
    *(name for name in in_group(ENVIRONMENTS) if name not in ("action", "goals")),
    *in_group(ROLLOUTS),
    *in_group(CHECKPOINTS),
    *NETWORK,
    *("model", "encoder", "finetune", "init_from", "steps", "max_time", "patience", "patience_on", "seed"),
    *("batch_size", "window", "burn_in", "optimizer", "learning_rate", "schedule", "warmup"),
    *("weight_decay", "clip_norm", "define", "workers", "memory_limit", "buffer", "load_timeout"),
    "cpu_only",
)
_DEMOS = ("episodes_dir", "format", "format_options", "loader", "on_error")
_SMALL = {"units": 64, "dense": (64,), "id_size": 32, "rollout_episodes": 10}
_GROUP = "algorithm"


def _round_steps(default: int) -> Any:
    return option(default, _GROUP, "N", "act for about this many between two spells of training", least=1)


def _discount() -> Any:
    return option(0.98, _GROUP, "X", "of a reward, for each step that it lies ahead", least=0, most=1)


@dataclass(frozen=True)
class RoundOptions(Options):
    episodes: int | None = option(None, _GROUP, "N", "stop after this many, if that comes first", least=1)
    round_steps: int = _round_steps(2048)


@dataclass(frozen=True)
class DaggerOptions(RoundOptions):
    expert: str | None = option(None, _GROUP, "FILE.py:NAME", "a function from an observation to an action")
    expert_decay: float = option(
        0.5, _GROUP, "X", "by which its share of the steps shrinks each round", least=0, most=1
    )
    noise: float = option(0.0, _GROUP, "X", "on the executed actions, as for collect", least=0)
    round_updates: int = option(150, _GROUP, "N", "in each round", least=1)


@dataclass(frozen=True)
class PpoOptions(RoundOptions):
    passes: int = option(10, _GROUP, "N", "over each round's episodes", least=1)
    discount: float = _discount()
    gae_lambda: float = option(0.9, _GROUP, "X", "0 trusts the critic, 1 the rewards", least=0, most=1)
    clip_range: float = option(0.2, _GROUP, "X", "of the ratio of new to old probability", above=0)
    entropy_weight: float = option(0.01, _GROUP, "X", "of the bonus for staying undecided", least=0)
    value_weight: float = option(0.5, _GROUP, "X", "of the critic's loss", above=0)
    spread: float = option(
        0.5,
        _GROUP,
        "X",
        "of continuous actions at first, in half-ranges, or in a clone's deviations",
        above=0,
    )


@dataclass(frozen=True)
class DqnOptions(RoundOptions):
    round_steps: int = _round_steps(128)
    guide: str | None = option(
        None, _GROUP, "FILE.py:NAME", "a function from an observation to an action or None"
    )
    guide_share: float = option(
        0.8, _GROUP, "X", "the chance of following it, while the agent never wins alone", least=0, below=1
    )
    discount: float = _discount()
    epsilon: float = option(0.05, _GROUP, "X", "the chance of a random action, in the end", least=0, most=1)
    explore_steps: int = option(5000, _GROUP, "N", "over which that chance falls from 1", least=0)
    replay_steps: int = option(100_000, _GROUP, "N", "the most on disk; the oldest episodes go", least=1)
    learn_after: int = option(500, _GROUP, "N", "steps in the replay before the first update", least=0)
    update_every: int = option(8, _GROUP, "N", "steps of acting for each update", least=1)
    target_period: int = option(25, _GROUP, "UPDATES", "between copies to the target network", least=1)
    streak: int | None = option(None, _GROUP, "N", "stop after N unaided wins in a row", least=1)


@dataclass(frozen=True)
class Algorithm:
    name: str
    options: type[RoundOptions]
    settings: tuple[str, ...]  # those of `fit` that it takes
    defaults: dict[str, Any]  # its own defaults for them
    without_memory: dict[str, Any]  # over those
    helper: str = ""  # the option that names an expert
    is_taught: bool = False  # it needs that expert, who also steers the first episodes
    learned: tuple[str, ...] = (ACTION,)  # what demonstrations must have besides the inputs
    # Of the world and the options, given whether there is a helper.
    check: Callable[[EnvDescription, Any, bool], None] | None = None

    @property
    def names(self) -> list[str]:
        return [*self.options.names(), *self.settings]


def _check_for_dqn(description: EnvDescription, options: DqnOptions, has_guide: bool) -> None:
    if not description.is_discrete or description.actions.shape:
        raise StreamtrainError(f"dqn needs Discrete actions, not {description.actions}. Use ppo.")
    if (has_guide or options.streak) and not description.measures_success:
        raise StreamtrainError(f"--guide and --streak go by wins, but {NO_MEASURE}")


DAGGER = Algorithm(
    "dagger",
    DaggerOptions,
    (*_SHARED, *_DEMOS),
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
    is_taught=True,
)
PPO = Algorithm(
    "ppo",
    PpoOptions,
    _SHARED,
    _SMALL | {"memory": "none", "batch_size": 8, "window": 32, "burn_in": 16, "schedule": "linear"},
    {"batch_size": 32, "window": 8, "burn_in": 0},
)
DQN = Algorithm(
    "dqn",
    DqnOptions,
    (*_SHARED, *_DEMOS),
    _SMALL | {"memory": "gru", "batch_size": 16, "window": 16, "burn_in": 16},
    {"batch_size": 32, "window": 4, "burn_in": 0},
    helper="guide",
    learned=(EXECUTED, "reward", "terminated"),
    check=_check_for_dqn,
)
