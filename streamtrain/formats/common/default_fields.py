"""Default inputs and outputs for formats that have no standard fields, guessed from the field names."""

import re
from collections.abc import Collection, Iterable

from streamtrain.data.defaults import Defaults, guess_defaults
from streamtrain.data.fields import Spec
from streamtrain.formats.common.alignment import follows_action

# Other spellings of the next observation, and what RL libraries record about their own learning.
_NO_INPUT = re.compile(
    r"(obs|observations?|states?)(2|_|_?tp1|_prime)(/.*)?|new_(obs|observations?|states?)(/.*)?"
    r"|(\w+_)?infos?/.*|log_.*|logp|logprobs?|values?|advantages?|rtgs?|masks|is_terminal|timeout|traj_id",
    re.IGNORECASE,
)


def guessed(spec: Spec, notes: Iterable[str] = (), per_episode: Collection[str] = ()) -> Defaults:
    """Use the observations as inputs and the action as output. Without an action, a note names the flag."""
    candidates = {
        name: field
        for name, field in spec.items()
        if name not in per_episode and not follows_action(name) and not _NO_INPUT.fullmatch(name)
    }
    inputs, outputs = guess_defaults(candidates).inputs, guess_defaults(spec).outputs
    return Defaults(inputs, outputs, notes=(*notes, *(() if outputs else (no_action_note(inputs),))))


def no_action_note(inputs: Iterable[str]) -> str:
    example = next(iter(inputs), "FIELD")
    return f"No field is called action. Name the label with --outputs; {example}@1 is the next step's value."
