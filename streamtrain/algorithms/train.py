"""The entry points of online training. They import TensorFlow late, so that bad input is rejected at once."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from streamtrain import user_code
from streamtrain.algorithms.defaults import known_inputs, resolve_online
from streamtrain.algorithms.demos import checked_demos
from streamtrain.algorithms.env_description import explore
from streamtrain.algorithms.options import DAGGER, DQN, PPO, Algorithm
from streamtrain.algorithms.progress import RoundProgress
from streamtrain.algorithms.setup import Setup
from streamtrain.envs.action_source import ActionSource, Expert, expert_from
from streamtrain.envs.factory import env_factories, pop_env_objects
from streamtrain.envs.runner import EnvRunner
from streamtrain.errors import StreamtrainError
from streamtrain.planning.resume import check_changes, is_finished
from streamtrain.planning.rollouts import check_rollouts
from streamtrain.planning.sources import open_source, with_column_indices
from streamtrain.runs.checkpoints import Checkpoint
from streamtrain.runs.display import Display, aligned, labelled
from streamtrain.runs.folder import RunFolder
from streamtrain.settings.options import Options, flag, without_none
from streamtrain.settings.own_objects import name_objects
from streamtrain.training.distributed.group import WorkerGroup
from streamtrain.training.distributed.setup import hide_gpus_if_asked
from streamtrain.training.startup import check_resume_flags, run_to_resume, start_up


def dagger(env: Any = None, expert: Expert | str | None = None, **keywords: Any) -> Path:
    """Train with DAgger: an expert labels every step, and controls fewer of them each round.

    Returns the run folder.

    Args:
        expert: as for `collect`.
        keywords: as for `ppo`, and a `dataset` of demonstrations as for `Trainer`.
    """
    return learn(DAGGER, env=env, expert=expert, **keywords)


def ppo(env: Any = None, **keywords: Any) -> Path:
    """Train with proximal policy optimisation. Returns the run folder.

    Args:
        env: a Gymnasium id, or a function that makes an environment.
        keywords: `model`, `run_dir`, `callbacks`, `resume`, `allow_changes` and `quiet` as for `Trainer`;
            and any flag of the command, spelled with underscores, such as `steps=50_000`.
    """
    return learn(PPO, env=env, **keywords)


def dqn(env: Any = None, guide: Expert | str | None = None, **keywords: Any) -> Path:
    """Train with double Q-learning, on windows from a replay buffer on disk. Returns the run folder.

    Args:
        guide: a function like the expert of `collect`, which may also return None for no advice.
        keywords: as for `dagger`.
    """
    return learn(DQN, env=env, guide=guide, **keywords)


def learn(
    algorithm: Algorithm,
    *,
    model: Any = None,
    dataset: Any = None,
    run_dir: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Any] = (),
    resume: bool = False,
    allow_changes: bool = False,
    quiet: bool = False,
    **values: Any,
) -> Path:
    if isinstance(model, str):
        values["model"], model = model, None
    if isinstance(dataset, str | os.PathLike | list | tuple):
        values["episodes_dir"], dataset = dataset, None
    Options.check_names([*values, *["episodes_dir"] * (dataset is not None)], algorithm.names)
    given = without_none(values)
    helper = None if isinstance(given.get(algorithm.helper, ""), str) else given.pop(algorithm.helper)
    own_envs, objects = pop_env_objects(given), dict[str, Any]()
    name_objects(given, objects)
    has_objects = bool(own_envs or callbacks or objects) or any(
        it is not None for it in (model, dataset, helper)
    )
    check_resume_flags(resume, allow_changes, run_dir)
    resumed = run_to_resume(run_dir if resume else None, algorithm.name, given, WorkerGroup())
    settings, options = resolve_online(algorithm, given, resumed, model is not None)
    hide_gpus_if_asked(settings)
    factories = env_factories(own_envs, settings)
    check_rollouts(settings, bool(factories) or not resumed, resumed.record["envs"] if resumed else ())
    if not factories:
        raise StreamtrainError("give an environment, with --env ID or --env FILE.py:FUNCTION")
    helper = _helper(algorithm, helper or getattr(options, algorithm.helper, None), resumed)
    if dataset is not None or settings.episodes_dir or settings.loader:
        dataset = open_source(settings, dataset)
        settings = with_column_indices(settings, dataset)
    run = RunFolder(run_dir) if run_dir else RunFolder.named_after(f"{algorithm.name}-{factories[0].name}")
    display = Display(quiet)
    with start_up(run, settings, bool(resumed), display) as startup, ExitStack() as stack:
        start, pool, guard = startup.checkpoint, startup.pool, startup.guard
        runners = [
            stack.enter_context(EnvRunner(factory, settings, pool.check, expert=helper))
            for factory in factories
        ]
        first = ActionSource(labels=True, expert_share=1.0) if algorithm.needs_helper else ActionSource()
        own_model = model is not None or bool(settings.model)
        description = explore(runners[0], settings, known_inputs(settings, resumed), first, own_model)
        if algorithm.check:
            algorithm.check(description, options, helper is not None)
        settings = replace(settings, inputs=tuple(description.inputs), ids=description.ids)
        spec = description.seen | {name: description.fields[name] for name in algorithm.learned}
        skip = settings.on_error == "skip"
        demos = (
            None
            if dataset is None
            else checked_demos(dataset, spec, description.encoders, pool, skip, display)
        )
        setup = Setup(algorithm, settings, options, description, demos, helper, run, runners[0], pool, guard)
        if start and _is_finished(setup, start, allow_changes):
            made = run.record["counters"]
            display.say(
                f"{run.path} is already finished, after {made['steps']:,} steps in {made['episodes']:,} "
                "episodes: nothing to do. To train further, raise --steps, or the limit that ended it."
            )
            return run.path
        display.say(labelled(_summary(setup)))

        import streamtrain.models  # noqa: F401  (before anything else imports TensorFlow)
        from streamtrain.algorithms.actor import build_actor
        from streamtrain.training.building import call_if_no_blueprint

        if settings.model and not settings.init_from:
            model = user_code.load(settings.model, "--model")
        built = build_actor(
            description, settings, call_if_no_blueprint(model, settings.seed), run if start else None
        )
        settings, built = built.with_own_parts(settings, objects, None if resumed else given)
        setup = replace(setup, settings=settings)
        kind = getattr(import_module(f"streamtrain.algorithms.{algorithm.name}"), algorithm.name.capitalize())
        startup.train(kind(setup, built, start, callbacks), built, runners, callbacks, has_objects)
    return run.path


def _helper(algorithm: Algorithm, given: Expert | str | None, resumed: RunFolder | None) -> Expert | None:
    name = algorithm.helper
    if given is None and (algorithm.needs_helper or (resumed and resumed.record["algorithm"]["has_helper"])):
        raise StreamtrainError(f"{algorithm.name} needs its {name}: give {flag(name)} FILE.py:FUNCTION")
    return expert_from(given, flag(name))


def _is_finished(setup: Setup, start: Checkpoint, allow_changes: bool) -> bool:
    """Whether a resumed run has nothing left to do. Changes that it does not allow are rejected first."""
    run = setup.run
    same = run.record["dataset"]["fingerprint"] == (setup.demos and setup.demos.fingerprint)
    in_the_data = [] if same else ["the demonstrations differ"]
    check_changes(run, [setup.options, setup.settings], setup.description.fields, in_the_data, allow_changes)
    progress = RoundProgress.of(start, setup.options)
    return is_finished(run, progress, setup.settings)


def _summary(setup: Setup) -> dict[str, str]:
    description, demos = setup.description, setup.demos
    return {
        "env": setup.runner.name,
        "inputs": aligned(
            (name, repr(field), "embedded" * (name in description.ids))
            for name, field in description.inputs.items()
        ),
        "action": f"{description.actions}{', masked by info[action_mask]' * description.masked}",
        "demos": f"{len(demos.lengths)} episodes ({sum(demos.lengths.values()):,} steps)" if demos else "",
        "start": setup.settings.init_from or "",
    }
