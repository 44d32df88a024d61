"""Splits the episodes into training and validation."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from streamtrain.data.dataset import Dataset
from streamtrain.data.defaults import VALIDATION_NAMES
from streamtrain.data.examples import ExampleReader
from streamtrain.data.reader import Reader
from streamtrain.data.shrinking import Shrinker
from streamtrain.errors import StreamtrainError, listing, unknown
from streamtrain.formats.blend import source_labels, source_of
from streamtrain.planning.exclusions import without
from streamtrain.planning.texts import Tasks
from streamtrain.settings.definitions import QUICK_EPISODES, Settings
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.sampler import DatasetWeight, Sampler
from streamtrain.stream.scan import DatasetScan

_DEFAULT_VAL_FRACTION = 0.1
_MOST_FOR_TASKS = 1 / 3  # of the episodes, that validation may grow to so that it has each task
_MOST_BALANCED = 2000  # tasks


@dataclass(frozen=True)
class Episodes:
    train: Dataset
    validation: Dataset
    how: str  # the split was made, in words
    random: bool = False


def choose_episodes(
    dataset: Dataset,
    validation: Dataset | None,
    settings: Settings,
    left_out: Collection[str] = (),
    tasks_of: Callable[[Dataset], Tasks] = lambda dataset: {},
) -> Episodes:
    dataset = without(dataset.select(settings.select) if settings.select else dataset, left_out)
    parts = _by_source(dataset)
    each = {
        label: _split(part, settings, tasks_of)
        if validation is None
        else Episodes(_limited(part, settings), validation, "as given")
        for label, part in parts.items()
    }
    for label, episodes in each.items():
        if not episodes.train:
            raise StreamtrainError(
                f"no episode is left to train on{f' in {label}' * bool(label)} ({episodes.how})"
            )
    episodes = next(iter(each.values()))
    if len(each) > 1:
        train = dataset.select(key for part in each.values() for key in part.train.episode_keys)
        validation = validation or dataset.select(
            key for part in each.values() for key in part.validation.episode_keys
        )
        how = ", ".join(dict.fromkeys(part.how for part in each.values())) + ", in each source"
        episodes = Episodes(train, validation, how, any(part.random for part in each.values()))
    if settings.quick and len(episodes.validation) > QUICK_EPISODES:
        episodes = replace(
            episodes, validation=episodes.validation.sample(QUICK_EPISODES, settings.splitting_seed)
        )
    if episodes.train.loader is episodes.validation.loader and (
        shared := sorted(set(episodes.train.episode_keys) & set(episodes.validation.episode_keys))
    ):
        raise StreamtrainError(
            f"{len(shared)} episode(s) are in both the training and the validation split ({episodes.how}): "
            f"{listing(shared, 5)}. Fix the splits, or draw new ones with --val-fraction."
        )
    return episodes


def with_sides(
    episodes: Episodes, dataset: Dataset, settings: Settings, sides: Mapping[str, str]
) -> Episodes:
    """Move the episodes in `sides` to `train` or `val`. All keep the order of `dataset`."""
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


def _by_source(dataset: Dataset) -> dict[str, Dataset]:
    keys = dataset.episode_keys
    parts = {
        label: dataset.select(key for key in keys if source_of(key) == label)
        for label in source_labels(dataset.loader)
    }
    return {label: part for label, part in parts.items() if part} or {"": dataset}


def _limited(dataset: Dataset, settings: Settings) -> Dataset:
    if settings.quick and dataset:
        return dataset.sample(min(len(dataset), QUICK_EPISODES), settings.splitting_seed)
    if settings.max_episodes is None:
        return dataset
    if settings.max_episodes > len(dataset):
        raise StreamtrainError(
            f"--max-episodes is {settings.max_episodes}, but only {len(dataset)} are available"
        )
    return dataset.sample(settings.max_episodes, settings.splitting_seed)


def _named(dataset: Dataset, name: str | None, flag: str) -> Dataset | None:
    if name is not None and name not in dataset.splits:
        raise StreamtrainError(f"{flag}: {unknown('split', name, dataset.splits)}")
    return None if name is None else dataset.splits[name]


def _split(dataset: Dataset, settings: Settings, tasks_of: Callable[[Dataset], Tasks]) -> Episodes:
    """Split by the given split names, or else by the dataset's own, or else at random."""
    train_name, val_name = settings.train_split, settings.val_split
    if settings.val_fraction is None and not settings.select:
        if train_name is None and val_name is None and dataset.splits.get("train"):
            train_name = "train"
        if train_name is not None and val_name is None and train_name.endswith("train"):
            names = (train_name.removesuffix("train") + name for name in VALIDATION_NAMES)
            val_name = next((name for name in names if dataset.splits.get(name)), None)
    train, validation = _named(dataset, train_name, "--train-split"), _named(dataset, val_name, "--val-split")
    if validation is not None:
        if train is None:
            kept_out = set(validation.episode_keys)
            train = dataset.select(key for key in dataset.episode_keys if key not in kept_out)
        return Episodes(
            _limited(train, settings),
            validation,
            f"the data's splits {train_name or '(rest)'} and {val_name}",
        )
    fraction = _DEFAULT_VAL_FRACTION if settings.val_fraction is None else settings.val_fraction
    dataset = _limited(dataset if train is None else train, settings)
    parts = dataset.split(1 - fraction, settings.splitting_seed)
    how = f"--val-fraction {fraction:g}" + (f" of the data's split {train_name}" if train_name else "")
    if parts[1] and len(set((tasks := tasks_of(dataset)).values())) > 1:
        held_out = _held_out_by_task(dataset.episode_keys, tasks, len(parts[1]), settings.splitting_seed)
        parts = (
            without(dataset, held_out),
            dataset.select(it for it in dataset.episode_keys if it in held_out),
        )
        how += ", from each task"
    return Episodes(*parts, how, random=True)


def _held_out_by_task(keys: list[str], tasks: Tasks, count: int, seed: int) -> set[str]:
    """About `count` keys: first one of each task, then in proportion. A task's last one is kept to train on.

    Tasks with a single episode are one group, from which validation takes only its share.
    """
    sizes, groups = Counter(tasks.values()), dict[str | None, list[str]]()
    for key in map(keys.__getitem__, np.random.default_rng(seed).permutation(len(keys)).tolist()):
        groups.setdefault(tasks[key] if sizes[tasks.get(key, "")] > 1 else None, []).append(key)
    ranks = {
        key: (0.0 if task and not place else (place + 1) / len(own), -len(own))
        for task, own in groups.items()
        for place, key in enumerate(own)
    }
    count = max(count, min(len(groups.keys() - {None}), int(_MOST_FOR_TASKS * len(keys))))
    return set(sorted(ranks, key=ranks.__getitem__)[:count])


@dataclass(frozen=True)
class Split:
    """The training or the validation episodes, after the scan."""

    name: str
    reader: ExampleReader
    error_policy: ErrorPolicy
    asked: list[str]  # all keys, including those of unusable episodes
    scan: DatasetScan
    shrinker: Shrinker = Reader.shrinker  # of the cameras that the model may let the loaders shrink
    tasks: Tasks = field(default_factory=dict)

    def shrinking(self, names: Collection[str]) -> "Split":
        """A copy whose reader gives those of the named cameras shrunk."""
        return replace(self, reader=self.reader.with_shrinker(self.shrinker.only(names)))

    def sampler(self, settings: Settings, shuffle: bool, rank: int = 0, ranks: int = 1) -> Sampler:
        """The sampler for worker `rank` of `ranks`. Without `shuffle` it gives each step exactly once."""
        assert settings.batch_size is not None
        return Sampler(
            self.scan.keys,
            settings.batch_size,
            seed=settings.seed,
            shuffle=shuffle,
            window=settings.window,
            lengths=self.scan.lengths,
            by_length=settings.by_length,
            stride=settings.stride if shuffle else None,
            pad=settings.pad or not shuffle,
            lead=settings.lead,
            rank=rank,
            ranks=ranks,
            shares=self._shares(settings) if shuffle and settings.is_weighted else (),
        )

    def _shares(self, settings: Settings) -> list[DatasetWeight]:
        """With both `--mix` and `--balance-tasks`, the tasks of a source share its weight equally."""
        groups: dict[tuple[str, str], list[int]] = {}
        for place, key in enumerate(self.scan.keys):
            source = source_of(key) if len(settings.mix) > 1 else ""
            groups.setdefault((source, self.tasks.get(key, "") * settings.balance_tasks), []).append(place)
        if len(groups) > _MOST_BALANCED:
            raise StreamtrainError(
                f"--balance-tasks takes at most {_MOST_BALANCED:,} tasks, not {len(groups):,}"
            )
        counts = Counter(source for source, _ in groups)
        return [
            DatasetWeight(places, settings.mix.get(source, 1.0) / counts[source])
            for (source, _), places in groups.items()
        ]
