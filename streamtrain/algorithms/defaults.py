"""Resolves the settings of online training.

Given values win, then those of the resumed or `--init-from` run, then the algorithm's defaults.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from streamtrain import user_code
from streamtrain.algorithms.options import DEFAULT_STEPS, Algorithm, RoundOptions
from streamtrain.data.head_kinds import HEAD_KINDS
from streamtrain.errors import StreamtrainError
from streamtrain.formats.blend import definitions_for
from streamtrain.planning.resume import starting_point
from streamtrain.planning.sources import labelled_paths, with_absolute_paths
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.signature import InputPort, Signature
from streamtrain.settings.definitions import Settings, settings_of
from streamtrain.settings.options import Role, flag
from streamtrain.settings.resolve import resolve
from streamtrain.training.loading import model_source


def resolve_online(
    algorithm: Algorithm, given: Mapping[str, Any], resumed: RunFolder | None, own_model: bool
) -> tuple[Settings, RoundOptions]:
    """The settings and the algorithm's own options. `own_model`: a model was given as a Python object."""
    kind, helper, shared = algorithm.options, algorithm.helper, Settings.pick(given)
    options = resolve(kind, kind.pick(given), kind.pick(resumed.config) if resumed else None).settings
    if reference := getattr(options, helper, None):
        options = kind.from_values(
            options.to_values() | {helper: user_code.absolute_reference(reference, flag(helper))}
        )
    stored = resumed.record["settings"] if resumed else None
    inherited = _inherited(algorithm, shared, own_model) if given.get("init_from") and not resumed else {}
    with_defaults = partial(resolve, Settings, shared, stored, inherited, None)
    defaults = algorithm.defaults | ({} if options.episodes else {"steps": DEFAULT_STEPS})
    resolved = with_defaults(defaults)
    if resolved.settings.memory == "none" and not own_model and not resolved.settings.model:
        resolved = with_defaults(defaults | algorithm.without_memory)
    settings = with_absolute_paths(resolved.settings)
    if settings.patience and settings.patience_on == "loss":
        if resolved.origin["patience_on"] == "given":
            raise StreamtrainError(
                f"{algorithm.name} has no validation loss. Give --patience-on success or return."
            )
        settings = replace(settings, patience_on="return")
    return replace(settings, burn_in=settings.burn_in if settings.window else 0), options


def known_inputs(settings: Settings, resumed: RunFolder | None) -> tuple[InputPort, ...]:
    """The inputs of the resumed or `--init-from` network, which the environment has to supply."""
    run = resumed or (starting_point(settings.init_from)[0] if settings.init_from else None)
    ports = Signature.from_json(run.record["signature"]).inputs if run else ()
    return tuple(port for port in ports if port.text or not port.optional)


def _inherited(algorithm: Algorithm, given: Mapping[str, Any], own_model: bool) -> dict[str, Any]:
    """The settings to take from the `--init-from` run, whose saved network is used unchanged."""
    asked = Settings.from_values(given)
    run, which = starting_point(str(asked.init_from))
    Checkpoints(run).load(which)
    if problem := _why_unusable(run):
        raise StreamtrainError(f"cannot start from {run.path}: {problem}")
    theirs, rules = run.settings, Settings.rules()
    network = [
        name
        for name in settings_of(algorithm.name)
        if rules[name].role is Role.NETWORK and rules[name].inherited
        if name not in ("encoder", "finetune")  # the saved network already contains its encoder
    ]
    changed = [name for name in network if name in given and getattr(asked, name) != getattr(theirs, name)]
    for name in [*changed, *["encoder"] * bool(asked.encoder), *["model"] * own_model]:
        raise StreamtrainError(
            f"--init-from takes the network of {run.path} as it is, so leave out {flag(name)}"
        )
    return {name: getattr(theirs, name) for name in (*network, "observations")} | {
        "model": model_source(run),
        "define": definitions_for(labelled_paths(asked), theirs.define),
    }


def _why_unusable(run: RunFolder) -> str | None:
    """Why online training cannot start from this run; None if it can."""
    settings, outputs = run.settings, run.record["signature"]["outputs"]
    if len(outputs) > 1:
        return f"it has {len(outputs)} outputs, but the action must be a single one. Join them with --define."
    if run.record.get("cameras"):
        return "it was trained on embeddings. Train it with --encoder instead."
    if settings.text_encoder:
        return "it was trained with --text-encoder, which online training does not support"
    if settings.twin != "auto" or Checkpoints(run).own_twin.exists():
        return "it has no derived twin to act with"
    is_one_step = outputs[0].get("decoded") and not HEAD_KINDS[outputs[0]["head"]].noise
    unsupported = ("goal",) if is_one_step else ("chunk", "relative_to", "goal")
    used = [flag(name) for name in unsupported if getattr(settings, name)]
    return (
        f"it was trained with {' and '.join(used)}, which online training does not support" if used else None
    )
