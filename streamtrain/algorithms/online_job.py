"""The job of online training: in each round, collect whole episodes and then train on their files."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from streamtrain.algorithms.baseline import remark_if_no_better
from streamtrain.algorithms.callback import Callback
from streamtrain.algorithms.env_description import without_text
from streamtrain.algorithms.numpy_copy import numpy_copy
from streamtrain.algorithms.progress import RoundProgress
from streamtrain.algorithms.replay import Replay
from streamtrain.algorithms.setup import Setup
from streamtrain.data.fields import fields_record
from streamtrain.data.reader import Reader
from streamtrain.envs.action_source import ACTION, ActionSource
from streamtrain.envs.runner import NoPolicy
from streamtrain.envs.simulator import EpisodeConfig, Outcome
from streamtrain.errors import StreamtrainError
from streamtrain.models.twin.policy import TwinPolicy
from streamtrain.runs.checkpoints import Checkpoint
from streamtrain.runs.display import Display
from streamtrain.runs.folder import REPLAY, RunFolder
from streamtrain.runs.record import RunRecord
from streamtrain.runtime.policy import Policy
from streamtrain.stream.batch import Batch
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.feed import Feed, default_buffer_bytes
from streamtrain.stream.sampler import CallbackSampler, Segment
from streamtrain.training.building import BuiltModel
from streamtrain.training.distributed.group import WorkerGroup
from streamtrain.training.job import TrainingJob
from streamtrain.training.logs.monitor import Monitor
from streamtrain.training.state import ArrayLists
from streamtrain.training.step import MeasureStep
from streamtrain.units import format_bytes

_SEEDS = 2**21, 2**30  # the range of the first episode's seed, above the seeds of rollouts
_LINES = 20  # progress lines printed in a run
_SHOWN = {"return": "exploring: return {:.4g}", "success": "success {:.0%}", "agreement": "agreement {:.0%}"}
_MOST_BROKEN = 100  # episodes in a row that may end in simulator errors


class OnlineJob(TrainingJob):
    """The base of DAgger, PPO and DQN, which define how to act, what to store, the batches and the loss."""

    progress: RoundProgress
    needs_raw = False  # whether the policy must also return its raw outputs, to sample actions from

    def __init__(
        self, setup: Setup, built: BuiltModel, start: Checkpoint | None, callbacks: Sequence[Any]
    ) -> None:
        super().__init__(settings := setup.settings, WorkerGroup(), tf.distribute.get_strategy())
        self.setup = setup
        self.own_optimizer = built.own.optimizer
        self.command = setup.algorithm.name
        self.replay = Replay(setup.run / REPLAY, setup.demos)
        self.progress = RoundProgress.of(start, setup.options)
        named = setup.run.record.get("milestones", {})  # some are named after their checkpoint was saved
        self.progress.milestones |= {
            name: update for name, update in named.items() if update <= self.progress.update
        }
        self._listed = start.arrays["replay"][0] if start else np.zeros((0, 2), np.int64)
        self._callbacks = [callback for callback in callbacks if isinstance(callback, Callback)]
        for callback in self._callbacks:
            callback._online_job = self
        reader = self.prepare(built)
        own = [name for callback in self._callbacks for name in callback.columns]
        self.columns = list(dict.fromkeys(["return", "length", "success", *self.columns, *own]))
        self.spec = reader.spec
        self._sampler = CallbackSampler(settings.batch_size or 1)
        buffer = settings.buffer or min(default_buffer_bytes(), setup.guard.watch.budget // 8)
        self._feed = setup.guard.add(
            Feed(setup.pool, reader, self._sampler, ErrorPolicy(), buffer, augment=False)
        )
        self.policy: Policy = TwinPolicy(built.live_twin(), self.needs_raw, encoders=built.encoders)
        self._built = built
        self._first_seed = int(self.rng().integers(*_SEEDS))

    @abstractmethod
    def prepare(self, built: BuiltModel) -> Reader:
        """Set `objective`, and return the reader that makes its batches from `replay.loader`."""

    @abstractmethod
    def action_source(self, number: int) -> ActionSource:
        """How the actions are chosen in the episode with this number."""

    @abstractmethod
    def add_episodes(self, outcomes: Mapping[int, Outcome]) -> int:
        """Put a round's episodes in the replay buffer, and return the number of updates to make."""

    @abstractmethod
    def segments(self) -> Callable[[int], list[Segment]]:
        """A function from an update's index to its windows. It may use only checkpointed state."""

    @property
    def kept(self) -> dict[str, Any]:
        """The algorithm's own JSON values, which checkpoints store."""
        return self.progress.kept

    @property
    def logs(self) -> dict[str, float]:
        return self.progress.logs

    def rng(self, *place: int) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, len(place), *place])

    def batches(self, monitor: Monitor) -> Iterator[Batch | None]:
        """Position 0 of a round collects its episodes, so a stop or a checkpoint can follow straight away."""
        progress = self.progress
        while True:
            if progress.position == 0:
                with monitor.spending("acting"):
                    self._act()
                yield None
            else:
                self._sampler.source = self.segments()
                for _, batch in monitor.timing(
                    self._feed.batches(progress.position - 1, progress.per_epoch - 1)
                ):
                    yield batch

    def results(self) -> dict[str, float]:
        return dict(self.logs)

    def prints_epoch(self) -> bool:
        return self.progress.has_crossed(_LINES, self.settings)

    def position(self) -> str:
        shown = [form.format(self.logs[name]) for name, form in _SHOWN.items() if name in self.logs]
        return "  ".join([f"steps {self.progress.steps:,}", *shown])

    def describe(self) -> dict[str, str]:
        settings, setup = self.settings, self.setup
        limits = {"steps": settings.steps, "episodes": setup.options.episodes}
        length = " or ".join(f"{count:,} {name}" for name, count in limits.items() if count)
        rows = f"windows of {settings.window} steps" if settings.window else "whole episodes"
        return {
            "training": f"{self.command} for {length}, in "
            f"rounds of about {setup.options.round_steps} steps; batches of {settings.batch_size} {rows}; "
            f"{settings.optimizer} {settings.learning_rate:g} {settings.schedule}",
            "RAM": f"budget {format_bytes(setup.guard.watch.budget)}",
        }

    def config(self) -> dict[str, Any]:
        return self.setup.config

    def record(self, run: RunFolder) -> RunRecord:
        description, demos = self.setup.description, self.setup.demos
        return {
            "algorithm": {"name": self.command, "config": self.config(), "has_helper": self.setup.has_helper},
            "classes": {ACTION: description.allowed.shape[-1]} if description.is_discrete else {},
            "sources": [],
            "fields": fields_record(description.seen | {ACTION: description.fields[ACTION]}),
            "own_loader": None,
            "no_loss": None,
            "dataset": {"fingerprint": demos.fingerprint if demos else None},
        }

    def begin(self, run: RunFolder) -> None:
        progress = self.progress
        if not self.replay.restore(self._listed) and progress.position:
            progress.per_epoch = progress.position  # its batches cannot be made, so the round ends here

    def capture(self) -> tuple[dict[str, Any], ArrayLists]:
        return {}, {"replay": [self.replay.capture()]}

    def captured(self) -> None:
        self.replay.captured()

    def finish(
        self, run: RunFolder, measure: MeasureStep, policy: TwinPolicy | None, display: Display
    ) -> str:
        progress = self.progress
        broken = f"; {progress.broken} ended by simulator errors were left out" if progress.broken else ""
        is_over, seed = progress.is_over(self.settings), self.settings.rollout_seed
        remark = remark_if_no_better(self.setup.runner, progress, seed) if is_over else ""
        return (
            f"took {progress.steps:,} steps in {progress.episodes:,} episodes, and made "
            f"{progress.update:,} updates{broken}{remark}"
        )

    def _act(self) -> None:
        """Collect a round's episodes. Nothing is counted until all have ended, so a resume redoes them."""
        progress, runner, first = self.progress, self.setup.runner, self.progress.episodes
        played = self._play()
        whole = {
            first + place: outcome for place, outcome in enumerate(played) if outcome.episode is not None
        }
        steps, self.is_savable = progress.steps, False
        progress.begin_round(len(played), sum(outcome.length for outcome in played))
        progress.broken += len(played) - len(whole)
        verdicts = [runner.succeeded(outcome) for outcome in played]
        self.logs["return"] = float(np.mean([outcome.total for outcome in played]))
        self.logs["length"] = float(np.mean([outcome.length for outcome in played]))
        if self.setup.description.measures_success:
            self.logs["success"] = float(np.mean(list(map(bool, verdicts))))
        for outcome, success in zip(played, verdicts, strict=True):
            steps += outcome.length
            result = {
                "seed": outcome.seed,
                "return": outcome.total,
                "length": outcome.length,
                "success": success,
            }
            for callback in self._callbacks if outcome.episode else ():
                callback.on_episode_end(
                    outcome.episode or {}, result | {"guided_steps": outcome.guided, "steps": steps}
                )
        progress.per_epoch = 1 + (self.add_episodes(whole) if whole else 0)
        self.is_savable = True

    def _play(self) -> list[Outcome]:
        """Run episodes in groups whose size is fixed in advance, so that short episodes are not favoured."""
        progress, setup = self.progress, self.setup
        wanted = min(setup.options.round_steps, (self.settings.steps or math.inf) - progress.steps)
        most = (setup.options.episodes or math.inf) - progress.episodes
        length, played, steps = (
            self.logs.get("length", setup.description.length or wanted / 2),
            list[Outcome](),
            0,
        )
        network = numpy_copy(self._built.model, self._built.signature)
        policy = NoPolicy(self.policy.signature.inputs) if network else self.policy
        slack = 0.5 if wanted == setup.options.round_steps else 0  # in episodes; the last round gets none
        while not played or (len(played) < most and steps + slack * length < wanted):
            count = int(
                min(self.settings.parallel, math.ceil((wanted - steps) / max(length, 1)), most - len(played))
            )
            numbers = range(first := progress.episodes + len(played), first + count)
            configs = [
                EpisodeConfig(
                    self._first_seed + number,
                    action_source=replace(self.action_source(number), network=network),
                )
                for number in numbers
            ]
            played += without_text(setup.runner.collect(policy, configs), self._built.encoders)
            steps += sum(outcome.length for outcome in played[-count:])
            length = steps / len(played)
            if len(played) >= _MOST_BROKEN and not any(outcome.episode for outcome in played[-_MOST_BROKEN:]):
                cause = played[-1].error or played[-1].crash
                raise StreamtrainError(
                    f"{setup.runner.name} failed in {_MOST_BROKEN} episodes in a row: {cause}"
                )
        return played


class Networks(keras.Layer):
    """The model and any other networks that the loss runs, as one trainable layer."""

    def __init__(self, *networks: keras.Layer) -> None:
        super().__init__(name="networks")
        self.networks = list(networks)
        self.built = True

    def learning(self, first: np.ndarray) -> keras.Variable:
        """Add a trainable weight with the initial value `first`."""
        return self.add_weight(shape=first.shape, initializer=lambda shape, dtype: first.astype(dtype))
