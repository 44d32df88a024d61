"""Replays a policy on recorded episodes, measures it beside the baselines, and gives the verdict."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np

from streamtrain.data.column_roles import two_valued
from streamtrain.data.examples import label_key
from streamtrain.errors import printable
from streamtrain.planning.texts import Tasks
from streamtrain.runs.plots import Trace, traces_of
from streamtrain.runs.verdict import BASELINES, ColumnFigures, InputFigures, TaskFigures, Verdict
from streamtrain.runtime.policy import Policy
from streamtrain.runtime.signature import Arrays
from streamtrain.verdict import rules
from streamtrain.verdict.columns import Space, Target
from streamtrain.verdict.demos import MOST_LABEL_COLUMNS, Demos, Limits, Recordings
from streamtrain.verdict.reference import OFFSET, Candidate, Evidence, Reference
from streamtrain.verdict.replay import Variant, replay
from streamtrain.verdict.rules import average
from streamtrain.verdict.scoring import Scorer, mean, ratio

_REPLAYED = Limits(episodes=64, length=2000, steps=12_000)
_REPLAYED_WITH_CAMERAS = Limits(episodes=32, length=600, steps=3000)
_REPLAYED_IF_QUICK = Limits(episodes=5, length=50, steps=250)
_DIAGNOSED_EPISODES = 4  # training episodes that are replayed to find the cause of a failure
_LEAST_ERROR = 1e-3  # in spreads, so that a ratio of errors is finite


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    traces: list[Trace] = field(default_factory=list)


def no_verdict(why: str) -> Judgement:
    return Judgement(Verdict(None, [why]))


NO_TWIN = no_verdict("the run has no twin to replay (--twin none).")


def guarded(work: Callable[[], Judgement], passed_on: tuple[type[Exception], ...] = ()) -> Judgement:
    """Run `work`. Its failure becomes the reason that there is no verdict, so that it cannot lose a run."""
    try:
        return work()
    except passed_on:
        raise
    except Exception as error:
        cause = printable(str(error).strip().partition("\n")[0])[:200]
        return no_verdict(f"the replay failed ({type(error).__name__}: {cause}).")


@np.errstate(all="ignore")  # a figure that overflows or has no steps is NaN, and is shown as missing
def judge(candidate: Candidate, episodes: Recordings, training: Recordings | None, split: str) -> Judgement:
    """Judge a policy on `episodes`. Without `training`, the baselines that need fitting are left out.

    Args:
        split: what `episodes` are. On `train` there are figures, but no verdict.
    """
    limits = _REPLAYED_WITH_CAMERAS if episodes.cameras else _REPLAYED
    limits = _REPLAYED_IF_QUICK if candidate.settings.quick else limits
    demos = episodes.demos(limits.choose(episodes.lengths, episodes.tasks))
    if not any(valid.any() for valid in demos.valid.values()):
        return no_verdict("the episodes have no labelled step.")
    reference = Reference(candidate, episodes, demos, training)
    variants = _variants(episodes, demos, reference.state, limits)
    commands, *changed = replay(candidate.policy, episodes, demos.lengths, variants)
    offset = next((it for it, variant in zip(changed, variants[1:], strict=True) if variant.offsets), None)
    columns = reference.evidence(demos, commands, offset)
    scorers = [Scorer(target, demos) for target in reference.targets]
    inputs = {
        variant.shuffled: _importance(
            [it for it in scorers if it.target.name in reference.judged], commands, other
        )
        for variant, other in zip(variants[1:], changed, strict=True)
        if variant.shuffled
    }
    outside = average(
        float(mean(it.outside(commands[it.target.name], reference.demos).max(axis=1)))
        for it in scorers
        if training and it.target.name in reference.judged and not it.target.space.discrete
    )
    passed, reason, advice = (
        _decline(columns) if split == "train" else _decide(candidate, reference, columns, commands, limits)
    )
    tasks = _by_task([it for it in scorers if it.target.name in reference.judged], commands, episodes.tasks)
    texts = [name for name in episodes.reader.texts if tasks]
    uses_instruction = any(inputs[name].matters for name in texts) if texts else None
    warnings = list(rules.task_warnings(tasks, uses_instruction) if passed else ())
    warnings += rules.warnings(columns, inputs, episodes.cameras, outside, bool(passed))
    if passed and candidate.update < rules.HARDLY_TRAINED and not candidate.settings.init_from:
        warnings.insert(0, f"After only {candidate.update} update(s), a pass may be luck. Train longer.")
    if passed and len(demos.lengths) < rules.FEW_EPISODES:
        warnings.append("So few episodes give a rough verdict. Record more, or raise --val-fraction.")
    deciding = [it for group in rules.deciding_groups(columns) for it in group]
    errors = {it.target.name: it.episode_errors(commands[it.target.name]).tolist() for it in scorers}
    verdict = Verdict(
        passed=passed,
        reasons=[reason] if reason else [],
        advice=advice,
        warnings=warnings,
        notes=list(_notes(episodes, demos, training is not None)),
        checkpoint=candidate.checkpoint,
        update=candidate.update,
        split=split,
        steps=len(demos.step),
        agreement=average(it.agreement for it in deciding),
        linear_agreement=average(it.linear_agreement for it in deciding),
        outside_range=outside,
        outputs={target.name: _output_figures(target, columns) for target in reference.targets},
        inputs=inputs,
        tasks=tasks,
        uses_instruction=uses_instruction,
        columns=[
            ColumnFigures(*(getattr(it, part.name) for part in fields(ColumnFigures))) for it in columns
        ],
        episodes={
            key: {name: own[at] for name, own in errors.items()} for at, key in enumerate(demos.lengths)
        },
    )
    return Judgement(verdict, [trace for it in scorers for trace in _traces(it, commands[it.target.name])])


def _decide(
    candidate: Candidate, reference: Reference, columns: Sequence[Evidence], commands: Arrays, limits: Limits
) -> tuple[bool | None, str, str]:
    """Whether the policy passes, the reason if not, and the advice."""
    if not all(np.isfinite(rows).all() for rows in commands.values()):
        return False, "The policy gives NaN or infinite commands.", "Check the inputs for extreme values."
    if rules.copies_the_state(columns):
        example = printable(next(it.output.field for it in reference.targets if it.follows.any()))
        return (
            False,
            "The labels equal the position at the same step, so the policy would stand still.",
            f"Predict the next position instead, as with --outputs {example}@1.",
        )
    if not rules.deciding_groups(columns):
        return (
            None,
            "the labels do not vary in these episodes.",
            "Check --outputs, and the recorded commands.",
        )
    if (reason := rules.failure(columns)) is None:
        return True, "", ""
    fits_training = not candidate.settings.quick and _fits_training(candidate.policy, reference, limits)
    return False, reason, rules.advice(columns, fits_training, candidate)


def _decline(columns: Sequence[Evidence]) -> tuple[None, str, str]:
    """Training episodes cannot show that a policy has learned, but they can show that it has not."""
    advice = "It does not even match its training episodes. Train longer, and check the labels."
    return None, "there are no validation episodes to judge it on.", advice if rules.failure(columns) else ""


def _fits_training(policy: Policy, reference: Reference, limits: Limits) -> bool:
    if (training := reference.training) is None:
        return False
    lengths = replace(limits, episodes=_DIAGNOSED_EPISODES).choose(reference.demos.lengths)
    (commands,) = replay(policy, training, lengths, [Variant(len(lengths))])
    return rules.fits_well(reference.evidence(training.demos(lengths), commands))


def _variants(episodes: Recordings, demos: Demos, state: Space, limits: Limits) -> list[Variant]:
    """The plain replay, then the changed ones, which together take about as many steps as the limit."""
    reader, total = episodes.reader, len(demos.lengths)
    count = limits.steps // ((len(reader.inputs) + 1) * max(demos.lengths.values()))
    count = min(total, max(2, count))
    variants = [Variant(total), *(Variant(count, shuffled=name) for name in reader.inputs)]
    sizes = OFFSET * state.spread * (demos.state != np.rint(demos.state)).any(axis=0)
    sizes[list(two_valued([demos.state]))] = 0
    signed = sizes * np.random.default_rng(0).choice([-1, 1], (count, len(sizes)))
    offsets = {
        name: signed[:, columns].reshape(count, *reader.spec[name].shape)
        for name, columns in episodes.state_columns.items()
        if sizes[columns].any()
    }
    return [*variants, Variant(count, offsets=offsets)] if offsets else variants


def _importance(scorers: Collection[Scorer], commands: Arrays, shuffled: Arrays) -> InputFigures:
    steps = len(next(iter(shuffled.values())))
    before, after = (
        average(
            max(error, _LEAST_ERROR)
            for it in scorers
            for error in ratio(it.error(side[it.target.name][:steps]), it.target.space.spread).tolist()
        )
        for side in (commands, shuffled)
    )
    return InputFigures(after / before, after / before > rules.MATTERS)


def _by_task(scorers: Sequence[Scorer], commands: Arrays, tasks: Tasks) -> list[TaskFigures]:
    demos = scorers[0].demos
    own_tasks, figures = np.array([tasks.get(key, "") for key in demos.lengths], object), []
    for task in dict.fromkeys(own_tasks):
        rows = (own_tasks == task)[demos.episode]
        own = replace(demos, valid={name: valid & rows for name, valid in demos.valid.items()})
        pairs = [(Scorer(it.target, own), commands[it.target.name]) for it in scorers]
        agreement = average(value for it, made in pairs for value in it.agreement(made).tolist())
        error = average(
            value for it, made in pairs for value in ratio(it.error(made), it.target.space.spread).tolist()
        )
        figures.append(TaskFigures(task, int((own_tasks == task).sum()), int(rows.sum()), agreement, error))
    figures.sort(key=lambda it: (math.inf if math.isnan(it.agreement) else it.agreement, -it.error))
    return figures if len(figures) > 1 else []


def _output_figures(target: Target, columns: Sequence[Evidence]) -> dict[str, float]:
    own = [it for it in columns if it.output == target.name]
    figures = {name: average(getattr(it, name) for it in own) for name in ("error", *BASELINES, "agreement")}
    return figures | {"plans_every": target.period}


def _notes(episodes: Recordings, demos: Demos, has_training: bool) -> Iterator[str]:
    if (steps := len(demos.step)) < (whole := sum(episodes.lengths.values())):
        count = f"{len(demos.lengths)} of {len(episodes.lengths)}"
        yield f"Replayed {steps:,} of {whole:,} steps, from {count} episodes."
    for output in episodes.reader.outputs:
        if (size := episodes.reader.spec[label_key(output.name)].size) > MOST_LABEL_COLUMNS:
            yield f"Judged {MOST_LABEL_COLUMNS} of the {size:,} columns of {printable(output.name)}."
    if not has_training:
        yield "The training episodes were not found, so the range and two baselines are left out."


def _traces(scorer: Scorer, commands: np.ndarray) -> list[Trace]:
    target, demos = scorer.target, scorer.demos
    labels = np.where(demos.valid[target.name][:, None], demos.labels[target.name], math.nan)
    if (
        not target.space.discrete
    ):  # an angle or a quaternion is drawn in the form that is nearest to its label
        commands = np.where(np.isnan(labels), commands, labels + target.space.difference(commands, labels))
    ends = np.cumsum(list(demos.lengths.values()))[:-1]
    pairs: Mapping[str, np.ndarray] = dict(
        zip(demos.lengths, np.split(np.stack([commands, labels]), ends, axis=1), strict=True)
    )
    return traces_of(target.names, target.units, pairs)
