"""Guesses the default inputs and outputs of a policy from the names of a dataset's fields."""

import re
from dataclasses import dataclass
from functools import lru_cache

from streamtrain.data.fields import Spec

MASK = "action_mask"  # which actions are legal after an observation

VALIDATION_NAMES = ("valid", "val", "validation", "test")  # of a dataset's own splits, by preference

SECONDS_PER = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "µs", "usec", "micros", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nsec", "nanoseconds"), 1e-9),
}
CLOCK = re.compile(  # the lower-case name of a field of timestamps
    r"(?:.*[/.])?(?:t|(?:sim_|elapsed_)?times?|(?:time_?)?stamps?|elapsed)"
    rf"(?:[ _]?[(\[]?(?<![a-z])(?P<unit>{'|'.join(SECONDS_PER)})[)\]]?)?"
)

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
    """The inputs, outputs and related settings that `fit` uses for a dataset by default."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]  # as given to --outputs; empty where the data has no action
    history: int = 1  # steps stacked inside the model
    notes: tuple[str, ...] = ()  # shown before training, such as how rows were aligned
    no_loss: str | None = None  # a field that flags rows with no real action, such as RLDS's is_last


def words_of(name: str) -> list[str]:
    """Split a snake-case or camel-case name into lower-case words."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


@lru_cache(maxsize=1024)
def role(name: str) -> str:
    """Classify a field as `future`, `reward`, `action`, `flag`, `bookkeeping`, `observation` or `other`."""
    if name == MASK:
        return "bookkeeping"
    words = words_of(name)
    for found, keywords in _ROLES.items():
        if keywords.intersection(words):
            return found
    if _BOOKKEEPING.fullmatch(name):
        return "bookkeeping"
    return "observation" if words and words[0] in _OBSERVATION_WORDS else "other"


def action_fields(spec: Spec) -> tuple[str, ...]:
    """The field named `action` or similar, or else every field nested under such a name."""
    numeric = [name for name, field in spec.items() if field.is_numeric and field.size]
    for stem in _ACTION_NAMES:
        exact = [name for name in numeric if name.lower() == stem]
        nested = [name for name in numeric if name.lower().startswith((f"{stem}/", f"{stem}."))]
        if exact or nested:
            return tuple(exact or nested)
    return ()


def guess_defaults(spec: Spec) -> Defaults:
    """Predict actions from observations. An action, future value, reward or flag is never an input."""
    roles = {name: role(name) for name, field in spec.items() if field.is_numeric and field.size}
    wanted = "observation" if "observation" in roles.values() else "other"
    return Defaults(tuple(name for name in roles if roles[name] == wanted), action_fields(spec))
