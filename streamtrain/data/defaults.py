"""Which fields go in and come out when the user does not say, judged by their names."""

import re
from dataclasses import dataclass

from streamtrain.data.fields import Spec

MASK = "action_mask"  # which actions are legal after an observation

_ACTION_NAMES = ("action", "actions", "acts", "act")
_ROLES = {
    "future": {"next", "future"},
    "reward": {"reward", "rewards", "rew", "rews", "return", "returns", "discount", "success"},
    "action": set(_ACTION_NAMES),
    "flag": {"done", "dones", "terminal", "terminals", "terminated", "terminations", "truncated",
             "truncations", "timeouts"},
}  # fmt: skip
_BOOKKEEPING = re.compile(
    r"t|time|times|timestamps?|stamp|steps?|seed|index|.*_index|is_first|is_last|episode.*|infos?([/.].*)?"
    r"|(time|timestamp|t)[ _(\[].*",
    re.IGNORECASE,
)
_OBSERVATION_WORDS = {"obs", "observation", "observations"}


@dataclass(frozen=True)
class Defaults:
    """What `fit` uses for a dataset unless it is told otherwise."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]  # as given to --outputs; empty where the data has no action
    history: int = 1  # steps stacked inside the model
    notes: tuple[str, ...] = ()  # shown before training, such as how rows were aligned
    no_loss: str | None = None  # a field that flags rows whose action means nothing, as RLDS's is_last


def words_of(name: str) -> list[str]:
    """In lower case, whether the name is in snake case or in camel case."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def role(name: str) -> str:
    """`future`, `reward`, `action`, `flag`, `bookkeeping`, `observation` or `other`."""
    if name == MASK:
        return "bookkeeping"
    words = words_of(name)
    for found, marks in _ROLES.items():
        if marks.intersection(words):
            return found
    if _BOOKKEEPING.fullmatch(name):
        return "bookkeeping"
    return "observation" if words and words[0] in _OBSERVATION_WORDS else "other"


def action_fields(spec: Spec) -> tuple[str, ...]:
    """The field called `action` or the like, or else every field nested under such a name."""
    numeric = [name for name, field in spec.items() if field.is_numeric and field.size]
    for stem in _ACTION_NAMES:
        exact = [name for name in numeric if name.lower() == stem]
        nested = [name for name in numeric if name.lower().startswith((f"{stem}/", f"{stem}."))]
        if exact or nested:
            return tuple(exact or nested)
    return ()


def guess_defaults(spec: Spec) -> Defaults:
    """Observations in and actions out. Never the label, the future, a reward or a flag in."""
    roles = {name: role(name) for name, field in spec.items() if field.is_numeric and field.size}
    wanted = "observation" if "observation" in roles.values() else "other"
    return Defaults(tuple(name for name in roles if roles[name] == wanted), action_fields(spec))
