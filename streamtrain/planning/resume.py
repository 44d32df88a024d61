"""What a run inherits from an earlier one, and how the two differ. Free of TensorFlow."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from streamtrain.data.dataset import Dataset
from streamtrain.data.fields import Spec, fields_record
from streamtrain.data.summary import Summary
from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.formats.blend import definitions_for, source_labels, source_of
from streamtrain.planning.plan import Plan
from streamtrain.planning.sources import labelled_paths, with_absolute_paths
from streamtrain.planning.splits import Episodes
from streamtrain.runs.checkpoints import Checkpoint, Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.mirror import Mirror
from streamtrain.runs.progress import Progress
from streamtrain.settings.definitions import Settings, overridden, quick_settings
from streamtrain.settings.options import flag
from streamtrain.storage.tables import read_csv
from streamtrain.training.distributed.group import PLACEMENT, WorkerGroup

# These say how long, where and with what a run goes on; what the data holds is compared by digest.
_FREE = {
    *("epochs", "updates", "steps", "max_time", "init_from", "on_error", "max_skipped"),
    *("episodes_dir", "format", "loader", "model", "twin"),
    *PLACEMENT,
    *("workers", "memory_limit", "load_timeout", "buffer", "cache", "cache_dir"),
    *("checkpoint_every", "checkpoint_interval", "keep_checkpoints", "mirror"),
    *("patience", "execute", "ensemble", "videos", "frame_skip", "rollout_every", "rollout_at"),
}
_NETWORK = (
    *("inputs", "outputs", "goal", "memory", "units", "layers", "dense", "history", "dropout", "normalize"),
    *("ids", "id_size", "image_size", "encoder", "finetune", "shift", "crop", "jitter"),
    *("chunk", "relative_to", "components", "flow_steps", "flow_units", "flow_blocks"),
)


def check_resume_flags(resume: bool, allow_changes: bool, run_dir: object) -> None:
    if (resume or allow_changes) and not (resume and run_dir):
        raise StreamtrainError("--resume needs --run-dir" if resume else "--allow-changes needs --resume")


def restore_from_mirror(path: str | os.PathLike[str] | None, mirror: str | None) -> None:
    """Bring back the run at `path`, if it is lost or behind."""
    if path is not None:
        run = RunFolder(path)
        Mirror(run, mirror or (RunFolder.open(path).settings.mirror if run.has_run else None)).restore()


def run_to_resume(path: str | os.PathLike[str] | None, command: str) -> RunFolder | None:
    """None if there is no run at `path` yet."""
    if path is None or not RunFolder(path).has_run:
        return None
    if (run := RunFolder.open(path)).command != command:
        raise StreamtrainError(
            f"{run.path} is a run of `streamtrain {run.command}`, which alone can resume it. "
            f"To start from its weights, give another --run-dir and --init-from {run.path}"
        )
    return run


def check_folders(run: RunFolder, settings: Settings, resume: bool, writes: bool = True) -> None:
    """Read the record of a run that goes on. If this process `writes`, refuse places that it may not use."""
    if resume and run.has_run:
        run.record = RunFolder.open(run.path).record
    elif writes:
        run.check_unused()
        run.record = {}
    if writes:
        Mirror(run, settings.mirror).check()


def settled(
    given: Mapping[str, Any], resumable: str | os.PathLike[str] | None, group: WorkerGroup
) -> Settings:
    """The given settings of `fit`, over those of the run that it resumes or takes its first weights from."""
    given = {name: value for name, value in given.items() if value is not None}
    settings = Settings.from_values(
        {name: given.get(name) for name in ("mirror", "init_from", "episodes_dir")}
    )
    if group.is_chief:
        restore_from_mirror(resumable, settings.mirror)
    group.all_gather()
    base = {}
    if resumed := run_to_resume(resumable, "fit"):
        base = without_placement(resumed.record["settings"])
    elif settings.init_from:
        base = _inherited_network(settings.init_from)
        base["define"] = definitions_for(labelled_paths(settings), base["define"])
    return with_absolute_paths(quick_settings(Settings.from_values(overridden(base, given))))


def without_placement(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in PLACEMENT}


def shared_facts(plan: Plan, start: Checkpoint | None) -> dict[str, Any]:
    """What all workers of a run must agree on, by what to call it."""
    settings = plan.settings.to_values()
    lengths = ("epochs", "updates", "steps")
    return {
        "the update that it resumes at": start and start.update,
        **{flag(name): value for name, value in settings.items() if name not in _FREE or name in lengths},
        "the fingerprint of its episodes": plan.dataset_record()["fingerprint"],
    }


def starting_point(reference: str) -> tuple[RunFolder, str]:
    """The run and the checkpoint that `RUN[:CHECKPOINT]` names."""
    path, _, which = reference.rpartition(":")
    if not path or Path(reference).expanduser().exists():
        path, which = reference, "last"
    return RunFolder.open(path), which


def _inherited_network(reference: str) -> dict[str, Any]:
    """The settings that shape the network of the run whose weights a new one starts from."""
    settings = starting_point(reference)[0].settings.to_values()
    return {
        name: settings[name]
        for name in (*_NETWORK, "model", "twin", "define", "goal_frame", "execute", "ensemble")
    }


def initial_weights(reference: str) -> Checkpoint:
    run, which = starting_point(reference)
    return Checkpoints(run).load(which)


def resume_point(run: RunFolder) -> Checkpoint | None:
    """None only if nothing has been trained yet: starting again would overwrite the results."""
    if Checkpoints(run).updates():
        return Checkpoints(run).load()
    if made := run.record["counters"]["update"]:
        raise StreamtrainError(
            f"{run.path} is {run.record['status']}, at update {made}, but its checkpoints are gone, "
            "so it cannot train on. Choose another --run-dir."
        )
    return None


def skipped_in_training(run: RunFolder, start: Checkpoint | None) -> dict[str, Summary]:
    """Episodes that went bad in mid-run, as they were. They keep their places, so no batch moves."""
    skipped = {key for keys in start.state["skipped"].values() for key in keys} if start else set()
    rows = [row for row in read_csv(run / "episodes.csv") if row["episode"] in skipped and row["digest"]]
    return {row["episode"]: Summary(int(row["steps"]), row["digest"], {}) for row in rows}


def keep_sides(episodes: Episodes, dataset: Dataset, run: RunFolder, settings: Settings) -> Episodes:
    """A random split changes when episodes are added or removed. None may cross it in mid-run."""
    before = run.settings
    if not episodes.random or (before.val_fraction, before.seed) != (settings.val_fraction, settings.seed):
        return episodes
    sides = {row["episode"]: row["split"] for row in read_csv(run / "episodes.csv")}
    now = dict.fromkeys(episodes.train.episode_keys, "train") | dict.fromkeys(
        episodes.validation.episode_keys, "val"
    )
    order = (dataset.select(settings.select) if settings.select else dataset).episode_keys
    if labels := source_labels(dataset.loader):
        order.sort(key=lambda key: labels.index(source_of(key)))
    train, validation = (
        dataset.select(key for key in order if key in now and sides.get(key, now[key]) == side)
        for side in ("train", "val")
    )
    return replace(episodes, train=train, validation=validation) if train else episodes


def check_unchanged(run: RunFolder, plan: Plan, allow_changes: bool) -> None:
    before, now = run.settings.to_values(), plan.settings.to_values()
    check_changes(
        run, before, now, plan.train.reader.source_spec, _data_differences(run, plan), allow_changes
    )


def check_changes(
    run: RunFolder,
    before: Mapping[str, Any],
    now: Mapping[str, Any],
    spec: Spec,
    in_the_data: Sequence[str],
    allow_changes: bool,
    free: Collection[str] = (),
) -> None:
    """Refuse to go on with other settings or other data, unless that is what the user wants."""
    changed = {
        name: f"{flag(name)} was {_shown(before[name])}, now {_shown(now[name])}"
        for name in now
        if before[name] != now[name]
    }
    fixed = [changed[name] for name in (*_NETWORK, "optimizer") if name in changed]
    fixed += [changed["ema"]] if bool(before.get("ema")) != bool(now.get("ema")) else []
    fields = fields_record(spec)
    fixed += [
        (
            f"field {name!r} was {field['dtype']}{field['shape']}, "
            f"now {fields[name]['dtype']}{fields[name]['shape']}"
        )
        for name, field in run.record["fields"].items()
        if fields.get(name, field) != field
    ]
    if fixed:
        raise StreamtrainError(
            f"the network of {run.path} cannot change in mid-run: {'; '.join(fixed)}. Start a new run; "
            "--init-from takes over the weights if they still fit."
        )
    differences = [text for name, text in changed.items() if name not in {*_FREE, *free}] + [*in_the_data]
    report = "".join(f"\n  {text}" for text in differences)
    if differences and not allow_changes:
        raise StreamtrainError(
            f"this is not the run that {run.path} holds:{report}\nTo go on all the same, add --allow-changes."
        )
    if differences:
        warn(f"going on with changes:{report}")


def is_finished(run: RunFolder, last: Progress, settings: Settings) -> bool:
    """Whether nothing is left to do: no update to make, and no file to write."""
    whole = run.record["status"] == "finished" and run.record["counters"]["update"] == last.update
    return whole and last.is_over(settings)


def _shown(value: Any) -> str:
    if isinstance(value, Mapping):
        value = [f"{name}={item}" for name, item in value.items()]
    if value in (None, []):
        return "unset"
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def _data_differences(run: RunFolder, plan: Plan) -> list[str]:
    if run.record["dataset"]["fingerprint"] == plan.dataset_record()["fingerprint"]:
        return []
    before = {
        row["episode"]: (row["split"], row["digest"])
        for row in read_csv(run / "episodes.csv")
        if row["digest"]
    }
    now = {
        key: (split.name, digest)
        for split in plan.splits
        for key, digest in zip(split.scan.keys, split.scan.digests, strict=True)
    }
    kept = [key for key in now if key in before]
    kinds = {
        "added": [key for key in now if key not in before],
        "removed or now unusable": [key for key in before if key not in now],
        "rewritten": [key for key in kept if before[key][1] != now[key][1]],
        "moved to the other split": [key for key in kept if before[key][0] != now[key][0]],
    }
    found = [f"{len(keys)} episode(s) {kind}: {listing(keys, 5)}" for kind, keys in kinds.items() if keys]
    return found or ["the episodes are listed in another order"]
