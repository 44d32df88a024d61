"""Opening what a run has left."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from streamtrain.errors import StreamtrainError
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.policy import Policy


def load_policy(
    path: str | os.PathLike[str], *, custom_objects: Mapping[str, Any] | None = None, safe_mode: bool = True
) -> Policy:
    """The twin of a run, reset and warm. Each call gives a policy with a state of its own.

    Args:
        path: a run folder, or its twin.keras.
        custom_objects: your own layers by name, unless they are registered with Keras.
        safe_mode: False allows Lambda layers, which run code from the file.
    """
    file = Path(path).expanduser()
    if not (file.suffix == ".keras" and file.is_file()):
        run = RunFolder.open(path)
        file = run / "twin.keras"
        if not file.exists():
            why = (
                "it was trained with --twin none"
                if run.settings.twin == "none"
                else f"it is {run.record['status']}"
            )
            raise StreamtrainError(f"the run {run.path} has no twin.keras: {why}")

    from streamtrain.models.storage import load_model
    from streamtrain.models.twin import Twin, TwinPolicy

    twin = load_model(file, custom_objects, safe_mode)
    if not isinstance(twin, Twin):
        raise StreamtrainError(f"{file} is not a twin. Give the run folder, or its twin.keras.")
    return TwinPolicy(twin)
