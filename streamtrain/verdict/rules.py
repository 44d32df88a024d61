"""Turns the figures of a replay into reasons to fail, advice and warnings. All thresholds are here."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from streamtrain.errors import listing
from streamtrain.runs.display import task_text
from streamtrain.runs.verdict import InputFigures, TaskFigures
from streamtrain.runs.verdict_text import number, shortened, with_unit
from streamtrain.verdict.reference import Candidate, Evidence

# Chance is 0. Untrained networks stay below 0.1, and a weak sampler on human demos reaches 0.3.
LEAST_AGREEMENT = 0.2
# With few inputs, random weights can agree by luck, but hardly as well as a regression that was fitted. A
# perfect sampler has at least half the agreement of the best single guess, since it adds its own variation.
LEAST_SHARE_OF_LINEAR, LEAST_SHARE_OF_LINEAR_IF_SAMPLING = 0.6, 0.4
# At a high rate a step moves less than even a good policy errs, so the agreement is low. Such a policy passes
# if its error is a small share of the spread, and its commands contain enough of the movement.
PRECISE, LEAST_REPRODUCED = 0.1, 0.5
# Scripted demos are so alike that their average motion agrees well. So if episodes differ by this share of
# the spread, in this share of the columns, a policy must also tell them apart.
DIFFERENT_EPISODES, DIFFERENT_COLUMNS, LEAST_AGREEMENT_BETWEEN_EPISODES = 0.1, 0.25, 0.1
# A policy continues its last motion if that explains this share of its movement's variance, and the rest has
# less than this correlation with the demos. That causes a warning. It is a failure if the policy does not
# sample, and still errs this much more than linear regression.
MOSTLY_INERTIA, LITTLE_ADDED, WORSE_THAN_LINEAR = 0.8, 0.5, 1.15

# The rest only cause warnings.
MATTERS = 1.05  # the error with an input shuffled, over the error without
LARGE_JUMP, TIMES_THE_DEMOS = 0.25, 3.0  # in spreads, and over the demos' jump
OFTEN_OUTSIDE = 0.1
# A target position moves about as far as the state does; with whitened inputs, some move four times as far. A
# velocity is a gain times an error, so it may move much further.
OVERREACTION, OVERREACTION_OF_OTHERS = 3.0, 25.0
CHANCE = 0.05  # the agreement of a single column
FEW_EPISODES = 3
LEAST_TASK_STEPS = 30  # for a warning about one task
FEW_UPDATES = 1000  # after which more training is no longer the first thing to try
HARDLY_TRAINED = 50  # updates; with a few inputs, such a network can pass by luck
_LIKE_HOLDING = 0.15  # a relative difference of errors, which only chooses the wording

_ONLY_CONTINUES = "The policy mostly continues its last motion, and less accurately than linear regression."


def average(values: Iterable[float]) -> float:
    """The mean of the values that are not NaN."""
    known = [value for value in values if not math.isnan(value)]
    return sum(known) / len(known) if known else math.nan


def deciding_groups(columns: Sequence[Evidence]) -> list[list[Evidence]]:
    """The groups of columns that must each pass: target positions, and the others if they are more."""
    varying = [it for it in columns if it.judged and it.varies]
    positions, others = ([it for it in varying if it.follows_state == side] for side in (True, False))
    return [group for group in (positions, others if len(others) > len(positions) else []) if group]


def copies_the_state(columns: Sequence[Evidence]) -> bool:
    """Whether most labels are just the position at the same step."""
    changing = [it for it in columns if it.judged and it.spread > 0]
    return sum(it.follows_state and it.hold == 0 for it in changing) > len(changing) / 2


def failure(columns: Sequence[Evidence]) -> str | None:
    """Why the policy has not learned, or None if it has."""
    if reason := next(filter(None, map(_failure_of, deciding_groups(columns))), None):
        return reason
    varying = [it for it in columns if it.judged and it.varies]
    different = [it for it in varying if it.episodes_apart > DIFFERENT_EPISODES]
    between = average(it.agreement_between_episodes for it in different)
    if len(different) > DIFFERENT_COLUMNS * len(varying) and between < LEAST_AGREEMENT_BETWEEN_EPISODES:
        return "The policy has not learned what sets the episodes apart: it follows their average motion."
    return None


def _failure_of(group: Sequence[Evidence]) -> str | None:
    agreement, linear = (
        average(getattr(it, name) for it in group) for name in ("agreement", "linear_agreement")
    )
    samples = any(it.samples for it in group)
    share = LEAST_SHARE_OF_LINEAR_IF_SAMPLING if samples else LEAST_SHARE_OF_LINEAR
    moves = group[0].follows_state
    is_precise = moves and average(it.error / it.spread for it in group if it.spread) < PRECISE
    reproduced = average(min(1, max(-1, it.reproduced)) for it in group)
    what = "movements" if moves else "commands"
    if not (is_precise and reproduced >= LEAST_REPRODUCED):
        if not agreement >= LEAST_AGREEMENT:
            if moves and abs(average(it.error / it.hold for it in group if it.hold) - 1) < _LIKE_HOLDING:
                return "The policy has not learned: it does about as well as holding its position."
            return f"The policy has not learned: its {what} match the demos little better than chance."
        if agreement < share * linear:
            return (
                f"The policy has not learned enough: linear regression matches the demos' {what} far better."
            )
    is_worse = average(it.error / it.linear for it in group if it.linear) > WORSE_THAN_LINEAR
    if is_worse and not samples and _continues_its_motion(group):
        return _ONLY_CONTINUES
    return None


def _continues_its_motion(group: Sequence[Evidence]) -> bool:
    inertia, added = (average(getattr(it, name) for it in group) for name in ("inertia", "added_to_inertia"))
    return inertia > MOSTLY_INERTIA and added < LITTLE_ADDED


def fits_well(columns: Sequence[Evidence]) -> bool:
    agreement = average(it.agreement for group in deciding_groups(columns) for it in group)
    return agreement >= 2 * LEAST_AGREEMENT and failure(columns) is None


def advice(columns: Sequence[Evidence], fits_training: bool, candidate: Candidate) -> str:
    """The likely cause of a failure, and the next step."""
    linear = average(it.linear_agreement for group in deciding_groups(columns) for it in group)
    updates, is_auto = candidate.update, candidate.settings.recipe == "auto"
    or_auto = "" if is_auto else ", or with --recipe auto"
    if candidate.settings.quick:
        return "A --quick run only tests the set-up. Train without that flag."
    if failure(columns) == _ONLY_CONTINUES:
        return f"It may never start or turn. Train with a longer --chunk{or_auto}."
    if fits_training:
        return (
            "It fits its training episodes, so it has memorised them. Record more demos, and check that "
            "each action belongs to its observation."
        )
    if linear >= LEAST_AGREEMENT:
        return (
            f"A linear fit does learn these demos, so {updates:,} update(s) were likely too few, or the "
            f"settings unsuitable. Train longer{' (raise --effort)' * is_auto}{or_auto}."
        )
    check = (
        "that each action belongs to its observation, and that --inputs hold all that the demonstrator saw"
    )
    if updates < FEW_UPDATES:
        return f"{updates:,} update(s) are likely too few: train longer. If that fails, check {check}."
    memory = "" if candidate.remembers else " If earlier steps matter, give it --history or --memory."
    return f"The inputs do not seem to predict the labels. Check {check}.{memory}"


def task_warnings(tasks: Sequence[TaskFigures], uses_instruction: bool | None) -> Iterator[str]:
    if uses_instruction is False:
        yield (
            "It ignores its instruction: that of another task does not raise its error. "
            "Record different tasks from the same scenes."
        )
    weak = [it for it in tasks if it.steps >= LEAST_TASK_STEPS and it.agreement < LEAST_AGREEMENT]
    if names := [f'"{task_text(it.task)}"' for it in weak if not it.error < PRECISE]:
        yield f"It has not learned {listing(names, 2)}. Record more of that, or try --balance-tasks."


def warnings(
    columns: Sequence[Evidence],
    inputs: Mapping[str, InputFigures],
    cameras: Sequence[str],
    outside: float,
    has_learned: bool,
) -> Iterator[str]:
    """Signs of trouble, the most serious first. Some mean nothing unless the policy has learned."""
    judged = [it for it in columns if it.judged and it.spread > 0]
    if jumping := [it for it in judged if _is_large(it.first_jump, it.early_lead, it)]:
        worst = max(jumping, key=lambda it: it.first_jump / it.spread)
        yield (
            f"The first command jumps {with_unit(worst.first_jump, worst)} in {shortened(worst.name)}, "
            "so the robot would start with a jerk. Train longer, with relative actions."
        )
    if outside > OFTEN_OUTSIDE:
        yield "Many commands are outside the demonstrated range. Limit them on the robot."
    if not has_learned:
        return
    if nervous := [
        it for it in judged if it.sensitivity > (OVERREACTION if it.follows_state else OVERREACTION_OF_OTHERS)
    ]:
        worst = max(nervous, key=lambda it: it.sensitivity)
        yield (
            f"It overreacts: a small change of the state moves {shortened(worst.name)} "
            f"{number(worst.sensitivity, 2)} times as far, so its own errors may grow. "
            "Record more varied demos."
        )
    if any(map(_continues_its_motion, deciding_groups(columns))):
        yield "It mostly continues its last motion, so it may never start or turn. Try a longer --chunk."
    if cameras and not any(inputs[name].matters for name in cameras):
        yield (
            f"It ignores {listing(map(shortened, cameras), 2)}: other images do not raise its error. "
            "If the task needs sight, vary the scene more, or give fewer state --inputs."
        )
    chance = [it.name for it in judged if it.agreement < CHANCE and not it.error < PRECISE * it.spread]
    if chance:
        yield f"No better than chance: {listing(map(shortened, chance), 3)}."
    if any(_is_large(it.border_jump / 2, it.demo_border_jump, it) for it in judged):
        yield "The command jumps where a new chunk begins. Try --ensemble, or a lower --execute."


def _is_large(jump: float, in_demos: float, column: Evidence) -> bool:
    return jump > max(LARGE_JUMP * column.spread, TIMES_THE_DEMOS * in_demos)
