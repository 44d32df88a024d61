"""The way into training. TensorFlow is imported late, so that bad input is refused at once."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from streamtrain.data.dataset import Dataset
from streamtrain.data.loader import EpisodeLoader
from streamtrain.runs.display import Display, labelled
from streamtrain.runs.files import read_csv
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.settings import Settings
from streamtrain.stream.pool import Pool
from streamtrain.stream.watch import RamWatch
from streamtrain.training import user_code
from streamtrain.training.choice import check_named_fields, choose_episodes, choose_fields, warn_of_leaks
from streamtrain.training.plan import describe, make_plan
from streamtrain.training.sources import DERIVED_TWIN, NO_TWIN, anchored, open_source
from streamtrain.units import format_bytes


class Trainer:
    """Fits a Keras model to a stream of episodes, and leaves a run folder with a checked twin.

    Args:
        dataset: a `Dataset`, an `EpisodeLoader`, or a path to open.
        model: a `keras.Model` on `[B, T, ...]` inputs, whose inputs and outputs are named for fields; or
            a function that builds one from a `Blueprint`. Default: `build_network`.
        run_dir: a new or empty folder. Default: one under ./runs.
        validation: the episodes to hold out. Default: split from `dataset`.
        twin: False to do without one; or your own one-step model, or a function that builds it.
        callbacks: ordinary Keras callbacks.
        quiet: print nothing but warnings.
        settings: any flag of `streamtrain fit`, spelled with underscores, such as `batch_size=8`.

    Attributes:
        model: after `fit`, the trained model.
        twin: after `fit`, its twin.
    """

    def __init__(
        self,
        dataset: Dataset | EpisodeLoader | str | os.PathLike[str] | None = None,
        model: Any = None,
        *,
        run_dir: str | os.PathLike[str] | None = None,
        validation: Dataset | None = None,
        twin: Any = True,
        callbacks: Sequence[Any] = (),
        quiet: bool = False,
        **settings: Any,
    ) -> None:
        if isinstance(dataset, str | os.PathLike):
            settings["episodes_dir"], dataset = dataset, None
        if isinstance(model, str):
            settings["model"], model = model, None
        if isinstance(twin, str) or twin is False:
            settings["twin"] = twin or NO_TWIN
        self._settings = anchored(Settings.from_values(settings))
        if dataset is None:
            dataset = open_source(self._settings)
        self._dataset = dataset if isinstance(dataset, Dataset) else Dataset(dataset)
        name = Path(self._settings.episodes_dir or type(self._dataset.loader).__name__).stem
        self._run = RunFolder.named_after(name) if run_dir is None else RunFolder(run_dir)
        self._run.check_unused()
        self._episodes = choose_episodes(self._dataset, validation, self._settings)
        self._callbacks = list(callbacks)
        self._display = Display(quiet)
        self.model: Any = None
        self.twin: Any = None
        self._choose_model(model, twin)

    @property
    def run_dir(self) -> Path:
        return self._run.path

    @property
    def history(self) -> list[dict[str, float]]:
        """The rows of history.csv."""
        rows = read_csv(self._run / "history.csv")
        return [{name: float(value) for name, value in row.items() if value} for row in rows]

    def fit(self) -> Path:
        """Train, and return the run folder. It is made only once data and model have passed their checks."""
        settings, run = self._settings, self._run
        run.check_unused()
        with Pool(settings.workers, settings.load_timeout) as pool, RamWatch(settings.memory_limit) as watch:
            plan = make_plan(pool, self._dataset.spec, self._episodes, self._fields, settings, self._display)
            self._display.say(labelled(describe(plan, self._dataset, self._episodes, self._fields)))

            import streamtrain.models  # noqa: F401  (before anything else imports TensorFlow)
            from streamtrain.training.building import build
            from streamtrain.training.fitting import Fitting

            built = build(plan, self._model_source, self._twin_source)
            self.model = built.model
            fitting = Fitting(plan, built, pool, run, watch, self._display)
            rows = {"model": built.describe(plan.settings), "training": fitting.describe()}
            self._display.say(
                labelled(rows | {"RAM": f"budget {format_bytes(watch.budget)}", "run": str(run.path)})
            )
            with run.locked():
                run.check_unused()
                self.twin = fitting.run(self._callbacks)
        return run.path

    def _choose_model(self, model: Any, twin: Any) -> None:
        settings = self._settings
        check_named_fields(self._dataset, settings)  # before a model file brings in TensorFlow
        own_twin = settings.twin not in (NO_TWIN, DERIVED_TWIN)
        self._model_source = user_code.load(settings.model, "--model") if settings.model else model
        self._twin_source = user_code.load(settings.twin, "--twin") if own_twin else settings.twin != NO_TWIN
        if not isinstance(twin, str | bool | None):
            self._twin_source = twin
        if self._model_source is not None or not isinstance(self._twin_source, bool):
            import streamtrain.models  # noqa: F401
            from streamtrain.training.building import made_early, with_fields_of

            self._model_source = made_early(self._model_source, settings.seed)
            if not isinstance(self._twin_source, bool):
                self._twin_source = made_early(self._twin_source, settings.seed)
            settings = with_fields_of(self._model_source, self._dataset.spec, settings)
        self._fields = choose_fields(self._dataset, settings)
        warn_of_leaks(self._fields)
