"""Compares an online run with a policy that acts at random."""

import math
import statistics
from collections.abc import Sequence

from streamtrain.algorithms.progress import RoundProgress
from streamtrain.envs.action_source import ActionSource
from streamtrain.envs.runner import EnvRunner, NoPolicy
from streamtrain.envs.simulator import EpisodeConfig
from streamtrain.errors import StreamtrainError

_EPISODES = 10
_STANDARD_ERRORS = 2.0


def remark_if_no_better(runner: EnvRunner, progress: RoundProgress, first_seed: int) -> str:
    """A sentence if neither the best rollouts nor the last round beat random actions, else nothing."""
    configs = [
        EpisodeConfig(first_seed + number, action_source=ActionSource()) for number in range(_EPISODES)
    ]
    try:
        outcomes = runner.collect(NoPolicy(), configs)
    except StreamtrainError:  # the environment cannot take random actions
        return ""
    returns, wins = [it.total for it in outcomes], [float(bool(runner.succeeded(it))) for it in outcomes]
    best = {
        name: max(progress.logs.get(name, -math.inf), progress.best.get(name, {"value": -math.inf})["value"])
        for name in ("return", "success")
    }
    if best["return"] > _upper_bound(returns) or best["success"] > _upper_bound(wins):
        return ""
    return (
        f"\nNOT learned: the return never rose clearly above that of random actions ({best['return']:.4g} at "
        f"best, against {statistics.mean(returns):.4g}). Train for longer, check the rewards, or start from "
        "demonstrations with --init-from."
    )


def _upper_bound(values: Sequence[float]) -> float:
    return statistics.mean(values) + _STANDARD_ERRORS * statistics.stdev(values) / math.sqrt(len(values))
