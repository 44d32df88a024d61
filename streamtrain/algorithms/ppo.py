"""Proximal policy optimisation (Schulman et al., 2017), with generalised advantage estimation.

The critic is a separate network, so the policy is the same kind of model as `fit` trains, and deploys alone.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from streamtrain.algorithms.advantages import Episode, centred_advantages, normalized, novelty_advantages
from streamtrain.algorithms.critic import Critic
from streamtrain.algorithms.online_job import Networks, OnlineJob
from streamtrain.algorithms.options import PpoOptions
from streamtrain.data.fields import FieldSpec, image_layout
from streamtrain.data.head_kinds import HEAD_KINDS
from streamtrain.data.reader import Reader
from streamtrain.envs.action_source import ACTION, ActionSource
from streamtrain.envs.simulator import Outcome
from streamtrain.envs.writer import episode_file
from streamtrain.errors import StreamtrainError
from streamtrain.models.binding import predict
from streamtrain.models.layers.core import output_scalings
from streamtrain.stream.sampler import Sampler, Segment
from streamtrain.training.building import BuiltModel
from streamtrain.training.objective import TARGET, Objective, Term
from streamtrain.training.step import EpisodePass

ADVANTAGE, VALUE_TARGET, LOG_PROBABILITY = "advantage", "value_target", "logprob"


class ClippedObjective(Objective):
    def __init__(self, built: BuiltModel, critic: Critic, options: PpoOptions) -> None:
        (self._port,) = built.signature.outputs
        if self._port.noise:
            raise StreamtrainError(
                f"ppo needs the probability of an action, which a {self._port.head} head lacks. Clone "
                "with :mse."
            )
        self._built, self._critic, self._clip = built, critic, options.clip_range
        self.weights = {
            "policy_loss": 1.0,
            "value_loss": options.value_weight,
            "entropy": -options.entropy_weight,
        }
        self.weights |= {"clipped": 0.0, "divergence": 0.0}
        self.trained = Networks(built.model, critic.model)
        self.own_variables = list(critic.model.variables)
        self._log_spread = None
        if not HEAD_KINDS[self._port.head].discrete:
            scaling = output_scalings(built.model).get(ACTION)
            self._unit = np.float32(scaling.unit.numpy() if scaling else 1)
            self._log_spread = self.trained.learning(np.full(self._port.shape, math.log(options.spread)))
            self.own_variables.append(self._log_spread)

    @property
    def spread(self) -> np.ndarray | float:
        return 0.0 if self._log_spread is None else self._unit * np.exp(self._log_spread.numpy())

    def __call__(self, batch: Mapping[str, Any], training: bool) -> tuple[dict[str, Term], dict[str, Any]]:
        places = tf.where(batch[TARGET])
        log_probability, entropy, value = (tf.gather_nd(it, places) for it in self.evaluate(batch))
        old, advantage, target = (
            tf.gather_nd(batch[it], places) for it in (LOG_PROBABILITY, ADVANTAGE, VALUE_TARGET)
        )
        ratio = tf.exp(log_probability - old)
        within = tf.clip_by_value(ratio, 1 - self._clip, 1 + self._clip)
        terms = {
            "policy_loss": -tf.minimum(ratio * advantage, within * advantage),
            "value_loss": self._critic.loss(value, target),
            "entropy": entropy,
            "clipped": tf.cast(ratio != within, tf.float32),
            "divergence": ratio - 1 - (log_probability - old),
        }
        return {name: Term(values, places[:, 0]) for name, values in terms.items()}, {}

    def evaluate(self, batch: Mapping[str, Any]) -> list[Any]:
        """The action's log-probability, the policy's entropy and the critic's value, each `[B, T]`.

        The policy runs without dropout, as when it acted. Otherwise the ratio would not start at 1.
        """
        raw = tf.cast(predict(self._built.model, self._built.signature, batch, False)[ACTION], tf.float32)
        value = self._critic(batch)
        if self._log_spread is None:
            if self._port.head == "binary":  # each flag is a choice between two classes
                raw = tf.stack([tf.zeros_like(raw), raw], -1)
            legal = tf.math.is_finite(raw)
            logs = tf.where(legal, tf.nn.log_softmax(tf.where(legal, raw, -1e9)), 0.0)
            chosen = tf.reduce_sum(logs * tf.one_hot(batch[ACTION], raw.shape[-1]), -1)
            entropy = -tf.reduce_sum(tf.exp(logs) * logs, -1)
        else:
            distance = (tf.cast(batch[ACTION], tf.float32) - raw) / (self._unit * tf.exp(self._log_spread))
            chosen = -tf.square(distance) / 2 - self._log_spread - math.log(math.tau) / 2
            entropy = tf.zeros_like(raw) + self._log_spread + math.log(math.tau * math.e) / 2
        axes = list(range(2, len(chosen.shape)))
        return [tf.reduce_sum(chosen, axes), tf.reduce_sum(entropy, axes), value]


class Ppo(OnlineJob):
    objective: ClippedObjective
    needs_raw = True

    def prepare(self, built: BuiltModel) -> Reader:
        env = self.setup.description
        self._critic = Critic(env, self.settings, self.setup.options.critic_units)
        self.objective = ClippedObjective(built, self._critic, self.setup.options)
        spec = env.seen | {ACTION: env.fields[ACTION]}
        self._evaluate = EpisodePass(self.objective.trained, self.objective.evaluate, spec)
        number = FieldSpec((), np.dtype("float32"))
        return Reader(
            self.replay.loader, spec | dict.fromkeys((ADVANTAGE, VALUE_TARGET, LOG_PROBABILITY), number)
        )

    def action_source(self, number: int) -> ActionSource:
        return ActionSource(spread=self.objective.spread)

    def add_episodes(self, outcomes: Mapping[int, Outcome]) -> int:
        options, episodes = self.setup.options, [outcome.episode or {} for outcome in outcomes.values()]
        log_probabilities, _, values = zip(*self._evaluate(episodes), strict=True)
        found, shift = centred_advantages(episodes, values, options.discount, options.gae_lambda)
        targets = [own + value[:-1] + shift for own, value in zip(found, values, strict=True)]
        self._critic.rescale(np.concatenate(targets), shift)
        self.replay.evict(0, before=min(outcomes))
        added = zip(self._to_learn_from(episodes, found), targets, log_probabilities, strict=True)
        for (number, outcome), episode, (advantage, target, logs) in zip(
            outcomes.items(), episodes, added, strict=True
        ):
            fields = {ADVANTAGE: advantage, VALUE_TARGET: target, LOG_PROBABILITY: logs[:-1]}
            episode |= {name: rows.astype(np.float32) for name, rows in fields.items()}
            self.replay.add(number, episode, outcome.length)
        return options.passes * self._windows().batches_per_epoch

    def _to_learn_from(self, episodes: Sequence[Episode], found: list[np.ndarray]) -> list[np.ndarray]:
        """The normalised advantages. If a round shows only the worst outcome so far, novelty is added."""
        options, env, kept = self.setup.options, self.setup.description, self.kept
        returns = [float(episode["reward"].sum()) for episode in episodes]
        lowest, highest = kept.get("returns", (math.inf, -math.inf))
        lowest, highest = kept["returns"] = [min(lowest, *returns), max(highest, *returns)]
        is_flat = np.ptp(np.concatenate([episode["reward"] for episode in episodes])) == 0
        if not (is_flat and max(returns) == lowest and options.novelty_weight):
            return normalized(found)
        vectors = [
            name
            for name, it in env.inputs.items()
            if name not in (*env.ids, *env.encoders) and not image_layout(name, it)
        ]
        novelty = novelty_advantages(episodes, vectors, options.discount * options.gae_lambda)
        weight = 0 if self.settings.init_from else options.novelty_weight  # it would undo the demonstrations
        # Until two returns have differed, the critic's advantages are only its own errors.
        return [
            (highest > lowest) * own + weight * new
            for own, new in zip(normalized(found), normalized(novelty), strict=True)
        ]

    def segments(self) -> Callable[[int], list[Segment]]:
        return self._windows().batch

    def _windows(self) -> Sampler:
        lengths = self.replay.lengths
        return Sampler(
            list(map(episode_file, lengths)),
            self.settings.batch_size or 1,
            seed=int(self.rng(self.progress.epochs).integers(2**32)),
            window=self.settings.window or max(lengths.values()),
            lengths=list(lengths.values()),
            lead=self.settings.lead,
        )
