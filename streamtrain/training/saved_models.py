"""Loads the model and the twin of a stored run, either the final ones or a checkpoint's."""

from collections.abc import Mapping
from typing import Any

import keras

from streamtrain.formats.embeddings import cameras_in
from streamtrain.models.attach_encoder import attached
from streamtrain.models.saving import load_model
from streamtrain.models.twin.model import Twin, derive_twin
from streamtrain.runs.checkpoints import Checkpoint, Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.signature import Signature
from streamtrain.training.state import load_weights


def stored_model(
    run: RunFolder, checkpoint: Checkpoint | None, custom_objects: Mapping[str, Any] | None, safe_mode: bool
) -> keras.Model:
    if checkpoint is None:
        return load_model(run / "model.keras", custom_objects, safe_mode)
    model = load_model(Checkpoints(run).network, custom_objects, safe_mode)
    load_weights(model, checkpoint.arrays, f"the checkpoint at update {checkpoint.update}")
    return model


def stored_twin(
    run: RunFolder,
    checkpoint: Checkpoint | None,
    custom_objects: Mapping[str, Any] | None,
    safe_mode: bool,
    loaded: tuple[keras.Model, Signature] | None = None,
) -> Twin:
    """Load the final twin, or derive and check a checkpoint's. `loaded` is its `deployed` model, if known."""
    if checkpoint is None:
        return load_model(run / "twin.keras", custom_objects, safe_mode)
    loaded = loaded or deployed(run, stored_model(run, checkpoint, custom_objects, safe_mode))
    own_file = Checkpoints(run).own_twin
    own = load_model(own_file, custom_objects, safe_mode) if own_file.exists() else None
    return derive_twin(*loaded, own=own)


def deployed(run: RunFolder, model: keras.Model) -> tuple[keras.Model, Signature]:
    """The model and signature to deploy. A model that was trained on embeddings gets its encoder attached."""
    signature = Signature.from_json(run.record["signature"])
    if cameras := run.record.get("cameras"):
        return attached(model, signature, cameras_in(cameras), Checkpoints(run).encoder)
    return model, signature
