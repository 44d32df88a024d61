"""What a resumed or `--init-from` run takes from the earlier run, and the check that it is the same run."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from streamtrain.data.dataset import Dataset
from streamtrain.data.fields import Spec, fields_record
from streamtrain.data.summary import Summary
from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.planning.plan import Plan
from streamtrain.planning.splits import Episodes, with_sides
from streamtrain.runs.checkpoints import Checkpoint, Checkpoints
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.progress import Progress
from streamtrain.settings.definitions import Settings
from streamtrain.settings.options import Options, Role, flag
from streamtrain.settings.resolve import resolve
from streamtrain.storage.tables import read_csv


def shared_facts(plan: Plan, start: Checkpoint | None) -> dict[str, Any]:
    """The values that all workers of a run must agree on, keyed by their names in an error message."""
    names = {*Settings.names(Role.NETWORK, Role.RESULT), "epochs", "updates", "steps"}
    return {
        "the update that it resumes at": start and start.update,
        **{flag(name): value for name, value in plan.settings.to_values().items() if name in names},
        "the fingerprint of its episodes": plan.dataset_record()["fingerprint"],
    }


def starting_point(reference: str) -> tuple[RunFolder, str]:
    """The run and the checkpoint that `RUN[:CHECKPOINT]` names."""
    path, _, which = reference.rpartition(":")
    if not path or Path(reference).expanduser().exists():
        path, which = reference, "last"
    return RunFolder.open(path), which


def initial_weights(reference: str) -> Checkpoint:
    run, which = starting_point(reference)
    return Checkpoints(run).load(which)


def skipped_in_training(run: RunFolder, start: Checkpoint | None) -> dict[str, Summary]:
    """Summaries of the episodes that became unusable during training. They stay listed, so no batch moves."""
    skipped = {key for keys in start.state["skipped"].values() for key in keys} if start else set()
    rows = [row for row in read_csv(run / "episodes.csv") if row["episode"] in skipped and row["digest"]]
    return {row["episode"]: Summary(int(row["steps"]), row["digest"], {}) for row in rows}


def keep_split(episodes: Episodes, dataset: Dataset, run: RunFolder, settings: Settings) -> Episodes:
    """Keep each known episode in the split that it had, since adding episodes changes a random split."""
    before = run.settings
    drawn = [(it.val_fraction, it.splitting_seed) for it in (before, settings)]
    if not episodes.random or drawn[0] != drawn[1]:
        return episodes
    sides = {row["episode"]: row["split"] for row in read_csv(run / "episodes.csv")}
    return with_sides(episodes, dataset, settings, sides)


def check_changes(
    run: RunFolder, chosen: Sequence[Options], spec: Spec, in_the_data: Sequence[str], allow_changes: bool
) -> None:
    """Reject a resume with other settings or other data, as far as each setting's `Role` says so.

    Args:
        chosen: the settings to resume with, and for online training the algorithm's options.
        in_the_data: a sentence for each way in which the episodes differ.
    """
    values = run.record["settings"] | run.config
    stored = [resolve(type(options), {}, options.pick(values)).settings for options in chosen]
    before, now = (ChainMap(*(options.to_values() for options in side)) for side in (stored, chosen))
    rules = ChainMap(*(options.rules() for options in chosen))
    changed = {
        name: f"{flag(name)} was {_shown(before[name])}, now {_shown(now[name])}"
        for name in now
        if before[name] != now[name]
    }
    roles = {name: rules[name].role for name in changed}
    if "optimizer" in changed and Path(before["optimizer"]).name == Path(now["optimizer"]).name:
        roles["optimizer"] = Role.RESULT  # its file has moved
    fixed = [text for name, text in changed.items() if roles[name] is Role.NETWORK]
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
            f"the network of {run.path} cannot change on resume: {'; '.join(fixed)}. Start a new run; "
            "--init-from takes over the weights if they still fit."
        )
    differences = [text for name, text in changed.items() if roles[name] is Role.RESULT] + [*in_the_data]
    report = "".join(f"\n  {text}" for text in differences)
    if differences and not allow_changes:
        raise StreamtrainError(
            f"the settings or data differ from those of {run.path}:{report}\n"
            "To resume anyway, add --allow-changes."
        )
    if differences:
        warn(f"resuming with changes:{report}")


def is_finished(run: RunFolder, last: Progress, settings: Settings) -> bool:
    """Whether a resumed run has no update left to make and no file left to write."""
    complete = run.record["status"] == "finished" and run.record["counters"]["update"] == last.update
    return complete and last.is_over(settings)


def _shown(value: Any) -> str:
    if isinstance(value, Mapping):
        value = [f"{name}={item}" for name, item in value.items()]
    if value in (None, []):
        return "unset"
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def data_differences(run: RunFolder, plan: Plan) -> list[str]:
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
