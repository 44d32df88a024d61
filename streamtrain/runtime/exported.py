"""Runs an exported policy in its runtime."""

import os
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from streamtrain.errors import StreamtrainError, check_whole, import_package
from streamtrain.runtime.description import (
    DESCRIPTION,
    check_files,
    read_description,
    reading,
    signature_in,
    warn_of_failed_verdict,
)
from streamtrain.runtime.frames import Crop
from streamtrain.runtime.observations import text_encoders
from streamtrain.runtime.policy import Policy, State
from streamtrain.runtime.signature import LIMITED_SUFFIX, PLAN_SUFFIX, RAW_SUFFIX, Arrays

Invoke = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]

_PURPOSE = "this export"


def load_policy(
    folder: str | os.PathLike[str],
    *,
    seed: int | None = None,
    threads: int = 1,
    raw: bool = False,
    strict: bool = False,
    bgr: bool | Iterable[str] = False,
    crop: Crop | Mapping[str, Crop] | None = None,
) -> Policy:
    """Load the policy that `streamtrain export` wrote to a folder. It is warmed up and has its own state.

    Args:
        seed: the seed of sampling heads. Default: different each time.
        threads: the threads of LiteRT or ONNX Runtime. More than one helps only with cameras.
        raw: also return the network's raw outputs, such as logits, as `NAME (raw)`.
        strict: reject an input that is far outside its demonstrated range, instead of warning once.
        bgr: the cameras whose arrays are blue, green, red, as OpenCV's are; or True for all.
        crop: `center` or `(left, top, width, height)` for all cameras, or a dict of those by camera.
    """
    check_whole("`threads`", threads, 1)
    folder = Path(folder).expanduser()
    description = read_description(folder)
    if description["format"] == "h5":  # its files need streamtrain's layers
        if raw:
            raise StreamtrainError("an h5 export has no raw=True: its twin.h5 gives logits itself")
        streamtrain = import_package("streamtrain", None, _PURPOSE)
        return streamtrain.load_policy(folder, seed=seed, strict=strict, bgr=bgr, crop=crop)
    check_files(folder, description)
    try:
        with reading(folder):
            policy = ExportedPolicy(folder, description, int(threads), raw)
    except StreamtrainError:
        raise
    except Exception as error:  # each runtime raises its own kinds
        raise StreamtrainError(
            f"cannot run the model in {folder}. Its {DESCRIPTION} is damaged, "
            f"or the runtime is too old: {error}"
        ) from error
    warn_of_failed_verdict(description["origin"])
    return policy._configure(seed, strict, bgr, crop)


class ExportedPolicy(Policy):
    def __init__(self, folder: Path, description: dict[str, Any], threads: int, raw: bool) -> None:
        signature, self._state_entries = signature_in(description), description["state"]
        given = {it["name"]: it["tensor"] for it in description["inputs"] + description["noise"]}
        wanted = {entry["name"]: entry["tensor"] for entry in description["outputs"]}

        def further(key: str, suffix: str) -> dict[str, str]:
            return {it["name"] + suffix: it[key]["tensor"] for it in description["outputs"] if it.get(key)}

        def model(file: str, tensors: Collection[str] | None, wanted: dict[str, str]) -> _Model:
            runtime = partial(_RUNTIMES[description["format"]], folder / file, threads)
            return _Model(runtime, given, self._state_entries, tensors, wanted)

        wanted |= further("limited", LIMITED_SUFFIX) | (further("raw", RAW_SUFFIX) if raw else {})
        self._whole = self._between = model(description["model"], None, wanted | further("plan", PLAN_SUFFIX))
        if (between := description.get("between")) and not raw:
            self._between = model(between["model"], between["tensors"], wanted)
            needed = [name for name, tensor in given.items() if tensor in between["tensors"]]
            self._skipped_between = {
                it.name for it in signature.inputs if it.layout and it.name not in needed
            }
        self._countdowns, self._acting = (
            [index for index, it in enumerate(self._state_entries) if it.get(key)]
            for key in ("countdown", "acting")
        )
        super().__init__(signature, text_encoders(signature, folder))
        self._warm_up(self._step_between)

    @property
    def _most_episodes(self) -> int:
        return 1

    def _initial_state(self, count: int) -> State:
        if count != 1:
            raise StreamtrainError("an exported policy runs one episode at a time")
        return [np.zeros((1, *entry["shape"]), entry["dtype"]) for entry in self._state_entries]

    def _step(self, observations: Arrays, state: State) -> tuple[Arrays, State]:
        return self._whole(observations, state)

    def _step_between(self, observations: Arrays, state: State) -> tuple[Arrays, State]:
        return self._between(observations, state)


class _Model:
    """One model file.

    Args:
        given, wanted: the tensor of each observation and noise, and of each result.
        tensors: the input tensors that the file has, or None for all.
    """

    def __init__(
        self,
        runtime: Callable[[list[str], list[str]], Invoke],
        given: dict[str, str],
        state: Sequence[Mapping[str, Any]],
        tensors: Collection[str] | None,
        wanted: dict[str, str],
    ) -> None:
        self._given = [name for name, tensor in given.items() if tensors is None or tensor in tensors]
        self._state = [at for at, entry in enumerate(state) if tensors is None or entry["tensor"] in tensors]
        self._wanted = list(wanted)
        self._invoke = runtime(
            [*map(given.__getitem__, self._given), *(state[at]["tensor"] for at in self._state)],
            [*wanted.values(), *(entry["next"] for entry in state)],
        )
        self._lock = threading.Lock()  # the forks of a policy share its models

    def __call__(self, observations: Arrays, state: State) -> tuple[Arrays, State]:
        arrays = [*map(observations.__getitem__, self._given), *map(state.__getitem__, self._state)]
        with self._lock:
            results = self._invoke(arrays)
        return dict(zip(self._wanted, results, strict=False)), list(results[len(self._wanted) :])


def _litert(file: Path, threads: int, inputs: list[str], outputs: list[str]) -> Invoke:
    litert = import_package("ai_edge_litert.interpreter", "ai-edge-litert", _PURPOSE)
    interpreter = litert.Interpreter(model_content=file.read_bytes(), num_threads=threads)
    named = interpreter.get_signature_runner()
    taken, given = named.get_input_details(), named.get_output_details()
    for name in taken.keys() - set(inputs):  # LiteRT would run without it
        raise KeyError(name)
    sources, results = [taken[name]["index"] for name in inputs], [given[name]["index"] for name in outputs]
    del named  # it would allocate at every step, and the interpreter cannot run while it exists
    interpreter.allocate_tensors()
    put, invoke, get = interpreter.set_tensor, interpreter.invoke, interpreter.get_tensor

    def run(arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        for index, values in zip(sources, arrays, strict=True):
            put(index, values)
        invoke()
        return list(map(get, results))

    return run


def _onnx(file: Path, threads: int, inputs: list[str], outputs: list[str]) -> Invoke:
    onnxruntime = import_package("onnxruntime", "onnxruntime", _PURPOSE)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file.read_bytes(), options, providers=["CPUExecutionProvider"])
    return lambda arrays: session.run(outputs, dict(zip(inputs, arrays, strict=True)))


def _saved_model(file: Path, threads: int, inputs: list[str], outputs: list[str]) -> Invoke:
    tf = import_package("tensorflow", "tensorflow", _PURPOSE)
    model = tf.saved_model.load(str(file.parent))

    def run(arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        results = model.signatures["serving_default"](
            **dict(zip(inputs, map(tf.constant, arrays), strict=True))
        )
        return [results[name].numpy() for name in outputs]

    return run


_RUNTIMES = {"litert": _litert, "onnx": _onnx, "savedmodel": _saved_model}
