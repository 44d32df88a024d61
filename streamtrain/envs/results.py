"""Summarises rollouts: success rates, returns and lengths, with 95% confidence intervals."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from streamtrain.envs.simulator import Outcome
from streamtrain.envs.success import Rule
from streamtrain.errors import listing, warn
from streamtrain.runs.display import aligned, task_text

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
        "tasks": _by_task(outcomes, names[0] if names else None),
        "outcomes": [
            {
                "seed": outcome.seed,
                "return": outcome.total,
                "best_reward": outcome.best_reward if outcome.length else None,
                "length": outcome.length,
                "success": outcome.met.get(names[0], False) if names else None,
                "error": outcome.error or outcome.crash,
                **({} if outcome.task is None else {"task": outcome.task}),
            }
            for outcome in outcomes
        ],
    }


def _by_task(outcomes: Sequence[Outcome], measure: str | None) -> list[dict[str, Any]]:
    groups: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        if outcome.task is not None:
            groups.setdefault(outcome.task, []).append(outcome)
    rows = []
    for task, own in groups.items():
        wins = sum(outcome.met.get(measure, False) for outcome in own) if measure else None
        rows.append(
            {
                "task": task,
                "episodes": len(own),
                "success_rate": None if wins is None else wins / len(own),
                "success_interval": None if wins is None else wilson_interval(wins, len(own)),
                "mean_return": float(np.mean([outcome.total for outcome in own])),
            }
        )
    return _worst_first(rows)


def _worst_first(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: (row["success_rate"] or 0, row["mean_return"]))


def format_tasks(results: Iterable[Mapping[str, Any]], most: int) -> str:
    """A table of the tasks of all environments. Empty unless there are several."""
    tasks = _worst_first(row for result in results for row in result["tasks"])
    rows = [
        (
            task_text(it["task"]),
            str(it["episodes"]),
            "" if it["success_rate"] is None else f"{it['success_rate']:.0%}",
            f"{it['mean_return']:.4g}",
        )
        for it in tasks[:most]
    ]
    rest = f"\nand {len(tasks) - most:,} more" * (len(tasks) > most)
    return (
        aligned([("task, worst first", "episodes", "success", "return"), *rows]) + rest
        if len(tasks) > 1
        else ""
    )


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
