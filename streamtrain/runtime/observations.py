"""Checks an observation, and converts it to the inputs that the model was trained on."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from streamtrain.data.selection import joined, parse_joined
from streamtrain.data.sentence_model import SENTENCE_FOLDER
from streamtrain.data.text import TextEncoder, text_of
from streamtrain.errors import StreamtrainError, listing, unknown
from streamtrain.runtime.frames import (
    Crop,
    check_crop,
    decoded_jpeg,
    fitted,
    has_colours,
    is_encoded,
    is_frame_of,
)
from streamtrain.runtime.ranges import RangeCheck
from streamtrain.runtime.signature import Arrays, InputPort, Signature

_LONGEST_PREFIX = 300  # characters; it is copied for each item of a nested dict

Remarks = list[tuple[str, bool]]  # each message, and whether a part of the instruction was lost


def text_encoders(signature: Signature, folder: Path | None) -> dict[str, TextEncoder]:
    """The encoder of each text input, for the policy of a run folder or an export."""
    own = folder and folder.absolute() / SENTENCE_FOLDER
    return {port.name: TextEncoder(port.text, own) for port in signature.inputs if port.text}


class ObservationAdapter:
    """Turns the caller's observations into a policy's inputs. The options are those of `load_policy`.

    A text input that has none of the `encoders` is passed on as an array of one string.
    """

    def __init__(
        self,
        signature: Signature,
        bgr: bool | str | Iterable[str] = False,
        crop: Crop | Mapping[str, Crop] | None = None,
        encoders: Mapping[str, TextEncoder] | None = None,
    ) -> None:
        self._signature = signature
        self.encoders = encoders or {}
        cameras = {port.name: port for port in signature.inputs if port.layout}
        colour = [name for name, port in cameras.items() if has_colours(port)]
        self._bgr = (
            (colour if bgr else []) if isinstance(bgr, bool) else [bgr] if isinstance(bgr, str) else list(bgr)
        )
        self._crops = (
            dict(crop) if isinstance(crop, Mapping) else {} if crop is None else dict.fromkeys(cameras, crop)
        )
        for option, names, valid in (("bgr", self._bgr, colour), ("crop", self._crops, cameras)):
            for name in set(names).difference(valid):
                raise StreamtrainError(f"{option}: {unknown('camera', str(name), valid)}")
        for name, box in self._crops.items():
            check_crop(cameras[name], box)
        self._ranges = {
            port.name: RangeCheck(port)
            for port in signature.inputs
            if port.low and not (port.layout and port.dtype == "uint8")
        }

    def __call__(
        self, observation: Mapping[str, Any], skipped: Collection[str] = (), remarks: Remarks | None = None
    ) -> Arrays:
        """Return the inputs as a batch of one. Those that are `skipped` only have to be present."""
        return {
            port.name: (self.encoded(port, it, remarks) if port.text else self._converted(port, it))[None]
            for port, it in self._found(observation)
            if port.name not in skipped
        }

    def encoded(self, port: InputPort, given: Any, remarks: Remarks | None) -> np.ndarray:
        """The numbers of a text input. It may also be given as those numbers."""
        if (text := "" if given is None else text_of(given)) is None:
            if getattr(given, "shape", None) == port.shape and given.dtype == port.dtype:
                return _in_dtype(port, given)
            raise StreamtrainError(f"field {port.name!r} must be one string, not {type(given).__name__}")
        if port.name not in self.encoders:
            return np.array(text, object)
        values, complaint = self.encoders[port.name](text)
        if remarks is not None and complaint:
            remarks.append((f"the instruction in {port.name!r} {complaint}", True))
        elif remarks is not None and not (values != 1).any():
            trained = "so it has to guess its task" if port.optional else "though it was trained to need one"
            remarks.append((f"the policy gets no instruction in {port.name!r}, {trained}", not port.optional))
        return values

    def far_outside(self, arrays: Arrays, ignored: Collection[str]) -> Iterator[tuple[str, str]]:
        """The name of each input that is far outside its demonstrated range, with a message about it."""
        for name, check in self._ranges.items():
            if name in arrays and name not in ignored and (text := check.complaint(arrays[name])):
                yield name, text

    def _found(self, observation: Mapping[str, Any]) -> Iterator[tuple[InputPort, Any]]:
        signature = self._signature
        check_is_dict(signature, observation)
        if signature.define:
            observation = with_definitions(observation, signature.define)
        for port in signature.inputs:
            if port.name not in observation:
                observation = dict(unnested(observation))
            if port.name in observation:
                yield port, observation[port.name]
            elif port.optional:
                yield port, None if port.text else np.ones(port.shape, port.dtype)
            else:
                missing = listing(
                    repr(it.name) for it in signature.inputs if it.name not in observation and not it.optional
                )
                raise StreamtrainError(
                    f"the dict lacks {missing}. Its keys: {listing(map(repr, observation))}"
                )

    def _converted(self, port: InputPort, given: Any) -> np.ndarray:
        is_jpeg = port.layout and is_encoded(given)
        value = decoded_jpeg(port, given) if is_jpeg else _numbers_of(port.name, given)
        if not (port.layout and is_frame_of(port, value)):
            return _in_dtype(port, _in_shape(port, value))
        value = _in_dtype(port, value)
        if value.shape != port.shape or port.name in self._crops:
            value = fitted(port, value, self._crops.get(port.name))
        if port.name in self._bgr and not is_jpeg:
            value = np.flip(value, port.layout.index("C"))
        return np.ascontiguousarray(value)


def check_is_dict(signature: Signature, observation: object) -> None:
    if not isinstance(observation, Mapping):
        entries = listing(f"{port.name!r}: ..." for port in signature.inputs)
        raise StreamtrainError(f"a policy takes a dict, {{{entries}}}, not {type(observation).__name__}")


def with_definitions(observation: Mapping[str, Any], define: Mapping[str, str]) -> dict[str, Any]:
    """Add the fields that `define` makes from the observation's own."""
    fields = dict(unnested(observation))
    made = {}
    for name, text in define.items():
        try:
            parts = parse_joined(text, fields)
            if len(parts) == 1 and parts[0].part is None:  # such as a JPEG
                made[name] = fields[parts[0].field]
            else:
                made[name] = joined(
                    parts, {it.field: _numbers_of(it.field, fields[it.field])[None] for it in parts}
                )[0]
        except StreamtrainError as error:
            raise StreamtrainError(f"cannot make {name}={text}: {error}") from None
    return fields | made


def unnested(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value, and each item of a nested dict or tuple under its field name, such as `obs/pos`."""
    if len(prefix) > _LONGEST_PREFIX:
        raise StreamtrainError(
            f"the observation is nested too deeply, or a key is too long, at {prefix[:60]}"
        )
    for key, value in values.items():
        yield f"{prefix}{key}", value
        if isinstance(value, Mapping | tuple):
            items = value if isinstance(value, Mapping) else dict(enumerate(value))
            yield from unnested(items, f"{prefix}{key}/")


def _numbers_of(name: str, given: Any) -> np.ndarray:
    try:
        value = np.asarray(given)
    except ValueError as error:
        raise StreamtrainError(f"field {name!r} is not an array: {error}") from None
    if value.dtype.kind not in "biuf":
        raise StreamtrainError(f"field {name!r} must hold numbers, not {value.dtype}")
    return value


def _in_shape(port: InputPort, value: np.ndarray) -> np.ndarray:
    if value.shape == port.shape:
        return value
    if value.size != 1 or value.ndim > 1 or port.shape not in ((), (1,)):
        hint = " Give no batch or time axis." * (value.ndim > len(port.shape))
        raise StreamtrainError(
            f"field {port.name!r} has shape {value.shape}, but one step of it is {port.shape}.{hint}"
        )
    return value.reshape(port.shape)


def _in_dtype(port: InputPort, value: np.ndarray) -> np.ndarray:
    if value.dtype.kind == "f" and np.count_nonzero(np.isfinite(value)) < value.size:  # faster than all()
        raise StreamtrainError(f"field {port.name!r} holds NaN or an infinite value")
    if value.dtype == port.dtype or not value.size:
        return value
    with np.errstate(invalid="ignore", over="ignore"):
        converted = value.astype(port.dtype)
    if converted.dtype.kind == "f":
        intact = bool(np.isfinite(converted).all())
    else:
        unit_range = (
            port.dtype == "uint8" and value.ndim > 1 and value.dtype.kind == "f" and 0 < value.max() <= 1
        )
        intact = not unit_range and (converted == value).all()
    if not intact:
        raise StreamtrainError(
            f"field {port.name!r} was {port.dtype} in training, but holds {value.dtype} values from "
            f"{value.min():g} to {value.max():g}. Give raw values, such as whole pixels from 0 to 255: "
            "the policy scales them itself."
        )
    return converted
