"""`export`: converts a run and checks the result. TensorFlow loads late, so bad input fails at once."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from streamtrain.data.examples import GOAL_PREFIX
from streamtrain.errors import StreamtrainError, require, unknown, warn
from streamtrain.exporting.episodes import real_sequences
from streamtrain.exporting.runner import RUNNER, runner_source
from streamtrain.planning.language import copy_encoder, stored_encoders
from streamtrain.planning.limits import LimitsChoice, limited_outputs, with_limits
from streamtrain.planning.sources import with_absolute_paths
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.display import Display
from streamtrain.runs.folder import RunFolder, versions
from streamtrain.runs.verdict import Verdict
from streamtrain.runtime.description import (
    DESCRIPTION,
    FORMATS,
    digest_of,
    version_for,
    warn_of_failed_verdict,
)
from streamtrain.settings.definitions import Settings, settings_of
from streamtrain.settings.options import without_none
from streamtrain.storage.atomic import atomic_folder
from streamtrain.training.loading import code_of, model_source, run_with_twin

QUANTIZATIONS = ("float16", "int8")

_NEEDED = {"litert": ["ai_edge_litert"], "onnx": ["onnxruntime", "tf2onnx"]}


def export(
    run: str | os.PathLike[str],
    format: str,
    out: str | os.PathLike[str],
    *,
    checkpoint: str | int | None = None,
    quantize: str | None = None,
    limits: LimitsChoice | None = None,
    raw_fields: bool = False,
    dataset: Any = None,
    custom_objects: Mapping[str, Any] | None = None,
    safe_mode: bool = True,
    quiet: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Write a run's policy as a self-contained folder, which is kept only if it matches the model when run.

    Returns the contents of the folder's policy.json. The measured errors are under `check`.

    Args:
        format: `litert`, `onnx`, `savedmodel` or `h5`.
        out: a new or empty folder.
        checkpoint, custom_objects, safe_mode: as for `load_policy`.
        quantize: `float16` or `int8` weights, for `litert`.
        limits: `data` keeps commands within the demonstrated range and change per step, a file gives the
            robot's own limits, and `none` sets none. Default: `data` for the automatic recipe, else `none`.
        raw_fields: the policy applies the run's `--define` itself, and so takes the fields as recorded.
        dataset: episodes to check on, as for `Trainer`. Default: the run's own, if they are available.
        settings: any other flag of `streamtrain export`, spelled with underscores.
    """
    _check_choices(format, quantize)
    Settings.check_names(settings, settings_of("export"))
    folder = run_with_twin(run)
    chosen = Checkpoints(folder).chosen(checkpoint)
    limited = limited_outputs(folder, limits)
    define = _definitions(folder) if raw_fields else {}
    target = RunFolder(out)
    target.check_unused("--out")
    if isinstance(dataset, str | os.PathLike | list | tuple):
        settings["episodes_dir"], dataset = dataset, None
    given = without_none(settings)
    source = with_absolute_paths(Settings.from_values(given)).model or model_source(folder)
    given.pop("model", None)

    import streamtrain.models  # noqa: F401  (before anything else imports TensorFlow)
    from streamtrain.exporting import converters
    from streamtrain.exporting.check import Check
    from streamtrain.training.saved_models import deployed, stored_model, stored_twin

    for module in _NEEDED.get(format, ()):
        require(module, format, f"--format {format}")
    code = code_of(source)
    code = {
        "custom_objects": code["custom_objects"] | dict(custom_objects or {}),
        "safe_mode": safe_mode and code["safe_mode"],
    }
    model, signature = deployed(folder, stored_model(folder, chosen, **code))
    encoders, real = stored_encoders(folder), real_sequences(folder, signature, dataset, given)
    check = Check(model, with_limits(signature, limited), *real, encoders)
    twin = stored_twin(folder, chosen, **code, loaded=(model, signature))
    if limited or define:
        twin = twin._with_signature(replace(with_limits(twin.signature, limited), define=define))
    Display(quiet, stderr=True).say(f"converting to {format}, and checking the result")
    origin = _origin(folder, checkpoint, chosen.update if chosen else None)
    warn_of_failed_verdict(origin)
    with atomic_folder(target.path, last=DESCRIPTION) as temporary:

        def described(entries: dict[str, Any], weights: str = "float32") -> dict[str, Any]:
            heading = {
                "format_version": version_for(twin.signature),
                "format": format,
                "weights": weights,
            }
            entries = entries | ({"alignment": dict(signature.alignment)} if signature.alignment else {})
            checksums = {"sha256": _digests(temporary), "digest": digest_of(entries)}
            unjudged = origin | {"verdict": None}  # or each load by the check would repeat the warning
            return _store(temporary, heading | entries | {"origin": unjudged} | checksums)

        (temporary / RUNNER).write_text(runner_source(), "utf-8")
        copy_encoder(encoders, temporary)
        if format == "h5":
            description = described(converters.write_h5(twin, temporary, model, signature))
            found = check.of_h5(temporary, description["model"], code)
        else:
            description = described(converters.WRITERS[format](twin, temporary))
            found = check.of_runner(temporary)
        if quantize:  # the float32 model has passed the check, so any further error is from quantization
            description = described(converters.write_litert(twin, temporary, quantize), quantize)
            found = check.of_runner(temporary, exact=False)
        return _store(temporary, description | {"origin": origin, "check": found})


def _check_choices(format: str, quantize: str | None) -> None:
    if format not in FORMATS:
        raise StreamtrainError(f"--format: {unknown('format', str(format), FORMATS)}")
    if quantize is not None and quantize not in QUANTIZATIONS:
        raise StreamtrainError(f"--quantize: {unknown('value', str(quantize), QUANTIZATIONS)}")
    if quantize and format != "litert":
        raise StreamtrainError("--quantize needs --format litert")


def _definitions(run: RunFolder) -> dict[str, str]:
    """The run's `--define` for the policy's inputs, on which all of its sources must agree."""
    define, found = run.settings.define, {}
    labels = run.record.get("sources") or [max((name.rpartition(":")[0] for name in define), default="")]
    for name in (port["name"] for port in run.record["signature"]["inputs"]):
        field = name.removeprefix(GOAL_PREFIX)
        texts = {define.get(f"{label}:{field}", define.get(field)) for label in labels}
        if len(texts) > 1:
            raise StreamtrainError(
                f"--raw-fields: the run's sources define {field} in different ways, so it is not clear which "
                "fields the robot has. Leave the flag out, and make that input on the robot."
            )
        if (text := texts.pop()) and name == field:
            found[name] = text
    if not found:
        warn("--raw-fields changes nothing, since the run's --define makes none of the policy's inputs")
    return found


def _origin(run: RunFolder, checkpoint: str | int | None, update: int | None) -> dict[str, Any]:
    record, verdict = run.record, Verdict.read(run.path)
    update = record["counters"]["update"] if update is None else update
    passed = verdict.passed if verdict and verdict.update == update else None
    return {
        "run": run.path.resolve().name,
        "run_id": record["id"],
        "checkpoint": None if checkpoint is None else str(checkpoint),
        "update": update,
        "verdict": None if passed is None else "passed" if passed else "failed",
        "dataset": record["dataset"],
        "define": run.settings.define,
        "format_options": run.settings.format_options,
        "exported": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions(),
    }


def _digests(folder: Path) -> dict[str, str]:
    return {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path.name not in (RUNNER, DESCRIPTION)
    }


def _store(folder: Path, description: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(description, indent=2)
    (folder / DESCRIPTION).write_text(text + "\n", "utf-8")
    return json.loads(text)
