"""Opens the datasets that the settings name."""

import copy
import inspect
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from streamtrain import user_code
from streamtrain.data.dataset import Dataset
from streamtrain.data.health.sources import Rate, are_alike
from streamtrain.data.loader import EpisodeLoader, inner_loaders, is_built_in
from streamtrain.data.metadata import is_same_rate, metadata_of, with_rate
from streamtrain.envs.factory import is_reference
from streamtrain.errors import StreamtrainError, listing, unknown, warn
from streamtrain.formats.blend import Blend, blended, definitions_for
from streamtrain.formats.common.column_order import Names
from streamtrain.formats.detection import open_loader
from streamtrain.runs.folder import REPLAY, RunFolder
from streamtrain.runs.record import RunRecord
from streamtrain.settings.definitions import MODEL_SUFFIXES, Settings
from streamtrain.settings.options import literal
from streamtrain.settings.own_objects import is_code, name_and_source
from streamtrain.settings.resolve import resolve
from streamtrain.storage.faults import retried
from streamtrain.storage.files import exists
from streamtrain.storage.remote import checked_url, is_url
from streamtrain.storage.tables import read_csv
from streamtrain.stream.pool import Pool
from streamtrain.stream.scan import find_spec

NO_TWIN, DERIVED_TWIN = "none", "auto"

_LABEL = re.compile(r"[\w.-]+")
_TEXT_TYPE = re.compile(r"(^|'|\| |Optional\[|Union\[)str\b")  # and not list[str]


def with_absolute_paths(settings: Settings) -> Settings:
    """Make all paths absolute, so that the saved settings mean the same from any folder."""
    own_twin = settings.twin not in (NO_TWIN, DERIVED_TWIN)
    return replace(
        settings,
        episodes_dir=tuple(
            f"{label}{'=' * bool(label)}{_absolute(path)}"
            for label, path in map(_label_and_path, filter(None, settings.episodes_dir))
        ),
        encoder=_absolute(settings.encoder) if _is_local(settings.encoder) else settings.encoder,
        text_encoder=_absolute(settings.text_encoder)
        if _is_local(settings.text_encoder)
        else settings.text_encoder,
        goals=_absolute(settings.goals),
        env=tuple(
            user_code.absolute_reference(name, "--env") if is_reference(name) else name
            for name in settings.env
        ),
        cache_dir=_absolute(settings.cache_dir),
        mirror=_absolute(settings.mirror),
        init_from=_absolute(settings.init_from),
        loader=settings.loader and user_code.absolute_reference(settings.loader, "--loader"),
        model=settings.model and user_code.absolute_reference(settings.model, "--model"),
        twin=user_code.absolute_reference(settings.twin, "--twin") if own_twin else settings.twin,
        loss=tuple(_with_absolute_code(entry, "--loss") for entry in settings.loss),
        metrics=tuple(_with_absolute_code(entry, "--metrics") for entry in settings.metrics),
        optimizer=_with_absolute_code(settings.optimizer, "--optimizer"),
    )


def _with_absolute_code(entry: str, flag: str) -> str:
    name, source = name_and_source(entry)
    source = user_code.absolute_reference(source, flag) if is_code(source) else source
    return f"{name}{'=' * bool(name)}{source}"


def _absolute(path: str | None) -> str | None:
    return path and (checked_url(path) if is_url(path) else str(Path(path).expanduser().absolute()))


def _is_local(encoder: str | None) -> bool:
    return bool(encoder) and (
        os.path.exists(os.path.expanduser(str(encoder))) or str(encoder).endswith(MODEL_SUFFIXES)
    )


def _label_and_path(text: str) -> tuple[str, str]:
    """Split `LABEL=PATH`, unless the whole text is an existing path."""
    label, _, path = text.partition("=")
    labelled = path and _LABEL.fullmatch(label) and not Path(text).exists()
    return (label, path) if labelled else ("", text)


def labelled_paths(settings: Settings) -> dict[str, str]:
    """The paths of `episodes_dir` by label. A path without a label is labelled by its folder or file name."""
    paths: dict[str, str] = {}
    for label, path in map(_label_and_path, filter(None, settings.episodes_dir)):
        name = Path(path).stem if Path(path).is_file() else Path(path).absolute().name
        label = label or re.sub(r"[^\w.-]+", "_", name) or "source"
        if label in paths:
            raise StreamtrainError(
                f"two sources are called {label!r}. Give each a label, as --episodes-dir LABEL={path}"
            )
        paths[label] = path
    return paths


def with_column_indices(settings: Settings, dataset: Dataset) -> Settings:
    """Store `--define` with indices in place of column names, which an environment does not have."""
    if settings.define and isinstance(dataset.loader, Blend):
        return replace(settings, define=dataset.loader.define)
    return settings


def source_name(settings: Settings) -> str:
    return "-".join(labelled_paths(settings))


def open_source(
    settings: Settings, given: object = None, known: Sequence[str] = (), names: Names | None = None
) -> Dataset:
    """Open as one dataset the sources that the settings name, or those `given` in Python.

    `known` and `names` are the source labels and the column order of an earlier run.
    """
    if given is None:
        if not any(settings.episodes_dir) and not settings.loader:
            raise StreamtrainError(
                "say where the episodes are, with --episodes-dir PATH or --loader FILE.py:CLASS"
            )
        given = labelled_paths(settings) or {"source": None}
    sources = dict(given) if isinstance(given, Mapping) else {"source": given}
    for label in sources:
        if not _LABEL.fullmatch(str(label)):
            raise StreamtrainError(
                f"a source's label may contain only letters, digits, _, - and ., not {label!r}"
            )
    if not sources:
        raise StreamtrainError("no source of episodes is given")
    _check_mix(settings.mix, list(sources))
    datasets = {label: _opened(source, settings) for label, source in sources.items()}
    datasets = _at_rate(datasets, settings.rate) if settings.rate else datasets
    return blended(datasets, settings.define, known, settings.resample, names)


def open_run_episodes(
    run: RunFolder, given: Mapping[str, Any], data: object = None
) -> tuple[Dataset, Settings]:
    """Open a stored run's episodes, or the given ones, with the settings that the run used for its own."""
    own = run.record["settings"]
    if run.command != "fit":
        own = own | {
            "episodes_dir": [str(run / REPLAY)],
            "format": None,
            "format_options": {},
            "loader": None,
            "define": {},
            "outputs": [f"action:{run.record['signature']['outputs'][0]['head']}"],
        }
    settings = resolve(Settings, given, own).settings
    settings = replace(settings, mix={}, define=definitions_for(labelled_paths(settings), settings.define))
    if data is None:
        check_loader_given(run.record, settings)
    dataset = open_source(settings, data, run.record.get("sources", ()), run.record.get("columns"))
    rate = run.record["signature"].get("rate")
    if rate and dataset.rate and not are_alike(Rate(rate, True), Rate(dataset.rate, True)):
        warn(
            f"these episodes have {dataset.rate:g} steps a second, but the run had {rate:g}. See --resample."
        )
    is_own = data is None and not (given.get("episodes_dir") or given.get("loader"))
    if is_own and (settings.exclude or settings.successes_only):
        used = {row["episode"] for row in read_csv(run / "episodes.csv")}
        dataset = dataset.select(key for key in dataset.episode_keys if key in used)
    return dataset, settings


def _check_mix(mix: Mapping[str, float], labels: list[str]) -> None:
    for label in mix.keys() - set(labels):
        raise StreamtrainError(f"--mix: {unknown('source', label, labels)}")
    if mix and (missing := [label for label in labels if label not in mix]):
        raise StreamtrainError(f"--mix needs a weight for every source, and has none for {listing(missing)}")


def _opened(source: Any, settings: Settings) -> Dataset:
    if source is not None and not isinstance(source, str | os.PathLike):
        return _with_spec(source if isinstance(source, Dataset) else Dataset(source), settings)
    path = None if source is None else os.fspath(source)
    if path and not settings.loader:
        loader = retried(open_loader)(path, format=settings.format, **settings.format_options)
        loader._give_instruction()
        return Dataset(loader)
    with user_code.reporting(f"--loader {settings.loader}"):
        dataset = Dataset(_own_loader(str(settings.loader), path, settings.format_options))
    return _with_spec(dataset, settings)


def _at_rate(datasets: Mapping[str, Dataset], rate: float) -> dict[str, Dataset]:
    """Give `rate` to the sources that have none. If each has one, it can only be meant as a correction."""
    stated = {label: metadata_of(dataset.loader).rate for label, dataset in datasets.items()}
    missing = [label for label in stated if stated[label] is None]
    if not missing and (others := {f"{own:g}" for own in stated.values() if not is_same_rate(own, rate)}):
        warn(f"--rate {rate:g} replaces the data's own {listing(sorted(others))} Hz. Nothing is resampled.")
    result = dict(datasets)
    for label in missing or datasets:
        result[label] = copy.copy(datasets[label])  # the given dataset stays as it is
        result[label].loader = with_rate(datasets[label].loader, rate)
    return result


def _with_spec(dataset: Dataset, settings: Settings) -> Dataset:
    """Find the fields now, in a loader process if a user's code has to read episodes for that."""
    here = settings.workers == 0 or is_built_in(dataset.loader) or "spec" in vars(dataset)
    with Pool(0 if here else 1, settings.load_timeout) as pool:
        find_spec(pool, dataset)
    return dataset


def format_of(dataset: Dataset) -> str:
    """The name of the on-disk format, or of the user's class."""
    kinds = map(type, inner_loaders(dataset.loader))
    return " + ".join(dict.fromkeys(vars(kind).get("format_name", kind.__name__) for kind in kinds))


def own_loader_name(loader: EpisodeLoader) -> str | None:
    """The name of the user's class; None for a built-in one."""
    return next((type(leaf).__name__ for leaf in inner_loaders(loader) if not is_built_in(leaf)), None)


def check_loader_given(record: RunRecord, settings: Settings) -> None:
    """Require the loader that the run was given in Python, or its files would be read differently."""
    if record["own_loader"] and not settings.loader:
        name = record["own_loader"]
        raise StreamtrainError(
            f"the run read its episodes through {name}. Name that class, as --loader FILE.py:{name}, "
            "with --episodes-dir PATH if it takes a path."
        )


def _own_loader(reference: str, path: str | None, options: dict[str, str]) -> EpisodeLoader:
    make = user_code.load(reference, "--loader")
    if path and not exists(path):
        raise StreamtrainError(f"--episodes-dir: {path} does not exist")
    arguments = [path] if path else []
    try:
        inspect.signature(make).bind(*arguments, **options)
    except TypeError as error:
        raise StreamtrainError(
            f"--loader: cannot call {make.__name__}{inspect.signature(make)}: {error}. It is given "
            "--episodes-dir, if any, as its first argument, and --format-options as keywords."
        ) from None
    # Values for **options stay text: they may be passed on to a built-in loader, which parses them itself.
    parameters = inspect.signature(make).parameters
    values = {
        name: literal(options[name])
        for name in options.keys() & parameters
        if not _takes_text(parameters[name])
    }
    loader = make(*arguments, **options | values)
    if not isinstance(loader, EpisodeLoader):
        raise StreamtrainError(f"--loader: {make.__name__} must be a subclass of streamtrain.EpisodeLoader")
    return loader


def _takes_text(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.default, str) or bool(_TEXT_TYPE.search(str(parameter.annotation)))
