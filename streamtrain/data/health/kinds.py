"""Every kind of problem, worst first, with why it matters and what to do about it."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from streamtrain.data.health.problems import Problem

SEVERITIES = ("unusable", "warning", "remark")
EXCLUDE = "--exclude KEY..."  # in a remedy; the keys are filled in where they are few

VIDEO_MISMATCH = "video mismatch"
STALE, LATE_TOPIC = "stale", "late topic"

_SKIP = "or leave the episodes out with `fit --on-error skip`."
_ON_CHANGE = (
    "If the topic is published only on a change, give its first value as --format-options on_change=TOPIC:0."
)
_LEAVE_OUT = f"leave the episodes out with {EXCLUDE}"


@dataclass(frozen=True)
class Kind:
    why: str
    remedy: str
    is_remark: bool = False  # worth knowing, but no reason to distrust the data


KINDS = {
    "unreadable": Kind("The data is damaged or incomplete.", f"Restore the files, {_SKIP}"),
    "empty": Kind("There is nothing to train on.", f"Delete the files, {_SKIP}"),
    "missing field": Kind("Every episode must have the same fields.", f"Choose other --inputs, {_SKIP}"),
    "differing lengths": Kind(
        "The rows of the fields cannot be paired.", f"Align them in a loader's load(), {_SKIP}"
    ),
    "differing shapes": Kind(
        "The episodes cannot share a batch.", f"Convert them in a loader's format(), {_SKIP}"
    ),
    "not finite": Kind(
        "One such value in a batch ruins the weights.",
        f"Repair the values, choose --inputs without the field, {_SKIP}",
    ),
    VIDEO_MISMATCH: Kind(
        "Actions would be paired with the wrong frames.", f"Repair the dataset, or {_LEAVE_OUT}"
    ),
    "copy of input": Kind(
        "A policy that learns this perfectly stands still.",
        f"Predict the next step's value with @1 in --outputs or, if they are few, {_LEAVE_OUT}",
    ),
    "mixed units": Kind(
        "The same pose appears as different numbers, and the larger ones dominate the scaling.",
        f"Convert them in a loader's format(), or {_LEAVE_OUT}",
    ),
    "mixed rates": Kind(
        "One step means a different time in each source.", "Bring them to one rate with --resample HZ."
    ),
    "failed": Kind("The policy imitates the failures too.", "Leave them out with --successes-only."),
    "frozen camera": Kind(
        "The policy learns to act without looking.", f"Choose other --inputs, or {_LEAVE_OUT}"
    ),
    "stalled": Kind(
        "The commands are paired with a stale state.", f"Check the sensor's connection, and {_LEAVE_OUT}"
    ),
    STALE: Kind(
        "The steps repeat the topic's last message, which may no longer be true.",
        f"{_ON_CHANGE} If not, choose other topics, or {_LEAVE_OUT}",
    ),
    LATE_TOPIC: Kind(
        "A step needs a value of every topic, so the policy never sees how these episodes start.",
        f"{_ON_CHANGE} If not, choose other topics.",
    ),
    "outlier": Kind(
        "It distorts the scaling, unless that is robust, and as a label it teaches a jerk.",
        f"Repair the value, scale with --normalize '*=robust', or {_LEAVE_OUT}",
    ),
    "duplicate": Kind(
        "Copies count twice, and copies with other actions contradict each other.",
        f"Name only one copy of the data, or {_LEAVE_OUT}",
    ),
    "angle wrap": Kind(
        "Almost equal angles look far apart, and their mean points the opposite way.",
        "Use --recipe auto, or name the column in --angles.",
    ),
    "sign flip": Kind(
        "q and -q are the same rotation, but look far apart, and their mean is no rotation.",
        "Use --recipe auto, or name the columns in --quaternions.",
    ),
    "time gap": Kind(
        "The policy takes all steps to be equally far apart, so it learns a jump.",
        f"Split or reorder the recording there, give a ROS bag --format-options rate=HZ, or {_LEAVE_OUT}",
    ),
    "long": Kind(
        "It may be several episodes saved as one, whose resets the policy would learn.",
        f"Split the recording, or {_LEAVE_OUT}",
    ),
    "short": Kind("It may be an aborted recording.", f"If so, {_LEAVE_OUT}"),
    "idle start": Kind("A policy may learn to wait for ever.", "Leave those steps out with --trim-idle."),
    "column order": Kind(
        "Columns are joined by their names.",
        f"Give the robot's values in the first source's order. Match other names with --define, {_SKIP}",
    ),
    "constant": Kind(
        "They tell the policy nothing.", "If they should change, check the sensor.", is_remark=True
    ),
}


def severity(problem: Problem) -> str:
    if problem.unusable:
        return "unusable"
    return "remark" if problem.handled or KINDS[problem.kind].is_remark else "warning"


def as_records(problems: Iterable[Problem]) -> list[dict[str, Any]]:
    """The problems as plain values for JSON, worst first, each with its `severity`, `why` and `remedy`."""
    ranks = {name: rank for rank, name in enumerate(KINDS)}
    return [
        asdict(it) | {"severity": severity(it), "why": KINDS[it.kind].why, "remedy": KINDS[it.kind].remedy}
        for it in sorted(problems, key=lambda it: (SEVERITIES.index(severity(it)), ranks[it.kind]))
    ]
