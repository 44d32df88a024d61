"""Runs an exported policy in its runtime."""

import hashlib
import importlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from streamtrain.errors import StreamtrainError, check_whole
from streamtrain.runtime.policy import RAW_SUFFIX, Arrays, Policy, State
from streamtrain.runtime.signature import NOISE_SUFFIX, InputPort, OutputPort, Signature, meaning_in

DESCRIPTION = "policy.json"
FORMAT_VERSION = 1

_ENTRIES = ("format", "model", "origin", "sha256", "inputs", "outputs")
_STEP_ENTRIES = ("noise", "state")  # required by every format but h5

Invoke = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


def load_policy(
    folder: str | os.PathLike[str], *, seed: int | None = None, threads: int = 1, raw: bool = False
) -> Policy:
    """Load the policy that `streamtrain export` wrote to a folder. It is warmed up and has its own state.

    Args:
        seed: the seed of sampling heads. Default: different each time.
        threads: the threads of LiteRT or ONNX Runtime. More than one helps only with cameras.
        raw: also return the network's raw outputs, such as logits, as `NAME (raw)`.
    """
    check_whole("`threads`", threads, 1)
    folder = Path(folder).expanduser()
    description = read_description(folder)
    if description["format"] == "h5":  # its files need streamtrain's layers
        if raw:
            raise StreamtrainError("an h5 export has no raw=True: its twin.h5 gives logits itself")
        return _module("streamtrain", None).load_policy(folder, seed=seed)
    _check_files(folder, description)
    policy = ExportedPolicy(folder, description, int(threads), raw)
    policy.reset(seed)
    return policy


def read_description(folder: Path) -> dict[str, Any]:
    """Read and check policy.json. For an h5 export, also check the files, since Keras opens them itself."""
    if (folder / "run.json").exists():
        raise StreamtrainError(
            f"{folder} is a run folder. Export it with `streamtrain export`, and give the result."
        )
    with _reading(folder):
        description = json.loads((folder / DESCRIPTION).read_bytes())
        if description["format_version"] > FORMAT_VERSION:
            raise StreamtrainError(
                f"{folder} has format version {description['format_version']}, and this code reads up to "
                f"{FORMAT_VERSION}. Use the runner.py in that folder, or upgrade streamtrain."
            )
        is_h5 = description["format"] == "h5"
        for key in _ENTRIES if is_h5 else _ENTRIES + _STEP_ENTRIES:
            if key not in description:
                raise KeyError(key)
        if is_h5:
            _check_files(folder, description)
        elif description["format"] not in _RUNTIMES:
            raise StreamtrainError(
                f"{folder} has the format {description['format']!r}, which this code cannot run. "
                "Use the runner.py in that folder, or upgrade streamtrain."
            )
    return description


def _check_files(folder: Path, description: dict[str, Any]) -> None:
    """Verify the checksums, since a copy to a robot may be incomplete."""
    with _reading(folder):
        for name, digest in description["sha256"].items():
            if hashlib.sha256((folder / name).read_bytes()).hexdigest() != digest:
                raise StreamtrainError(f"{folder / name} is not the file that was exported. Copy it again.")


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    if not folder.is_dir():
        raise StreamtrainError(f"there is no folder {folder}. Give the one that holds {DESCRIPTION}.")
    try:
        yield
    except OSError as error:
        raise StreamtrainError(
            f"{folder} is not a complete export: cannot read {error.filename} ({error.strerror})"
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StreamtrainError(f"{folder / DESCRIPTION} is damaged: {error!r}") from None


class ExportedPolicy(Policy):
    def __init__(self, folder: Path, description: dict[str, Any], threads: int, raw: bool) -> None:
        given = description["inputs"] + description["noise"]
        outputs, state = description["outputs"], description["state"]
        wanted = {entry["name"]: entry["tensor"] for entry in outputs}
        if raw:
            wanted |= {
                entry["name"] + RAW_SUFFIX: entry["raw"]["tensor"] for entry in outputs if entry["raw"]
            }
        self._given = [entry["name"] for entry in given]
        self._wanted = list(wanted)
        self._state_entries = state
        self._invoke = _RUNTIMES[description["format"]](
            folder / description["model"],
            [entry["tensor"] for entry in given + state],
            [*wanted.values(), *(entry["next"] for entry in state)],
            threads,
        )
        super().__init__(_signature(description))
        self._warm_up()

    @property
    def _most_episodes(self) -> int:
        return 1

    def _initial_state(self, count: int) -> State:
        if count != 1:
            raise StreamtrainError("an exported policy runs one episode at a time")
        return [np.zeros((1, *entry["shape"]), entry["dtype"]) for entry in self._state_entries]

    def _step(self, observations: Arrays, state: State) -> tuple[Arrays, State]:
        results = self._invoke([*map(observations.__getitem__, self._given), *state])
        return dict(zip(self._wanted, results, strict=False)), list(results[len(self._wanted) :])


def _signature(description: dict[str, Any]) -> Signature:
    inputs = (
        InputPort(it["name"], tuple(it["shape"]), it["dtype"], it["optional"], **meaning_in(it))
        for it in description["inputs"]
    )
    noise = {
        it["name"]: {"noise_distribution": it["distribution"], "noise_shape": tuple(it["shape"])}
        for it in description["noise"]
    }
    outputs = (
        OutputPort(
            it["name"],
            tuple(it["shape"]),
            it["dtype"],
            it["head"],
            key=it["name"],
            **{name: it[name] for name in ("chunk", "execute", "ensemble", "relative")},
            **meaning_in(it),
            **noise.get(it["name"] + NOISE_SUFFIX, {}),
        )
        for it in description["outputs"]
    )
    return Signature(tuple(inputs), tuple(outputs), description.get("rate"))


def _module(name: str, package: str | None) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        remedy = f"Run: pip install {package}" if package else "Install it as it was for training."
        raise StreamtrainError(f"this export needs {package or name} ({error}). {remedy}") from error


def _litert(file: Path, inputs: list[str], outputs: list[str], threads: int) -> Invoke:
    litert = _module("ai_edge_litert.interpreter", "ai-edge-litert")
    interpreter = litert.Interpreter(model_content=file.read_bytes(), num_threads=threads)
    named = interpreter.get_signature_runner()
    taken, given = named.get_input_details(), named.get_output_details()
    sources, results = [taken[name]["index"] for name in inputs], [given[name]["index"] for name in outputs]
    del named  # it would allocate at every step, and the interpreter cannot run while it exists
    interpreter.allocate_tensors()
    put, invoke, get = interpreter.set_tensor, interpreter.invoke, interpreter.get_tensor

    def run(arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        for index, array in zip(sources, arrays, strict=True):
            put(index, array)
        invoke()
        return list(map(get, results))

    return run


def _onnx(file: Path, inputs: list[str], outputs: list[str], threads: int) -> Invoke:
    onnxruntime = _module("onnxruntime", "onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file.read_bytes(), options, providers=["CPUExecutionProvider"])
    return lambda arrays: session.run(outputs, dict(zip(inputs, arrays, strict=True)))


def _saved_model(file: Path, inputs: list[str], outputs: list[str], threads: int) -> Invoke:
    tf = _module("tensorflow", "tensorflow")
    model = tf.saved_model.load(str(file.parent))

    def run(arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        results = model.signatures["serving_default"](
            **dict(zip(inputs, map(tf.constant, arrays), strict=True))
        )
        return [results[name].numpy() for name in outputs]

    return run


_RUNTIMES = {"litert": _litert, "onnx": _onnx, "savedmodel": _saved_model}
