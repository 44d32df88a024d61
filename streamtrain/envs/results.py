"""Summarises rollouts: success rates, returns and lengths, with 95% confidence intervals."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from streamtrain.envs.simulator import Outcome
from streamtrain.envs.success import Rule
from streamtrain.errors import listing, warn

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES, _RESAMPLES_AT_ONCE = 2000, 100


def wilson_interval(successes: int, count: int) -> list[float]:
    """The 95% Wilson interval of a rate. Unlike the normal approximation, it is valid at 0% and 100%."""
    centre = (successes + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * math.sqrt(successes * (count - successes) / count + _Z**2 / 4) / (count + _Z**2)
    return [0.0 if successes == 0 else centre - margin, 1.0 if successes == count else centre + margin]


def mean_interval(values: Sequence[float]) -> list[float]:
    """The 95% bootstrap interval of a mean. Returns are seldom Gaussian."""
    rng = np.random.default_rng(0)
    shape = _RESAMPLES_AT_ONCE, len(values)
    means = [rng.choice(values, shape).mean(axis=1) for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE)]
    return np.quantile(means, [0.025, 0.975]).tolist()


def summarize(env: str, outcomes: Sequence[Outcome], rules: Sequence[Rule]) -> dict[str, Any]:
    """Summarise episodes as JSON values. One that ended in an error or a crash counts as a failure."""
    seen = list(dict.fromkeys(name for outcome in outcomes for name in outcome.met))
    keys = sorted({key for outcome in outcomes for key in outcome.info_keys})
    for rule in rules:
        if keys and rule.name not in seen:
            warn(
                f"--success: {env} never gave {rule.key!r}, so that counts as not met. It gave: "
                f"{listing(keys, 20)}"
            )
    # Without any keys, every episode ended in an error, which is a success rate of 0.
    names = [rule.name for rule in rules] or seen or ([] if keys else ["success"])
    successes = {name: sum(outcome.met.get(name, False) for outcome in outcomes) for name in names}
    measures = {
        name: {"rate": count / len(outcomes), "interval": wilson_interval(count, len(outcomes))}
        for name, count in successes.items()
    }
    main = measures[names[0]] if names else dict.fromkeys(("rate", "interval"))
    returns, lengths = [outcome.total for outcome in outcomes], [outcome.length for outcome in outcomes]
    return {
        "env": env,
        "episodes": len(outcomes),
        "success_rate": main["rate"],
        "success_interval": main["interval"],
        "mean_return": float(np.mean(returns)),
        "return_interval": mean_interval(returns),
        "mean_length": float(np.mean(lengths)),
        "length_interval": mean_interval(lengths),
        "measures": measures,
        "errors": sum(outcome.error is not None for outcome in outcomes),
        "crashes": sum(outcome.crash is not None for outcome in outcomes),
        "limited_steps": sum(outcome.limited for outcome in outcomes),
        "held_steps": sum(outcome.held for outcome in outcomes),
        "outcomes": [
            {
                "seed": outcome.seed,
                "return": outcome.total,
                "best_reward": outcome.best_reward if outcome.length else None,
                "length": outcome.length,
                "success": outcome.met.get(names[0], False) if names else None,
                "error": outcome.error or outcome.crash,
            }
            for outcome in outcomes
        ],
    }


def table_row(result: Mapping[str, Any]) -> dict[str, Any]:
    low, high = result["success_interval"] or (None, None)
    row = {name: result[name] for name in ("env", "episodes", "success_rate")}
    row |= {"success_low": low, "success_high": high}
    row |= {name: result[name] for name in ("mean_return", "mean_length", "errors", "crashes")}
    others = list(result["measures"].items())[1:]
    return row | {f"success/{name}": measure["rate"] for name, measure in others}


def format_result(result: Mapping[str, Any]) -> str:
    parts = [
        "{} {:.0%} ({:.0%} to {:.0%})".format(name, measure["rate"], *measure["interval"])
        for name, measure in result["measures"].items()
    ]
    parts.append("return {:.4g} ({:.4g} to {:.4g})".format(result["mean_return"], *result["return_interval"]))
    parts.append(f"length {result['mean_length']:.4g}")
    failures = {"errors": "simulator error(s)", "crashes": "crash(es)", "restarts": "process(es) replaced"}
    failures |= {"limited_steps": "step(s) changed by a limit", "held_steps": "step(s) without an action"}
    parts += [f"{result[name]} {text}" for name, text in failures.items() if result.get(name)]
    delay = result.get("latency")
    how = (
        f", plans {delay['steps']} step(s) late, {'overlapping' if delay['overlap'] else 'waiting'}"
        if delay
        else ""
    )
    return f"{result['env']}, {result['episodes']} episodes{how}: {', '.join(parts)}"
