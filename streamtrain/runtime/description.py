"""Reads and checks an export's policy.json."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from streamtrain.errors import StreamtrainError, warn
from streamtrain.runtime.signature import NOISE_SUFFIX, Signature

DESCRIPTION = "policy.json"
FORMATS = ("litert", "onnx", "savedmodel", "h5")
FORMAT_VERSION = 3

_ENTRIES = ("format", "model", "origin", "sha256", "inputs", "outputs")
_STEP_ENTRIES = ("noise", "state")  # required by every format but h5
_DIGESTED = ("inputs", "outputs", "noise", "state", "between", "remembers", "define")
_MEANING = ("names", "units", "low", "high", "motion", "limits", "text")  # keys that the first release lacks


def version_for(signature: Signature) -> int:
    """The lowest format version whose readers understand this policy."""
    return (
        3
        if signature.alignment or any(port.text for port in signature.inputs)
        else 2
        if signature.define
        else 1
    )


def read_description(folder: Path) -> dict[str, Any]:
    """Read and check policy.json. For an h5 export, also check the files, since Keras opens them itself."""
    if (folder / "run.json").exists():
        raise StreamtrainError(
            f"{folder} is a run folder. Export it with `streamtrain export`, and give the result."
        )
    with reading(folder):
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
        if description["format"] not in FORMATS:
            raise StreamtrainError(
                f"{folder} has the format {description['format']!r}, which this code cannot run. "
                "Use the runner.py in that folder, or upgrade streamtrain."
            )
        if description["model"] not in description["sha256"]:
            raise ValueError(f"the model {description['model']!r} has no checksum")
        if (rate := description.get("rate")) is not None and not rate > 0:
            raise ValueError(f"the rate is {rate}")
        description["origin"]["define"].items()
        if description.get("digest", found := digest_of(description)) != found:
            raise StreamtrainError(
                f"{folder / DESCRIPTION} is damaged or was edited: it does not describe the model as it was "
                "exported. Copy it again. To change the limits, export again with --limits."
            )
        if is_h5:
            check_files(folder, description)
    return description


def warn_of_failed_verdict(origin: Mapping[str, Any]) -> None:
    if origin.get("verdict") == "failed":
        warn("these weights have failed their verdict, so do not run them on a robot")


def digest_of(description: Mapping[str, Any]) -> str:
    """A checksum of the entries that must agree with the model."""
    keys = (*_DIGESTED, *["alignment"] * ("alignment" in description))
    return hashlib.blake2s(
        json.dumps([description.get(key) for key in keys], sort_keys=True).encode()
    ).hexdigest()


def check_files(folder: Path, description: Mapping[str, Any]) -> None:
    """Verify the checksums, since a copy to a robot may be incomplete."""
    with reading(folder):
        for name, digest in description["sha256"].items():
            if hashlib.sha256((folder / name).read_bytes()).hexdigest() != digest:
                raise StreamtrainError(f"{folder / name} is not the file that was exported. Copy it again.")


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Within the block, an error from a missing file or a wrong entry becomes one that says so."""
    if not folder.is_dir():
        raise StreamtrainError(f"there is no folder {folder}. Give the one that holds {DESCRIPTION}.")
    try:
        yield
    except OSError as error:
        raise StreamtrainError(
            f"{folder} is not a complete export: cannot read {error.filename} ({error.strerror})"
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks the entry {error}" if isinstance(error, KeyError) else error
        raise StreamtrainError(f"{folder / DESCRIPTION} is damaged: {cause}. Copy it again.") from None


def signature_in(description: Mapping[str, Any]) -> Signature:
    def port(entry: Mapping[str, Any], *keys: str) -> dict[str, Any]:
        later = (key for key in _MEANING if key in entry)
        return {key: entry[key] for key in ("name", "shape", "dtype", *keys, *later)}

    noise = {
        it["name"]: {"noise_distribution": it["distribution"], "noise_shape": it["shape"]}
        for it in description["noise"]
    }
    outputs = [
        port(it, "head", "chunk", "execute", "ensemble", "relative")
        | {"key": it["name"], **noise.get(it["name"] + NOISE_SUFFIX, {})}
        for it in description["outputs"]
    ]
    if any(it["distribution"] not in ("normal", "uniform") for it in description["noise"]):
        raise ValueError("a noise has an unknown distribution")
    if not outputs:
        raise ValueError("it has no outputs")
    inputs = [port(it, "optional") for it in description["inputs"]]
    remembers = bool(description["state"])  # if the export does not say
    return Signature.from_json({"remembers": remembers, **description, "inputs": inputs, "outputs": outputs})
