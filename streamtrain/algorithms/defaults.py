"""The settings of a run that acts: those given, over a resumed run's or a clone's, over the usual ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from streamtrain import user_code
from streamtrain.algorithms.options import DEFAULT_STEPS, NETWORK, Algorithm, RoundOptions
from streamtrain.errors import StreamtrainError
from streamtrain.formats.blend import definitions_for
from streamtrain.planning.resume import starting_point, without_placement
from streamtrain.planning.sources import labelled_paths, with_absolute_paths
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.runtime.signature import InputPort, Signature
from streamtrain.settings.definitions import Settings
from streamtrain.settings.options import flag
from streamtrain.training.loading import model_source


def settle(
    algorithm: Algorithm, given: Mapping[str, Any], resumed: RunFolder | None, own_model: bool
) -> tuple[Settings, RoundOptions]:
    if resumed:
        base = without_placement(resumed.record["algorithm"]["config"])
    else:
        base = _of_the_clone(given, own_model) if given.get("init_from") else {}
    values = {name: value for name, value in (base | dict(given)).items() if value is not None}
    memory = Settings.from_values({"memory": values.get("memory", algorithm.defaults["memory"])}).memory
    forgets = memory == "none" and not own_model and "model" not in values
    values = algorithm.defaults | (algorithm.without_memory if forgets else {}) | values
    if "steps" not in values and "episodes" not in values:
        values["steps"] = DEFAULT_STEPS
    if "patience" in values and "patience_on" not in given and values.get("patience_on", "loss") == "loss":
        values["patience_on"] = "return"
    if algorithm.helper in values:
        values[algorithm.helper] = user_code.resolved(values[algorithm.helper], flag(algorithm.helper))
    settings = with_absolute_paths(Settings.picked_from(values))
    if settings.patience and settings.patience_on == "loss":
        raise StreamtrainError(
            f"{algorithm.name} holds out no episodes. Give --patience-on success or return."
        )
    burn_in = settings.burn_in if settings.window else 0
    return replace(settings, burn_in=burn_in), algorithm.options.picked_from(values)


def config_of(algorithm: Algorithm, settings: Settings, options: RoundOptions) -> dict[str, Any]:
    values = settings.to_values()
    return options.to_values() | {name: values[name] for name in algorithm.settings}


def known_inputs(settings: Settings, resumed: RunFolder | None) -> tuple[InputPort, ...]:
    """Those of a network that exists already, which the environment has to supply."""
    run = resumed or (starting_point(settings.init_from)[0] if settings.init_from else None)
    ports = Signature.from_json(run.record["signature"]).inputs if run else ()
    return tuple(port for port in ports if not port.optional)


def _of_the_clone(given: Mapping[str, Any], own_model: bool) -> dict[str, Any]:
    asked = Settings.picked_from(given)
    run, which = starting_point(str(asked.init_from))
    Checkpoints(run).load(which)
    if problem := _unfit(run):
        raise StreamtrainError(f"cannot start from {run.path}: {problem}")
    theirs = run.settings
    others = [name for name in NETWORK if name in given and getattr(asked, name) != getattr(theirs, name)]
    for name in [*others, *["encoder"] * bool(asked.encoder), *["model"] * own_model]:
        raise StreamtrainError(
            f"--init-from takes the network of {run.path} as it is, so leave out {flag(name)}"
        )
    return {name: getattr(theirs, name) for name in (*NETWORK, "observations")} | {
        "model": model_source(run),
        "define": definitions_for(labelled_paths(asked), theirs.define),
    }


def _unfit(run: RunFolder) -> str | None:
    settings, outputs = run.settings, run.record["signature"]["outputs"]
    if len(outputs) > 1:
        return f"it has {len(outputs)} outputs, and an action is needed as one. Join them with --define."
    if run.record.get("cameras"):
        return "it was trained on embeddings. Train it with --encoder instead."
    if settings.twin != "auto" or Checkpoints(run).own_twin.exists():
        return "it has no derived twin to act with"
    used = [flag(name) for name in ("chunk", "relative_to", "goal") if getattr(settings, name)]
    return (
        f"it was trained with {' and '.join(used)}, which learning by acting does not take" if used else None
    )
