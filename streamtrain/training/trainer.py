"""The way into training. TensorFlow is imported late, so that bad input is refused at once."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Never

from streamtrain import user_code
from streamtrain.data.dataset import Dataset
from streamtrain.data.loader import EpisodeLoader
from streamtrain.envs.factory import env_makers, take_own_envs
from streamtrain.envs.runner import EnvRunner
from streamtrain.errors import StreamtrainError, listing
from streamtrain.formats.blend import source_labels
from streamtrain.planning.fields import check_named_fields, choose_fields, warn_of_leaks
from streamtrain.planning.plan import Plan, describe, digest, make_plan
from streamtrain.planning.resume import (
    check_folders,
    check_resume_flags,
    check_unchanged,
    initial_weights,
    is_finished,
    keep_sides,
    resume_point,
    settled,
    shared_facts,
    skipped_in_training,
)
from streamtrain.planning.rollouts import check_rollouts
from streamtrain.planning.sources import (
    DERIVED_TWIN,
    NO_TWIN,
    check_loader_given,
    open_source,
    source_name,
)
from streamtrain.planning.splits import choose_episodes
from streamtrain.runs.checkpoints import Checkpoint
from streamtrain.runs.display import Display, labelled
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.progress import Progress
from streamtrain.settings.definitions import Settings
from streamtrain.storage.tables import read_csv
from streamtrain.stream.memory_guard import MemoryGuard, watched_pool
from streamtrain.stream.pool import Pool
from streamtrain.training.distributed.setup import assemble
from streamtrain.training.signals import SignalledError

Source = Dataset | EpisodeLoader | str | os.PathLike[str]


class Trainer:
    """Fits a Keras model to a stream of episodes, and leaves a run folder with a checked twin.

    Args:
        dataset: a `Dataset`, an `EpisodeLoader`, or a path to open. To mix several: a list of paths, or a
            dict of any of those by label.
        model: a `keras.Model` on `[B, T, ...]` inputs, whose inputs and outputs are named for fields; or
            a function that builds one from a `Blueprint`. Default: `build_network`.
        run_dir: a new or empty folder. Default: one under ./runs.
        validation: the episodes to hold out. Default: split from `dataset`.
        twin: False to do without one; or your own one-step model, or a function that builds it.
        callbacks: ordinary Keras callbacks.
        resume: go on with the run in `run_dir`, with its settings, or start it if there is none. What
            was given as a Python object, and `validation`, must be given again.
        allow_changes: resume although the data or the settings differ.
        quiet: print nothing but warnings.
        settings: any flag of `streamtrain fit`, spelled with underscores, such as `batch_size=8`.
            `env` may also be a function that makes an environment, or a dict of ids and functions by name.
            `distribute` may also be a `MirroredStrategy` or a `MultiWorkerMirroredStrategy`.

    Attributes:
        model: after `fit`, the trained model; None if a resumed run had nothing left to do.
        twin: after `fit`, its twin. In a cluster, only the chief has either.
    """

    def __init__(
        self,
        dataset: Source | Sequence[str | os.PathLike[str]] | Mapping[str, Source] | None = None,
        model: Any = None,
        *,
        run_dir: str | os.PathLike[str] | None = None,
        validation: Source | Mapping[str, Source] | None = None,
        twin: Any = True,
        callbacks: Sequence[Any] = (),
        resume: bool = False,
        allow_changes: bool = False,
        quiet: bool = False,
        **settings: Any,
    ) -> None:
        if isinstance(dataset, Mapping) and all(
            isinstance(path, str | os.PathLike) for path in dataset.values()
        ):
            dataset = [f"{label}={path}" for label, path in dataset.items()]
        if isinstance(dataset, str | os.PathLike | list | tuple):
            settings["episodes_dir"], dataset = dataset, None
        own_envs = take_own_envs(settings)
        if isinstance(model, str):
            settings["model"], model = model, None
        if isinstance(twin, str) or twin is False:
            settings["twin"] = twin or NO_TWIN
        check_resume_flags(resume, allow_changes, run_dir)
        Settings.check_names(settings)
        self._resume, self._allow_changes = resume, allow_changes
        self._callbacks = list(callbacks)
        objects = (dataset, model, validation, None if isinstance(twin, str | bool) else twin)
        self._has_objects = bool(own_envs or self._callbacks) or any(it is not None for it in objects)
        self.model: Any = None
        self.twin: Any = None
        self._group = group = assemble(settings)
        self._display = Display(quiet or not group.is_chief)
        with group.together():
            self._settings = settled(settings, run_dir if resume else None, group)
            could_start = self._settings.episodes_dir or self._settings.loader
            if dataset is None and resume and run_dir and (RunFolder(run_dir).has_run or not could_start):
                check_loader_given(RunFolder.open(run_dir).record, self._settings)
            self._dataset = open_source(self._settings, dataset)
            val_data = None if validation is None else self._opened_validation(validation)
            self._envs = env_makers(own_envs, self._settings)
            name = source_name(self._settings) or type(self._dataset.loader).__name__
            default = group.broadcast(str(RunFolder.named_after(name).path))
            self._run = RunFolder(default if run_dir is None else run_dir)
            check_folders(self._run, self._settings, resume, writes=group.is_chief)
            check_rollouts(self._settings, bool(self._envs), self._run.record.get("envs", ()))
            self._episodes = choose_episodes(self._dataset, val_data, self._settings)
            self._choose_model(model, twin)
            group.all_gather()  # or the others would check every episode before they heard of a refusal

    @property
    def run_dir(self) -> Path:
        return self._run.path

    @property
    def history(self) -> list[dict[str, float]]:
        """The rows of history.csv."""
        rows = read_csv(self._run / "history.csv")
        return [{name: float(value) for name, value in row.items() if value} for row in rows]

    def fit(self, **misplaced: Never) -> Path:
        """Train, and return the run folder. It is made only once data and model have passed their checks.

        On SIGINT or SIGTERM a checkpoint is saved, and then `KeyboardInterrupt` or `SystemExit` is raised.
        """
        if misplaced:
            raise StreamtrainError(f"fit() takes no settings. Give {listing(misplaced)} to Trainer(...).")
        settings, run, group = self._settings, self._run, self._group
        deadline = time.monotonic() + (settings.max_time or math.inf)
        with group.together(), ExitStack() as stack:
            resuming = self._resume and run.has_run
            if resuming and group.is_chief:
                stack.enter_context(run.locked())
            check_folders(run, settings, resuming, writes=group.is_chief)
            start = resume_point(run) if resuming else None
            initial = initial_weights(settings.init_from) if settings.init_from and not start else None
            pool, guard = stack.enter_context(
                watched_pool(settings.workers, settings.load_timeout, settings.memory_limit)
            )
            if plan := self._plan(pool, start):
                self._train(plan, start, initial, pool, guard, deadline)
        return run.path

    def _train(
        self,
        plan: Plan,
        start: Checkpoint | None,
        initial: Checkpoint | None,
        pool: Pool,
        guard: MemoryGuard,
        deadline: float,
    ) -> None:
        """Build the model, and take the chief's part or a follower's."""
        import streamtrain.models  # noqa: F401  (before anything else imports TensorFlow)
        from streamtrain.training.building import build, outline
        from streamtrain.training.distributed import devices
        from streamtrain.training.distributed.worker_loop import follow
        from streamtrain.training.offline_job import OfflineJob
        from streamtrain.training.session import TrainingSession

        run, group = self._run, self._group
        devices.reject_a_scope()
        built = build(plan, self._model_source, self._twin_source, run if start else None, initial)
        job = OfflineJob(plan, built, pool, guard, start, group)
        network = digest([outline(built.model), [list(weight.shape) for weight in built.model.weights]])
        group.check_alike({"the digest of its network": network, "its number of GPUs": devices.gpu_count()})
        with devices.mirrored(built.model, job.strategy), ExitStack() as stack:
            if not group.is_chief:
                follow(job, built.model, start, pool, guard.watch)
                return
            self.model = built.model
            runners = [
                stack.enter_context(EnvRunner(maker, plan.settings, pool.check)) for maker in self._envs
            ]
            fitting = TrainingSession(
                job, built, pool, guard, run, self._display, start, runners, self._has_objects
            )
            if not run.record:
                stack.enter_context(run.claimed())
            self.twin = fitting.run(self._callbacks, deadline)
            # The run is whole, whatever has befallen the others.
            with suppress(StreamtrainError, SignalledError):
                group.broadcast(None)

    def _plan(self, pool: Pool, start: Checkpoint | None) -> Plan | None:
        """Check the episodes, and say what is made of them. None if the run has nothing left to do."""
        settings, run, display = self._settings, self._run, self._display
        episodes = keep_sides(self._episodes, self._dataset, run, settings) if start else self._episodes
        known = skipped_in_training(run, start)
        plan = make_plan(pool, self._dataset.spec, episodes, self._fields, settings, display, known)
        self._group.check_alike(shared_facts(plan, start))
        if start:
            check_unchanged(run, plan, self._allow_changes)
            if is_finished(run, Progress(**start.state["progress"]), plan.settings):
                advice = (
                    "It is a --quick trial." if settings.quick else "Raise --epochs or --updates to train on."
                )
                display.say(
                    f"{run.path} is already finished, at update {start.update}: nothing to do. {advice}"
                )
                return None
        display.say(labelled(describe(plan, self._dataset, episodes, self._fields)))
        return plan

    def _opened_validation(self, validation: object) -> Dataset:
        val_data = open_source(self._settings, validation)
        if source_labels(val_data.loader) != (labels := source_labels(self._dataset.loader)):
            raise StreamtrainError(
                f"`validation` must have the sources of the training data, in order: {labels or 'one'}"
            )
        return val_data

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
