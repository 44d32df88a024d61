"""Answers the requests of one connection, which is one episode of the policy."""

import time
from collections.abc import Callable, Mapping
from typing import Any, get_args

import numpy as np

from streamtrain.data.defaults import role
from streamtrain.data.selection import Selection, joined, parse_joined
from streamtrain.errors import StreamtrainError, unknown
from streamtrain.runtime.messages import OWN_KEY, PROTOCOL_VERSION, Codec
from streamtrain.runtime.observations import check_is_dict, unnested, with_definitions
from streamtrain.runtime.policy import Answer, Call, Policy
from streamtrain.runtime.signature import Arrays

_PROMPT = "prompt"  # the key under which openpi's clients send the instruction


class Service:
    """A policy, and how it is presented to openpi's clients.

    Args:
        observations: for a field of the policy, where it is among a client's keys.
        action: the outputs that are joined into `actions`. Default: the action, or else all of them.
        single_step: answer with one step although the policy could give a chunk.

    Attributes:
        steps: the length of `actions`. It is 1 for a policy that remembers, so that it sees every step.
        prompted: the text input that gets a client's `prompt`, if there is one.
    """

    def __init__(
        self, policy: Policy, observations: Mapping[str, str], action: str | None, single_step: bool
    ) -> None:
        self.policy, self.observations, signature = policy, observations, policy.signature
        inputs = [port.name for port in signature.inputs if port.name not in signature.define]
        for name in observations:
            if name not in inputs and not any(name in text for text in signature.define.values()):
                raise StreamtrainError(f"--observations: {unknown('input', name, inputs)}")
        self.prompted = next((port.name for port in signature.inputs if port.text), None)
        self.steps = 1 if single_step or signature.remembers else signature.horizon
        names = [port.name for port in signature.outputs]
        try:
            default = [name for name in names if role(name) == "action"] or names
            self.parts = parse_joined(action, names) if action else tuple(map(Selection, default))
            self.size = self.joined(
                {port.name: np.zeros((1, *port.shape)) for port in signature.outputs}
            ).size
        except StreamtrainError as error:
            raise StreamtrainError(f"--action: {error}") from None
        self.codec = Codec()
        metadata = {
            "action_horizon": self.steps,
            "action_dim": self.size,
            "execute": min(self.steps, *(port.execute for port in signature.outputs)),
            "rate": signature.rate,
            OWN_KEY: {"version": PROTOCOL_VERSION, "signature": signature.to_json()},
        }
        self.greeting = self.codec.pack(metadata)

    def joined(self, outputs: Arrays) -> np.ndarray:
        """The `[steps, size]` actions in `[steps, ...]` outputs."""
        return joined(self.parts, {name: rows.reshape(len(rows), -1) for name, rows in outputs.items()})


class Session:
    """`log` gets each warning, which the client gets too."""

    def __init__(self, service: Service, log: Callable[[str], None]) -> None:
        self._service, self._log = service, log
        self._policy = service.policy._fork()
        self._warnings: list[str] = []
        self._policy._warn = self._warnings.append

    def reply(self, data: bytes | str) -> bytes:
        """The reply to a request. A `StreamtrainError` leaves the episode as it was."""
        request = self._service.codec.unpack(data)
        reply = self._for_own_client(request) if OWN_KEY in request else self._for_openpi(request)
        if self._warnings:
            reply["warnings"] = list(self._warnings)
            while self._warnings:
                self._log(f"warning: {self._warnings.pop(0)}")
        return self._service.codec.pack(reply)

    def _for_openpi(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        service, began = self._service, time.perf_counter()
        if (
            service.prompted
            and _PROMPT in observation
            and service.prompted not in dict(unnested(observation))
        ):
            observation = {**observation, service.prompted: observation[_PROMPT]}
        answer = self._answer("plan" if service.steps > 1 else "step", observation)
        outputs, limited = answer if service.steps > 1 else answer.as_plan()
        masks = {name: limited.get(name, np.zeros(rows.shape, bool)) for name, rows in outputs.items()}
        return {
            "actions": service.joined(outputs),
            "limited": service.joined(masks),
            "server_timing": {"infer_ms": (time.perf_counter() - began) * 1000},
        }

    def _for_own_client(self, request: Mapping[str, Any]) -> dict[str, Any]:
        own = request[OWN_KEY]
        call = own.get("call") if isinstance(own, dict) else None
        if not isinstance(call, str) or call not in ("reset", *get_args(Call)):
            raise StreamtrainError(f"the key {OWN_KEY!r} is reserved for streamtrain's own client")
        if call == "reset":
            self._policy._begin(own.get("seed"))
            return {}
        answer = self._answer(call, request.get("observation"))
        return (Answer({}, {}) if call == "observe" else answer)._asdict()

    def _answer(self, call: Any, observation: Any) -> Answer:
        check_is_dict(self._policy.signature, observation)
        if self._service.observations:
            observation = with_definitions(observation, self._service.observations)
        return self._policy._take([(call, observation)])
