"""`load_policy`, which opens the policy of a run or an export."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from streamtrain import user_code
from streamtrain.errors import StreamtrainError
from streamtrain.planning.limits import LimitsChoice, limited_outputs, with_limits
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime import exported
from streamtrain.runtime.description import DESCRIPTION, read_description, warn_of_failed_verdict
from streamtrain.runtime.frames import Crop
from streamtrain.runtime.observations import text_encoders
from streamtrain.runtime.policy import Policy
from streamtrain.settings.definitions import MODEL_SUFFIXES


def load_policy(
    path: str | os.PathLike[str],
    *,
    checkpoint: str | int | None = None,
    seed: int | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    safe_mode: bool = True,
    limits: LimitsChoice | None = None,
    strict: bool = False,
    bgr: bool | Iterable[str] = False,
    crop: Crop | Mapping[str, Crop] | None = None,
) -> Policy:
    """Load the policy of a run or an export, reset and warmed up. Each policy has its own recurrent state.

    Args:
        path: a run folder, its twin.keras, or an export. LiteRT and ONNX exports need no TensorFlow.
        checkpoint: `last`, `best` (by validation loss), `best-success`, `best-return` or an update.
            Default: the final weights, or the last checkpoint of an unfinished run.
        seed: the seed of the noise for mixture and flow heads. Default: different each time.
        custom_objects: your own layers by name, unless they are registered with Keras.
        safe_mode: False allows Lambda layers, which run code from the file.
        limits: for a run folder, as for `export`, but `none` by default. An export has its own.
        strict: reject an input that is far outside its demonstrated range, instead of warning once.
        bgr: the cameras whose arrays are blue, green, red, as OpenCV's are; or True for all.
        crop: `center` or `(left, top, width, height)` for all cameras, or a dict of those by camera.
    """
    file = Path(path).expanduser()
    if limits is not None and file.exists() and not RunFolder(file).has_run:
        raise StreamtrainError(f"limits can be chosen only for a run folder, and {file} has its own")
    if (file / DESCRIPTION).is_file():
        if checkpoint is not None:
            raise StreamtrainError(f"{file} is an export, which has no checkpoints. Give the run folder.")
        description = read_description(file)
        if description["format"] != "h5":
            return exported.load_policy(file, seed=seed, strict=strict, bgr=bgr, crop=crop)
        warn_of_failed_verdict(description["origin"])
        file /= description["model"]
    is_twin = file.suffix in MODEL_SUFFIXES and file.is_file() and checkpoint is None
    if not is_twin and file.exists() and not RunFolder(file).has_run:
        raise StreamtrainError(
            f"{file} is not a run folder, with a run.json, nor the folder of an export, with a policy.json"
        )
    run = None if is_twin else run_with_twin(path)
    weights = Checkpoints(run).chosen(checkpoint) if run else None
    limited = limited_outputs(run, limits) if run and limits else {}

    from streamtrain.models.saving import load_model
    from streamtrain.models.twin.model import Twin
    from streamtrain.models.twin.policy import TwinPolicy
    from streamtrain.training.saved_models import stored_twin

    twin = (
        stored_twin(run, weights, custom_objects, safe_mode)
        if run
        else load_model(file, custom_objects, safe_mode)
    )
    if not isinstance(twin, Twin):
        raise StreamtrainError(f"{file} is not a twin. Give the run folder, or its twin.keras.")
    twin = twin._with_signature(with_limits(twin.signature, limited)) if limited else twin
    encoders = text_encoders(twin.signature, run.path if run else file.parent)
    return TwinPolicy(twin, deployed=True, encoders=encoders)._configure(seed, strict, bgr, crop)


def run_with_twin(path: str | os.PathLike[str]) -> RunFolder:
    run = RunFolder.open(path)
    if run.settings.twin == "none":
        raise StreamtrainError(f"the run {run.path} has no twin: it was trained with --twin none")
    return run


def model_source(run: RunFolder) -> str | None:
    """The run's `--model`, if that file is still there. A run that has moved may not need it."""
    model = run.settings.model
    return model if model and os.path.exists(model.rpartition(":")[0]) else None


def code_of(model: str | None) -> dict[str, Any]:
    """The keywords for loading a model that `--model` built. This imports that file, and so runs it."""
    own = vars(user_code.module_of(model, "--model")) if model else {}
    return {
        "custom_objects": {name: value for name, value in own.items() if callable(value)},
        "safe_mode": not own,
    }
