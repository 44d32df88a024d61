"""Opening the dataset that settings point to."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

from streamtrain.data.dataset import Dataset
from streamtrain.data.loader import EpisodeLoader, is_built_in
from streamtrain.errors import StreamtrainError
from streamtrain.formats.detection import open_loader
from streamtrain.runs.settings import Settings
from streamtrain.stream.pool import Pool
from streamtrain.stream.survey import find_spec
from streamtrain.training import user_code

NO_TWIN, DERIVED_TWIN = "none", "auto"


def anchored(settings: Settings) -> Settings:
    """With absolute paths, so that the saved settings mean the same from any folder."""
    own_twin = settings.twin not in (NO_TWIN, DERIVED_TWIN)
    return replace(
        settings,
        episodes_dir=_absolute(settings.episodes_dir),
        cache_dir=_absolute(settings.cache_dir),
        mirror=_absolute(settings.mirror),
        init_from=_absolute(settings.init_from),
        loader=settings.loader and user_code.resolved(settings.loader, "--loader"),
        model=settings.model and user_code.resolved(settings.model, "--model"),
        twin=user_code.resolved(settings.twin, "--twin") if own_twin else settings.twin,
    )


def _absolute(path: str | None) -> str | None:
    return path and str(Path(path).expanduser().absolute())


def open_source(settings: Settings) -> Dataset:
    if settings.loader:
        with user_code.reporting(f"--loader {settings.loader}"):
            dataset = Dataset(_own_loader(settings.loader, settings.episodes_dir, settings.format_options))
        return with_spec(dataset, settings)
    if not settings.episodes_dir:
        raise StreamtrainError(
            "say where the episodes are, with --episodes-dir PATH or --loader FILE.py:CLASS"
        )
    return Dataset(open_loader(settings.episodes_dir, settings.format, **settings.format_options))


def with_spec(dataset: Dataset, settings: Settings) -> Dataset:
    """Find the fields now, in a loader process if a user's code has to read episodes for that."""
    here = settings.workers == 0 or is_built_in(dataset.loader) or "spec" in vars(dataset)
    with Pool(0 if here else 1, settings.load_timeout) as pool:
        find_spec(pool, dataset)
    return dataset


def format_of(dataset: Dataset) -> str:
    """The name of the on-disk format, or of the user's class."""
    kind = type(dataset.loader)
    return vars(kind).get("format_name", kind.__name__)


def own_loader_name(loader: EpisodeLoader) -> str | None:
    """The name of the user's class; None for a built-in one."""
    return None if is_built_in(loader) else type(loader).__name__


def check_loader_given(record: dict[str, Any], settings: Settings) -> None:
    """Without the loader that a run was given in Python, its files would be read in another way."""
    if record["own_loader"] and not settings.loader:
        name = record["own_loader"]
        raise StreamtrainError(
            f"the run read its episodes through {name}. Name that class: --loader FILE.py:{name}"
        )


def _own_loader(reference: str, path: str | None, options: dict[str, str]) -> EpisodeLoader:
    make = user_code.load(reference, "--loader")
    if path and not Path(path).exists():
        raise StreamtrainError(f"--episodes-dir: {path} does not exist")
    arguments = [path] if path else []
    try:
        inspect.signature(make).bind(*arguments, **options)
    except TypeError as error:
        raise StreamtrainError(
            f"--loader: cannot call {make.__name__}{inspect.signature(make)}: {error}. It is given "
            "--episodes-dir, if any, as its first argument, and --format-options as keywords."
        ) from None
    loader = make(*arguments, **options)
    if not isinstance(loader, EpisodeLoader):
        raise StreamtrainError(f"--loader: {make.__name__} must be a subclass of streamtrain.EpisodeLoader")
    return loader
