"""Double Q-learning (van Hasselt et al., 2016) on traces with burn-in (Kapturowski et al., 2019).

The model's logits are the Q-values, so its twin acts greedily.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from streamtrain.algorithms.online_job import Networks, OnlineJob
from streamtrain.algorithms.options import DqnOptions
from streamtrain.data.reader import Reader
from streamtrain.envs.action_source import ACTION, EXECUTED, ActionSource
from streamtrain.envs.simulator import Outcome
from streamtrain.models.binding import predict
from streamtrain.models.interception import layers_of
from streamtrain.models.saving import copy_model
from streamtrain.stream.sampler import Segment
from streamtrain.training.building import BuiltModel
from streamtrain.training.objective import REAL, TARGET, Objective, Term

_RECENT = 20  # the guide's probability depends on the success of this many unaided episodes
_NEWEST_SHARE = 4  # one in this many traces of a batch is from the latest round


class DoubleQ(Objective):
    def __init__(self, built: BuiltModel, options: DqnOptions) -> None:
        self._model, self._signature, self._options = built.model, built.signature, options
        heads = [it for it in layers_of(built.model, keras.layers.Dense) if it.name == f"{ACTION}_head"]
        self._offset = heads[0].bias if built.is_default and heads and not options.huber else None
        self.target = copy_model(built.model)
        self.target.trainable = False
        self.weights = {"q_loss": 1.0, "q_value": 0.0, "q_target": 0.0}
        self.trained = Networks(built.model, self.target)
        self.own_variables = self.target.weights
        self._pairs = list(zip(self.target.weights, built.model.weights, strict=True))

    def refresh_target(self) -> None:
        for copy, weight in self._pairs:
            copy.assign(weight)

    def __call__(self, batch: Mapping[str, Any], training: bool) -> tuple[dict[str, Term], dict[str, Any]]:
        """The loss on each step that terminates or has a next observation, as a truncated step does."""
        values = predict(self._model, self._signature, batch, training)[ACTION]
        target_values = predict(self.target, self._signature, batch, False)[ACTION]
        counted = batch[TARGET] & (batch["terminated"] | _next(batch[REAL]))
        places = tf.where(counted)
        best = tf.gather(target_values, tf.argmax(values, -1), batch_dims=2)
        target = tf.gather_nd(self._returns(batch, best, counted), places)
        executed = tf.cast(tf.gather_nd(batch[EXECUTED], places), tf.int32)
        value = tf.gather(tf.gather_nd(values, places), executed, batch_dims=1)
        error = value - tf.stop_gradient(target)
        if training and self._offset is not None:  # for the reason that `centred_advantages` gives
            common = tf.stop_gradient(
                tf.math.divide_no_nan(tf.reduce_sum(error), tf.reduce_sum(tf.ones_like(error)))
            )
            self._offset.assign_sub(common * tf.ones_like(self._offset))
            error -= common
        error = tf.abs(error)
        slope = tf.minimum(error, 1.0) if self._options.huber else error
        terms = {"q_loss": slope * (error - slope / 2), "q_value": value, "q_target": target}
        return {name: Term(found, places[:, 0]) for name, found in terms.items()}, {}

    def _returns(self, batch: Mapping[str, Any], best: Any, counted: Any) -> Any:
        """The `[B, T]` targets of Q(lambda) (Peng and Williams, 1996), from each step's `best` value."""
        discount = self._options.discount
        one_step = tf.cast(batch["reward"], tf.float32) + discount * tf.where(
            batch["terminated"], 0.0, _next(best)
        )
        if not self._options.trace_decay:
            return one_step
        steps = tf.range(tf.shape(best)[1])
        later = tf.cast(steps[:, None] - steps, tf.float32)
        weights = tf.where(later > 0, (discount * self._options.trace_decay) ** tf.abs(later), 0.0)
        return one_step + tf.matmul(tf.where(counted, one_step - best, 0.0), weights)


def _next(sequences: Any) -> Any:
    return tf.concat([sequences[:, 1:], tf.zeros_like(sequences[:, :1])], axis=1)


class Dqn(OnlineJob):
    objective: DoubleQ
    columns: Sequence[str] = (
        "unaided_success",
        "unaided_episodes",
        "unaided_wins",
        "guided_steps",
        "guide_chance",
        "epsilon",
        "replay_steps",
    )

    def prepare(self, built: BuiltModel) -> Reader:
        env, options, kept = self.setup.description, self.setup.options, self.kept
        self.columns = (*self.columns, *["agreement"] * self.setup.has_helper)
        self.objective = DoubleQ(built, options)
        if kept.get("asked_period") != options.target_period:  # otherwise keep a value that a callback set
            kept["asked_period"] = kept["target_period"] = options.target_period
        self.progress.kept = {"recent": [], "streak": 0, "copied_at": 0, "owed": 0} | kept
        fields = {name: env.fields[name] for name in (EXECUTED, "reward", "terminated")}
        return Reader(self.replay.loader, env.seen | fields)

    def action_source(self, number: int) -> ActionSource:
        """The guide's probability applies per episode and then per step, so some episodes are unaided."""
        chance = self._guide_chance()
        aided = self.rng(number).random() < chance
        noise, repeat = self._epsilon(self.progress.steps), self.setup.options.longest_repeat
        return ActionSource(expert_share=chance if aided else 0.0, noise=noise, longest_repeat=repeat)

    def add_episodes(self, outcomes: Mapping[int, Outcome]) -> int:
        options, kept, replay = self.setup.options, self.kept, self.replay
        self.logs.update(guide_chance=self._guide_chance(), epsilon=self._epsilon(self.progress.steps_before))
        for number, outcome in outcomes.items():
            replay.add(number, outcome.episode or {}, outcome.length)
            self._count(outcome)
        if advised := sum(outcome.advised for outcome in outcomes.values()):
            self.logs["agreement"] = sum(outcome.agreed for outcome in outcomes.values()) / advised
        replay.evict(options.replay_steps, before=max(outcomes))
        self.logs["replay_steps"] = replay.steps
        if replay.steps + replay.demo_steps < min(options.learn_after, options.replay_steps // 2):
            return 0
        updates, kept["owed"] = divmod(
            kept["owed"] + sum(it.length for it in outcomes.values()), options.update_every
        )
        return max(1, updates)

    def segments(self) -> Callable[[int], list[Segment]]:
        window, count = self.settings.window or 0, self.settings.batch_size or 1
        newest = self.replay.traces(
            window, self.settings.lead, final=True, since=self.progress.episodes_before
        )
        every, share = self.replay.traces(window, self.settings.lead, final=True), count // _NEWEST_SHARE

        def batch(index: int) -> list[Segment]:
            rng, fresh = self.rng(self.progress.epochs, index), max(share, int(index == 0))
            return newest.draw(fresh, rng) + every.draw(count - fresh, rng)

        return batch

    def note_update(self) -> None:
        if self.progress.update - self.kept["copied_at"] >= self.kept["target_period"]:
            self.objective.refresh_target()
            self.kept["copied_at"] = self.progress.update

    def _epsilon(self, steps: int) -> float:
        options = self.setup.options
        left = max(0.0, 1 - steps / options.explore_steps) if options.explore_steps else 0.0
        return options.epsilon + (1 - options.epsilon) * left

    def _guide_chance(self) -> float:
        return (
            self.setup.options.guide_share * (1 - sum(self.kept["recent"]) / _RECENT) * self.setup.has_helper
        )

    def _count(self, outcome: Outcome) -> None:
        kept, logs, unaided = self.kept, self.logs, not outcome.guided
        won = unaided and bool(self.setup.runner.succeeded(outcome))
        for name, more in (
            ("guided_steps", outcome.guided),
            ("unaided_episodes", unaided),
            ("unaided_wins", won),
        ):
            logs[name] = logs.get(name, 0) + more
        if unaided and self.setup.description.measures_success:
            kept["recent"] = [*kept["recent"], won][-_RECENT:]
            kept["streak"] = kept["streak"] + 1 if won else 0
            logs["unaided_success"] = sum(kept["recent"]) / len(kept["recent"])
            if kept["streak"] >= (self.progress.streak or math.inf):
                self.progress.end(self.settings)
