"""Policies without a network, whose plans can be worked out by hand."""

import threading

import numpy as np

from streamtrain.runtime.policy import Policy
from streamtrain.runtime.signature import InputPort, Limits, Motion, OutputPort, Signature


def motion(size, **given):
    zeros = (0.0,) * size
    default = {"step": zeros, "gap": zeros, "follows": (), "hold": ("last",) * size, "periods": zeros}
    return Motion(**default | {"quaternions": (), "two_valued": ()} | given)


def limits(size, **given):
    return Limits(**dict.fromkeys(("low", "high", "step", "gap"), (None,) * size) | given)


class Echo(Policy):
    """Gives its inputs back, as the model would get them."""

    def __init__(self, *ports, define=None, **options):
        outputs = tuple(OutputPort(it.name, it.shape, it.dtype, "mse", it.name) for it in ports)
        super().__init__(Signature(ports, outputs, define=define or {}))
        self._configure(**{"seed": None, "strict": False, "bgr": False, "crop": None} | options)

    def _initial_state(self, count):
        return []

    def _step(self, observations, state):
        return dict(observations), state


class Ramp(Policy):
    """From a state `x` it plans the positions x + 1, x + 2... and a velocity of 5.

    Attributes:
        seen: the state of every step so far.
        gate: each plan waits until it can take this semaphore.
    """

    def __init__(self, chunk=8, execute=4, remembers=False, rate=None, **port):
        port.setdefault("motion", motion(2, hold=("last", "zero"), follows=((0, "x", 0),)))
        output = OutputPort("action", (2,), "float32", "mse", "action", chunk=chunk, execute=execute, **port)
        self.seen, self.gate, self.error = [], threading.Semaphore(10**9), None
        super().__init__(Signature((InputPort("x", (1,), "float32"),), (output,), rate, remembers))

    def _initial_state(self, count):
        return []

    def _step_between(self, observations, state):
        self.seen.append(float(observations["x"][0, 0]))
        return {}, state

    def _step(self, observations, state):
        self.gate.acquire()
        if self.error:
            raise self.error
        self._step_between(observations, state)
        positions = observations["x"] + np.arange(1, max(1, self.signature.outputs[0].chunk) + 1, dtype="f4")
        plan = np.stack([positions, np.full_like(positions, 5)], axis=2)
        return {"action": plan[:, 0], "action (plan)": plan}, state
