"""Which fields and which episodes a run uses. Quick, and free of TensorFlow."""

from collections import Counter
from dataclasses import dataclass

from streamtrain.data.dataset import Dataset, unreadable_fields
from streamtrain.data.defaults import role
from streamtrain.data.fields import Output, Spec, check_numeric
from streamtrain.data.loader import EpisodeLoader
from streamtrain.data.reader import ExampleReader
from streamtrain.errors import StreamtrainError, listing, unknown, warn
from streamtrain.runs.settings import Settings

_USUAL_VAL_FRACTION = 0.1
_HELD_OUT_NAMES = ("valid", "val", "validation", "test")


@dataclass(frozen=True)
class Fields:
    inputs: tuple[str, ...]
    outputs: tuple[Output, ...]
    history: int
    notes: tuple[str, ...]
    no_loss: str | None

    def reader(self, loader: EpisodeLoader, spec: Spec) -> ExampleReader:
        return ExampleReader(loader, spec, self.inputs, self.outputs, self.no_loss)

    def left_out(self, spec: Spec) -> list[str]:
        used = {self.no_loss, *self.inputs, *(output.field for output in self.outputs)}
        return [name for name in spec if name not in used]


@dataclass(frozen=True)
class Episodes:
    train: Dataset
    held_out: Dataset
    how: str  # they were told apart
    random: bool = False


def check_named_fields(dataset: Dataset, settings: Settings) -> None:
    for name, error in unreadable_fields(dataset).items():
        if name in settings.inputs or name in settings.outputs:
            raise error
    check_numeric(settings.inputs, dataset.spec)
    for text in settings.outputs:
        Output.parse(text, dataset.spec)


def choose_fields(dataset: Dataset, settings: Settings) -> Fields:
    spec = dataset.spec
    defaults = dataset.loader.default_fields(spec)
    notes = "".join(f" {note}" for note in defaults.notes)
    outputs = tuple(Output.parse(text, spec) for text in settings.outputs or defaults.outputs)
    if not outputs:
        raise StreamtrainError(
            "no field looks like an action. Say what to predict with --outputs, as FIELD or for the next "
            f"step's value FIELD@1. The fields: {listing(spec, 30)}.{notes}"
        )
    for name, count in Counter(output.name for output in outputs).items():
        if count > 1:
            raise StreamtrainError(f"two outputs are called {name!r}. Name them apart, as NAME=FIELD.")
    for name in settings.loss_weights.keys() - {output.name for output in outputs}:
        raise StreamtrainError(
            f"--loss-weights: {unknown('output', name, (output.name for output in outputs))}"
        )
    if all(settings.loss_weights.get(output.name) == 0 for output in outputs):
        raise StreamtrainError("--loss-weights leaves nothing to learn: every weight is 0")
    labels = {output.field for output in outputs if output.shift <= 0}
    inputs = tuple(dict.fromkeys(settings.inputs or (name for name in defaults.inputs if name not in labels)))
    if not inputs:
        raise StreamtrainError(
            f"no field looks like an observation. Choose --inputs from: {listing(spec, 30)}.{notes}"
        )
    check_numeric(inputs, spec)
    return Fields(inputs, outputs, settings.history or defaults.history, defaults.notes, defaults.no_loss)


def warn_of_leaks(fields: Fields) -> None:
    for name in fields.inputs:
        if any(output.field == name and output.shift <= 0 for output in fields.outputs):
            warn(f"input {name!r} is also a label, so the model can learn to copy it")
        elif role(name) in ("future", "reward", "flag"):
            warn(
                f"input {name!r} seems to be known only after the action, so a deployed policy would lack it"
            )


def choose_episodes(dataset: Dataset, validation: Dataset | None, settings: Settings) -> Episodes:
    if settings.select:
        dataset = dataset.select(settings.select)
    if validation is not None:
        episodes = Episodes(_limited(dataset, settings), validation, "as given")
    else:
        episodes = _split(dataset, settings)
    if not episodes.train:
        raise StreamtrainError(f"no episode is left to train on ({episodes.how})")
    if episodes.train.loader is episodes.held_out.loader and (
        shared := sorted(set(episodes.train.episode_keys) & set(episodes.held_out.episode_keys))
    ):
        raise StreamtrainError(
            f"{len(shared)} episode(s) are both trained on and held out ({episodes.how}): "
            f"{listing(shared, 5)}. "
            "Mend the splits, or draw new ones with --val-fraction."
        )
    return episodes


def _limited(dataset: Dataset, settings: Settings) -> Dataset:
    if settings.max_episodes is None:
        return dataset
    if settings.max_episodes > len(dataset):
        raise StreamtrainError(
            f"--max-episodes is {settings.max_episodes}, but only {len(dataset)} are available"
        )
    return dataset.sample(settings.max_episodes, settings.seed)


def _named(dataset: Dataset, name: str | None, flag: str) -> Dataset | None:
    if name is not None and name not in dataset.splits:
        raise StreamtrainError(f"{flag}: {unknown('split', name, dataset.splits)}")
    return None if name is None else dataset.splits[name]


def _split(dataset: Dataset, settings: Settings) -> Episodes:
    """By the names given, else by the names in the data, else at random."""
    train_name, val_name = settings.train_split, settings.val_split
    if settings.val_fraction is None and not settings.select:
        if train_name is None and val_name is None and dataset.splits.get("train"):
            train_name = "train"
        if train_name is not None and val_name is None and train_name.endswith("train"):
            names = (train_name.removesuffix("train") + name for name in _HELD_OUT_NAMES)
            val_name = next((name for name in names if dataset.splits.get(name)), None)
    train, held_out = _named(dataset, train_name, "--train-split"), _named(dataset, val_name, "--val-split")
    if held_out is not None:
        if train is None:
            kept_out = set(held_out.episode_keys)
            train = dataset.select(key for key in dataset.episode_keys if key not in kept_out)
        return Episodes(
            _limited(train, settings), held_out, f"the data's splits {train_name or '(rest)'} and {val_name}"
        )
    fraction = _USUAL_VAL_FRACTION if settings.val_fraction is None else settings.val_fraction
    parts = _limited(dataset if train is None else train, settings).split(1 - fraction, settings.seed)
    how = f"--val-fraction {fraction:g}" + (f" of the data's split {train_name}" if train_name else "")
    return Episodes(*parts, how, random=True)
