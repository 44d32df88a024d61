"""Runs a twin as a policy, in TensorFlow."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import tensorflow as tf

from streamtrain.data.fields import Spec
from streamtrain.data.text import TextEncoder
from streamtrain.errors import StreamtrainError
from streamtrain.models.compat import taking_any_shape
from streamtrain.models.twin.actions import acting_places, countdowns
from streamtrain.models.twin.model import Twin, step_specs
from streamtrain.runtime.policy import Policy, State
from streamtrain.runtime.signature import LIMITED_SUFFIX, PLAN_SUFFIX, RAW_SUFFIX, Arrays

_Traced = Callable[[Arrays, State], tuple[Arrays, State]]


class TwinPolicy(Policy):
    """Runs a twin as a policy, through traced functions that are warmed up in advance.

    Args:
        raw: also give each raw output, as `NAME (raw)`.
        spec: the inputs as a reader gives them, if it has shrunk the frames as the twin would.
        deployed: also trace the faster step between chunks, which only pays for a single episode.
        encoders: of the text inputs. Without them, those must be given already encoded.
    """

    def __init__(
        self,
        twin: Twin,
        raw: bool = False,
        spec: Spec | None = None,
        deployed: bool = False,
        encoders: Mapping[str, TextEncoder] | None = None,
    ) -> None:
        signature = replace(twin.signature, remembers=twin._remembers)
        if spec:
            ports = (
                replace(it, shape=spec[it.name].shape, dtype=spec[it.name].dtype.name)
                for it in signature.inputs
            )
            signature = replace(signature, inputs=tuple(ports))
        self._twin, self._raw = twin, raw
        self._countdowns = countdowns(signature, len(twin._memory))
        self._acting = acting_places(signature, len(twin._memory))
        super().__init__(signature, encoders)
        self._whole = self._traced(plans=deployed)
        self._between = self._traced(between=True) if deployed and self._countdowns else self._whole
        self._warm_up(*[self._between] * (self._between is not self._whole))

    @property
    def _most_episodes(self) -> int | None:
        return 1 if self._twin._keeps_state else None

    @property
    def _keeps_own_state(self) -> bool:
        return self._twin._keeps_state

    def _initial_state(self, count: int) -> State:
        if self._twin._keeps_state:
            if count != 1:
                raise StreamtrainError("a twin of your own keeps one state, so it runs one episode at a time")
            self._twin.reset_state()
        return [tf.zeros((count, *part.shape[1:]), part.dtype) for part in self._twin._memory]

    def _step(self, observations: Arrays, state: State) -> tuple[Arrays, State]:
        return self._whole(observations, state)

    def _step_between(self, observations: Arrays, state: State) -> tuple[Arrays, State]:
        return self._between(observations, state)

    def _traced(self, between: bool = False, plans: bool = False) -> _Traced:
        twin, count = self._twin, self._most_episodes
        given, names = step_specs(self.signature, count), list[str]()

        def serve(*tensors: Any) -> tuple[list[Any], list[Any]]:
            step = twin._step(dict(zip(given, tensors, strict=False)), tensors[len(given) :], between=between)
            parts = {"": step.actions, LIMITED_SUFFIX: step.limited}
            parts |= {RAW_SUFFIX: step.raw if self._raw else {}, PLAN_SUFFIX: step.plans if plans else {}}
            results = {name + suffix: it for suffix, part in parts.items() for name, it in part.items()}
            names[:] = results
            return list(results.values()), step.state

        specs = [tf.TensorSpec((count, *part.shape[1:]), part.dtype) for part in twin._memory]
        with taking_any_shape(twin.model):
            function = tf.function(serve, autograph=False).get_concrete_function(*given.values(), *specs)

        def run(observations: Arrays, state: State) -> tuple[Arrays, State]:
            results, state = function(*map(tf.convert_to_tensor, [*map(observations.get, given), *state]))
            return {name: rows.numpy() for name, rows in zip(names, results, strict=True)}, state

        return run
