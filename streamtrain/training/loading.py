"""Opening the policy that a run has left."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from streamtrain import user_code
from streamtrain.errors import StreamtrainError
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.policy import Policy


def load_policy(
    path: str | os.PathLike[str],
    *,
    checkpoint: str | int | None = None,
    seed: int | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    safe_mode: bool = True,
) -> Policy:
    """The twin of a run, reset and warm. Each call gives a policy with a state of its own.

    Args:
        path: a run folder, or its twin.keras.
        checkpoint: `last`, `best` (by held-out loss), `best-success`, `best-return` or an update.
            Default: the run as it ended, or its last checkpoint if it has not.
        seed: for what sampling heads draw. Default: different each time.
        custom_objects: your own layers by name, unless they are registered with Keras.
        safe_mode: False allows Lambda layers, which run code from the file.
    """
    file = Path(path).expanduser()
    run = None if file.suffix == ".keras" and file.is_file() and checkpoint is None else RunFolder.open(path)
    if run and run.settings.twin == "none":
        raise StreamtrainError(f"the run {run.path} has no twin: it was trained with --twin none")

    from streamtrain.models.storage import load_model
    from streamtrain.models.twin import Twin, TwinPolicy
    from streamtrain.training.stored import stored_twin

    twin = (
        stored_twin(run, checkpoint, custom_objects, safe_mode)
        if run
        else load_model(file, custom_objects, safe_mode)
    )
    if not isinstance(twin, Twin):
        raise StreamtrainError(f"{file} is not a twin. Give the run folder, or its twin.keras.")
    policy = TwinPolicy(twin)
    policy.reset(seed)
    return policy


def code_of(model: str | None) -> dict[str, Any]:
    """Keywords for loading a run that `--model` built. This runs that file."""
    own = vars(user_code.module_of(model, "--model")) if model else {}
    return {
        "custom_objects": {name: value for name, value in own.items() if callable(value)},
        "safe_mode": not own,
    }
