"""Maps an environment's observations to a policy's inputs, and the policy's outputs to actions."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from streamtrain.data.defaults import MASK, role
from streamtrain.data.examples import GOAL_PREFIX
from streamtrain.data.selection import Selection, joined, parse_joined
from streamtrain.data.text_columns import likeliest_instruction
from streamtrain.errors import StreamtrainError, listing, unknown
from streamtrain.runtime.observations import ObservationAdapter
from streamtrain.runtime.signature import Arrays, Signature

OBSERVATION = "observation"

_LEAVES = np.ndarray, np.generic, int, float, list


class DivergedError(ArithmeticError):
    """A simulator has returned NaN or infinity."""


def flat_arrays(value: Any, name: str, texts: bool = False) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a copy of each numeric array in nested dicts and tuples, named by its path joined with `/`.

    With `texts`, strings are yielded too.
    """
    if isinstance(value, str):
        if texts:
            yield name, np.array(value)
    elif isinstance(value, _LEAVES):
        try:
            array = np.array(value)
        except ValueError:  # a ragged list
            return
        if array.dtype.kind in "biuf":
            yield name, array
    elif isinstance(value, tuple | Mapping):
        for key, item in enumerate(value) if isinstance(value, tuple) else value.items():
            yield from flat_arrays(item, f"{name}/{key}" if name else str(key), texts)


def _texts_in(value: Any, name: str) -> Arrays:
    return {path: it for path, it in flat_arrays(value, name, texts=True) if it.dtype.kind == "U"}


def observation_fields(observation: Any) -> Arrays:
    return dict(flat_arrays(observation, OBSERVATION, texts=True))


def _instruction_in(fields: Arrays) -> str | None:
    """The field that is named like an instruction, or else the observation's only text."""
    texts = [name for name, value in fields.items() if value.dtype.kind == "U"]
    observed = [name for name in texts if not name.startswith("info/")]
    return likeliest_instruction(texts) or (observed[0] if len(observed) == 1 else None)


def mask_array(mask: Any) -> np.ndarray:
    """An action mask as a new array. Gymnasium's masks of MultiDiscrete have rows of several lengths."""
    if isinstance(mask, list | tuple) and mask and all(np.ndim(row) == 1 for row in mask):
        width = max(map(len, mask))
        return np.array([np.pad(row, (0, width - len(row))) for row in mask], bool)
    return np.array(mask, bool)


def non_finite(arrays: Arrays) -> list[str]:
    return [name for name, rows in arrays.items() if rows.dtype.kind == "f" and not np.isfinite(rows).all()]


class ObservationMapper:
    """Finds each input of a policy in an environment's observation and info.

    Args:
        given: the `--observations` setting: for an input, a selection such as `pos,vel[0:3]`.
        defined: the `--define` setting of training, which applies if the environment has the same fields.
        instruction: the `--instruction` setting, for the first text input.

    A text input is left as a string, for the policy's own process to encode.
    """

    def __init__(
        self,
        signature: Signature,
        given: Mapping[str, str],
        defined: Mapping[str, str],
        instruction: str | None = None,
    ) -> None:
        self._texts = [port.name for port in signature.inputs if port.text]
        if instruction is not None and not self._texts:
            raise StreamtrainError("--instruction needs a policy that takes text, and this one does not")
        self._instruction = instruction
        names = [port.name for port in signature.inputs]
        for name in given.keys() - set(names) if signature.outputs else ():
            raise StreamtrainError(f"--observations: {unknown('input', name, names)}")
        self._signature = signature
        self._adapter = ObservationAdapter(replace(signature, define={}))
        self._given = given
        self._defined = defined
        self._found: dict[str, Sequence[Selection]] = {}
        self._needs_info = any("info/" in text for text in given.values())

    def __call__(self, observation: Any, info: Mapping[str, Any], goal: Arrays) -> Arrays:
        """Return the policy's inputs for one step, as a batch of one."""
        values = self._inputs(self._fields(observation, info), goal) | goal
        try:
            return self._adapter(values)
        except StreamtrainError as error:
            if non_finite(values):
                raise DivergedError(error) from None
            raise StreamtrainError(
                f"the environment's observation does not fit the policy: {error} See --observations."
            ) from None

    def recorded(self, observation: Any, info: Mapping[str, Any]) -> Arrays:
        """The fields to record for a step: the observation, `--observations`, and the policy's inputs."""
        fields = self._fields(observation, info)
        own = {name: value for name, value in fields.items() if not name.startswith("info/")}
        named = {name: self._value(name, fields) for name in self._given}
        goals = [port.name for port in self._signature.inputs if port.name.startswith(GOAL_PREFIX)]
        return own | named | self._inputs(fields, [*named, *goals])

    def task(self, observation: Any, info: Mapping[str, Any]) -> str | None:
        """The instruction that the policy gets, or else the one that the environment gives."""
        if self._texts:
            return str(self._text(self._texts[0], self._fields(observation, info))) or None
        texts = _texts_in(observation, OBSERVATION) | _texts_in(info, "info")
        return str(texts[name]) if (name := likeliest_instruction(texts)) else None

    def _fields(self, observation: Any, info: Mapping[str, Any]) -> Arrays:
        fields = observation_fields(observation)
        if self._texts:
            fields |= _texts_in(info, "info")
        if isinstance(mask := info.get(MASK), np.ndarray | list | tuple):
            fields[MASK] = mask_array(mask)
        return fields | dict(flat_arrays(info, "info")) if self._needs_info else fields

    def _inputs(self, fields: Arrays, known: Collection[str]) -> Arrays:
        return {
            port.name: (self._text if port.text else self._value)(port.name, fields)
            for port in self._signature.inputs
            if port.name not in known
            and (port.text or not port.optional or port.name in fields or port.name in self._given)
        }

    def _text(self, name: str, fields: Arrays) -> np.ndarray:
        is_first = name == self._texts[0]
        if is_first and self._instruction is not None:
            return np.array(self._instruction)
        if name in self._given:
            return self._value(name, fields)
        texts = {field: value for field, value in fields.items() if value.dtype.kind == "U"}
        if found := matching_name(name, texts) or (_instruction_in(texts) if is_first else None):
            return texts[found]
        if not next(port.optional for port in self._signature.inputs if port.name == name):
            raise StreamtrainError(
                f"the policy takes an instruction as {name}, and the environment gives none. "
                f"Give it with --instruction TEXT, or say where it is, as --observations {name}=FIELD."
            )
        return np.array("")

    def _value(self, name: str, fields: Arrays) -> np.ndarray:
        if name not in self._found:
            self._found[name] = self._locate(name, fields)
        parts = self._found[name]
        if missing := [part.field for part in parts if part.field not in fields]:
            raise StreamtrainError(f"the environment no longer gives {listing(missing)}")
        return joined(parts, {part.field: fields[part.field][None] for part in parts})[0]

    def _locate(self, name: str, fields: Arrays) -> Sequence[Selection]:
        if name in self._given:
            return _parse(self._given[name], fields, "--observations")
        port = next(port for port in self._signature.inputs if port.name == name)
        for target, text in self._defined.items():
            if target.rpartition(":")[2] == port.name and (parts := _translate_definition(text, fields)):
                return parts
        wanted = "desired_goal" if port.name.startswith(GOAL_PREFIX) else port.name
        if found := matching_name(port.name, fields) or matching_name(wanted, fields):
            return [Selection(found)]
        required = [
            p for p in self._signature.inputs if not (p.optional or p.text or p.name.startswith(GOAL_PREFIX))
        ]
        if required == [port] and OBSERVATION in fields:
            return [Selection(OBSERVATION)]
        offered = listing(f"{name} {list(value.shape)}" for name, value in fields.items())
        goals = ", or give --goals" * port.name.startswith(GOAL_PREFIX)
        raise StreamtrainError(
            f"the policy takes {port.name} {list(port.shape)}, and the environment gives {offered}. "
            f"Say where it is, as --observations {port.name}=FIELD[START:STOP]{goals}."
        )


def _bare_name(name: str) -> str:
    return re.sub(r"^(obs|observations?|actions?)[/.]", "", name).replace(".", "/")


def matching_name(name: str, names: Collection[str]) -> str | None:
    """Find `name` in `names`. `obs/pos`, `observation.pos` and `pos` all match `observation/pos`."""
    matches = (other for other in names if _bare_name(other) == _bare_name(name))
    return name if name in names else next(matches, None)


def _parse(text: str, fields: Collection[str], flag: str) -> list[Selection]:
    spellings = {_bare_name(name): name for name in fields} | {name: name for name in fields}
    try:
        return [Selection(spellings[part.field], part.part) for part in parse_joined(text, spellings)]
    except StreamtrainError as error:
        raise StreamtrainError(f"{flag}: {error}") from None


def _translate_definition(text: str, fields: Arrays) -> list[Selection] | None:
    """Translate a definition from the dataset's field names to the environment's, or return None."""
    try:
        return _parse(",".join(_bare_name(part.strip()) for part in text.split(",")), fields, "")
    except StreamtrainError:
        return None


def to_action(outputs: Arrays, space: Any, selection: str | None, name: str = "") -> Any:
    """Convert one step's outputs, or the `--action` selection of them, to a clipped action of `space`."""
    if isinstance(space, Mapping):
        if selection:
            raise StreamtrainError(f"--action cannot fill {space}. Name the outputs by its keys instead.")
        return {
            key: to_action(outputs, part, None, f"{name}/{key}".lstrip("/")) for key, part in space.items()
        }
    if getattr(space, "shape", None) is None:
        raise StreamtrainError(f"cannot act in {space}. Wrap the environment in a gymnasium.ActionWrapper.")
    if selection:
        parts = _parse(selection, outputs, "--action")
    else:
        parts = [Selection(_default_output(tuple(outputs), name))]
    value = joined(parts, {part.field: np.asarray(outputs[part.field])[None] for part in parts})[0]
    if value.size != math.prod(space.shape):
        raise StreamtrainError(
            f"output {_as_text(parts)} has {value.size} value(s), but the action is {space}. See --action."
        )
    value = value.reshape(space.shape)
    if hasattr(space, "low"):
        value = np.minimum(np.maximum(value, space.low), space.high)  # faster than clip
        return (value if space.dtype.kind == "f" else np.rint(value)).astype(space.dtype)
    if hasattr(space, "start") and not space.shape and _is_one_of(value, space):
        return int(value)  # the common case, without the cost of `contains`
    if hasattr(space, "start"):  # a head has classes from 0, even if the actions start later
        value = np.maximum(value, space.start)
    if (value != np.rint(value)).any() or not space.contains(value.astype(space.dtype)[()]):
        raise StreamtrainError(
            f"output {_as_text(parts)} gave {value}, which is not in {space}. "
            "A discrete action needs a :categorical head."
        )
    return value.astype(space.dtype) if space.shape else int(value)


def _is_one_of(value: np.ndarray, discrete: Any) -> bool:
    return value.dtype.kind in "iu" and 0 <= int(value) - int(discrete.start) < int(discrete.n)


def _as_text(parts: Sequence[Selection]) -> str:
    return ",".join(map(str, parts))


@cache
def _default_output(outputs: tuple[str, ...], key: str) -> str:
    actions = [name for name in outputs if role(name) == "action"] or list(outputs)
    found = actions[0] if len(actions) == 1 and not key else matching_name(key or "action", outputs)
    if found is None:
        remedy = f"Name an output {key}." if key else f"Choose or join them with --action {','.join(actions)}"
        raise StreamtrainError(
            f"it is not clear which of the outputs {listing(outputs)} to act with. {remedy}"
        )
    return found
