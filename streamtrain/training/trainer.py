"""`Trainer`, the entry point of `fit`. It imports TensorFlow late, so that bad input is rejected at once."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Never

from streamtrain import user_code
from streamtrain.data.dataset import Dataset
from streamtrain.data.loader import EpisodeLoader
from streamtrain.envs.factory import env_factories, pop_env_objects
from streamtrain.envs.runner import EnvRunner
from streamtrain.errors import StreamtrainError, listing
from streamtrain.formats.blend import column_order_of, source_labels
from streamtrain.planning.exclusions import left_out_episodes, without
from streamtrain.planning.fields import (
    Fields,
    check_language,
    check_named_fields,
    choose_fields,
    warn_of_leaks,
    with_instruction,
    without_blank_cameras,
)
from streamtrain.planning.findings import warn_of
from streamtrain.planning.fit_settings import FitSettings, with_earlier_heads
from streamtrain.planning.language import choose_encoders, warn_if_left_out
from streamtrain.planning.plan import Plan, describe, digest, make_plan
from streamtrain.planning.recipe.rules import draft_recipe, instruction_to_add
from streamtrain.planning.recorded_env import with_recorded_env
from streamtrain.planning.resume import (
    check_changes,
    data_differences,
    initial_weights,
    is_finished,
    keep_split,
    shared_facts,
    skipped_in_training,
    starting_point,
)
from streamtrain.planning.rollouts import check_rollouts
from streamtrain.planning.sources import (
    DERIVED_TWIN,
    NO_TWIN,
    check_loader_given,
    open_source,
    source_name,
    with_column_indices,
)
from streamtrain.planning.splits import choose_episodes
from streamtrain.planning.texts import Texts
from streamtrain.runs.checkpoints import Checkpoint
from streamtrain.runs.display import Display, labelled
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.progress import Progress
from streamtrain.settings.definitions import Settings
from streamtrain.settings.own_objects import name_objects
from streamtrain.storage.tables import read_csv
from streamtrain.stream.pool import Pool
from streamtrain.training.distributed.setup import form_group
from streamtrain.training.signals import SignalledError
from streamtrain.training.startup import Startup, check_folders, check_resume_flags, run_to_resume, start_up

Source = Dataset | EpisodeLoader | str | os.PathLike[str]


class Trainer:
    """Fits a Keras model to a stream of episodes, and leaves a run folder with a checked twin.

    Args:
        dataset: a `Dataset`, an `EpisodeLoader`, or a path to open. To mix several: a list of paths, or a
            dict of any of those by label.
        model: a `keras.Model` on `[B, T, ...]` inputs, whose inputs and outputs are named for fields; or
            a function that builds one from a `Blueprint`. Default: `build_network`.
        run_dir: a new or empty folder. Default: one under ./runs.
        validation: the validation episodes. Default: split from `dataset`.
        twin: False to do without one; or your own one-step model, or a function that builds it.
        callbacks: ordinary Keras callbacks.
        resume: resume the run in `run_dir` with its stored settings, or start it if there is none.
            Arguments that were Python objects, and `validation`, must be given again.
        allow_changes: resume although the data or the settings differ.
        quiet: print nothing but warnings.
        settings: any flag of `streamtrain fit`, spelled with underscores, such as `batch_size=8`.
            `env` may also be a function that makes an environment, or a dict of ids and functions by name.
            `loss`, `metrics` and `optimizer` may also be Keras objects or functions; the first two also
            dicts of those by output.
            `distribute` may also be a `MirroredStrategy` or a `MultiWorkerMirroredStrategy`.

    Attributes:
        model: after `fit`, the trained model; None if a resumed run had nothing left to do.
        twin: after `fit`, its twin. In a cluster, only the chief has either.
    """

    _fields: Fields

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
        own_envs = pop_env_objects(settings)
        self._objects: dict[str, Any] = {}
        name_objects(settings, self._objects)
        if isinstance(model, str):
            settings["model"], model = model, None
        if isinstance(twin, str) or twin is False:
            settings["twin"] = twin or NO_TWIN
        check_resume_flags(resume, allow_changes, run_dir)
        Settings.check_names(settings)
        self._resume, self._allow_changes = resume, allow_changes
        self._callbacks = list(callbacks)
        objects = (dataset, model, validation, None if isinstance(twin, str | bool) else twin)
        self._has_objects = bool(own_envs or self._callbacks or self._objects) or any(
            it is not None for it in objects
        )
        self.model: Any = None
        self.twin: Any = None
        self._group = group = form_group(settings)
        self._display = Display(quiet or not group.is_chief)
        with group.together(), self._display.noting_warnings():
            resumed = run_to_resume(run_dir if resume else None, "fit", settings, group)
            own_objects = model is not None or objects[-1] is not None
            self._sources = FitSettings.collect(settings, resumed, own_objects)
            self._settings = self._sources.before_recipe()
            self._sources.warn_if_overruled(self._settings)
            could_start = self._settings.episodes_dir or self._settings.loader
            if dataset is None and resume and run_dir and (resumed or not could_start):
                check_loader_given(RunFolder.open(run_dir).record, self._settings)
            self._dataset = open_source(self._settings, dataset, names=self._sources.columns)
            val_data = None if validation is None else self._opened_validation(validation)
            self._settings = with_column_indices(self._settings, self._dataset)
            if not own_envs:
                self._settings = with_recorded_env(self._settings, self._dataset)
            self._envs = env_factories(own_envs, self._settings)
            name = source_name(self._settings) or type(self._dataset.loader).__name__
            default_dir = group.broadcast(str(RunFolder.named_after(name).path))
            self._run = RunFolder(default_dir if run_dir is None else run_dir)
            check_folders(self._run, self._settings, resume, group.is_chief)
            check_rollouts(self._settings, bool(self._envs), self._run.record.get("envs", ()))
            self._left_out = left_out_episodes(self._dataset, self._settings)
            self._texts = Texts(self._dataset, self._settings, self._display)
            self._episodes = choose_episodes(
                self._dataset, val_data, self._settings, self._left_out, self._texts.tasks
            )
            self._choose_model(model, twin)
            group.all_gather()  # so that all workers hear of a rejection before they scan the episodes

    @property
    def run_dir(self) -> Path:
        return self._run.path

    @property
    def history(self) -> list[dict[str, float]]:
        """The rows of history.csv."""
        rows = read_csv(self._run / "history.csv")
        return [{name: float(value) for name, value in row.items() if value} for row in rows]

    def fit(self, **misplaced: Never) -> Path:
        """Train, and return the run folder, which is created only after data and model pass their checks.

        On SIGINT or SIGTERM a checkpoint is saved, and then `KeyboardInterrupt` or `SystemExit` is raised.
        """
        if misplaced:
            raise StreamtrainError(f"fit() takes no settings. Give {listing(misplaced)} to Trainer(...).")
        settings, group = self._settings, self._group
        with (
            group.together(),
            start_up(self._run, settings, self._resume, self._display, group.is_chief) as startup,
        ):
            start = startup.checkpoint
            initial = initial_weights(settings.init_from) if settings.init_from and not start else None
            if plan := self._plan(startup.pool, start):
                self._train(startup, plan, initial)
        return self._run.path

    def _train(self, startup: Startup, plan: Plan, initial: Checkpoint | None) -> None:
        """Build the model. Then the chief runs the training loop, and the other workers follow it."""
        import streamtrain.models  # noqa: F401  (before anything else imports TensorFlow)
        from streamtrain.training.building import build, outline
        from streamtrain.training.distributed import devices
        from streamtrain.training.distributed.worker_loop import follow
        from streamtrain.training.offline_job import OfflineJob

        group, start, pool, guard = self._group, startup.checkpoint, startup.pool, startup.guard
        devices.reject_a_scope()
        built = build(plan, self._model_source, self._twin_source, self._run if start else None, initial)
        given = self._sources.given if self._sources.stored is None else None
        settings, built = built.with_own_parts(plan.settings, self._objects, given)
        plan = replace(plan, settings=settings)
        shrunk = plan.shrinking(built.shrinkable(plan.train.shrinker.shrinkings))
        job = OfflineJob(shrunk, built, pool, guard, start, group)
        network = digest([outline(built.model), [list(weight.shape) for weight in built.model.weights]])
        group.check_alike({"the digest of its network": network, "its number of GPUs": devices.gpu_count()})
        with devices.mirrored(built.model, job.strategy), ExitStack() as stack:
            if not group.is_chief:
                follow(job, built.model, start, pool, guard.watch)
                return
            self.model = built.model
            runners = [
                stack.enter_context(EnvRunner(factory, plan.settings, pool.check)) for factory in self._envs
            ]
            self.twin = startup.train(job, built, runners, self._callbacks, self._has_objects)
            # Release the other workers. The run is complete, even if one of them has failed by now.
            with suppress(StreamtrainError, SignalledError):
                group.broadcast(None)

    def _plan(self, pool: Pool, start: Checkpoint | None) -> Plan | None:
        """Scan the episodes and print the summary. Returns None if a resumed run has nothing left to do."""
        run, display, added = self._run, self._display, None
        episodes = keep_split(self._episodes, self._dataset, run, self._settings) if start else self._episodes
        if self._model_source is None and isinstance(self._twin_source, bool):  # a user's may need any input
            self._fields = without_blank_cameras(pool, self._dataset, self._fields, self._settings)
            if self._sources.needs_recipe:
                added = instruction_to_add(pool, self._texts, episodes.train, self._fields)
        self._choose_text_inputs(pool, episodes.train, added, is_resumed=bool(start))
        reasons = self._apply_recipe(pool, added) if self._sources.needs_recipe else [self._sources.hint]
        settings = self._settings
        tasks = self._texts.tasks(episodes.train, pool), self._texts.tasks(episodes.validation, pool)
        known = skipped_in_training(run, start)
        whole = None if start else self._dataset  # a resumed run keeps its sides
        shrinks = not hasattr(self._model_source, "weights")  # only a model made from a blueprint resizes
        plan = make_plan(
            pool, self._dataset.spec, episodes, self._fields, settings, display, known, whole, shrinks, tasks
        )
        self._group.check_alike(shared_facts(plan, start))
        if start:
            spec, differences = plan.train.reader.source_spec, data_differences(run, plan)
            check_changes(run, [plan.settings], spec, differences, self._allow_changes)
            if is_finished(run, Progress(**start.state["progress"]), plan.settings):
                advice = (
                    "It is a --quick run."
                    if settings.quick
                    else "Raise --epochs or --updates to train further."
                )
                display.say(
                    f"{run.path} is already finished, at update {start.update}: nothing to do. {advice}"
                )
                return None
        display.say(
            labelled(
                describe(plan, self._dataset, episodes, self._fields, self._left_out)
                | {"recipe": "\n".join(reasons)}
            )
        )
        warn_of(plan.problems if self._group.is_chief else ())
        warn_if_left_out(self._texts.instruction, tasks[0], self._fields.inputs)
        return plan

    def _choose_text_inputs(self, pool: Pool, train: Dataset, added: str | None, is_resumed: bool) -> None:
        settings, spec = self._settings, self._dataset.spec
        fields = with_instruction(self._fields, added, spec)
        check_language(fields, self._texts.instruction, settings, spec)
        earlier = self._run if is_resumed else None
        if settings.init_from and not is_resumed:
            earlier = starting_point(settings.init_from)[0]
        encoders = choose_encoders(
            pool, self._texts, train, fields.texts(spec), settings, earlier, is_resumed
        )
        self._fields = replace(fields, encoders=encoders)

    def _apply_recipe(self, pool: Pool, added: str | None) -> list[str]:
        """Choose the remaining settings from the training episodes, and return the reasons."""
        sources, settings, own_model = self._sources, self._settings, self._model_source is not None
        given = sources.fixed(settings)
        draft = draft_recipe(pool, self._episodes.train, self._fields, given, own_model, added)
        if draft is None:  # no episode can be read, and the scan will say why
            return []
        self._settings = sources.with_recipe(replace(settings, inputs=self._fields.inputs), draft.values)
        chosen, before = choose_fields(self._dataset, self._settings), self._fields
        self._fields = replace(
            chosen, blank=before.blank, given_inputs=before.given_inputs, encoders=before.encoders
        )
        return draft.reasons

    def _opened_validation(self, validation: object) -> Dataset:
        val_data = open_source(self._settings, validation, names=column_order_of(self._dataset.loader))
        if source_labels(val_data.loader) != (labels := source_labels(self._dataset.loader)):
            raise StreamtrainError(
                f"`validation` must have the sources of the training data, in order: {labels or 'one'}"
            )
        failed = left_out_episodes(
            val_data, replace(self._settings, select=(), exclude=()), needs_marks=False
        )
        return without(val_data, failed)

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
            from streamtrain.training.building import call_if_no_blueprint, with_fields_of

            self._model_source = call_if_no_blueprint(self._model_source, settings.seed)
            if not isinstance(self._twin_source, bool):
                self._twin_source = call_if_no_blueprint(self._twin_source, settings.seed)
            settings = with_fields_of(self._model_source, self._dataset.spec, settings)
        if self._sources.earlier:
            settings = with_earlier_heads(settings, self._sources.earlier, self._dataset.spec)
        self._fields = choose_fields(self._dataset, settings)
        if (settings.text_encoder or settings.text_dropout) and not self._fields.given_inputs:
            self._fields = with_instruction(self._fields, self._texts.instruction, self._dataset.spec)
        warn_of_leaks(self._fields)
