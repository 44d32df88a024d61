"""Keeps threads that share a policy from mixing their episodes."""

import threading

from streamtrain.errors import StreamtrainError, warn

_ADVICE = "Load one policy for each thread."


class ThreadGuard:
    """Lets one call into a policy at a time. Without `has_state` they queue, since their order is no matter.

    A thread pool may take an episode's steps in turn, so another thread alone is no proof of a fault. Calls
    that overlap are, and so are steps by two threads that each began with a reset. A pool's threads soon take
    a step without one, which gives the warning instead.
    """

    def __init__(self, has_state: bool) -> None:
        self._has_state = has_state
        self._lock = threading.Lock()
        self._own = threading.local()
        self._stepping: threading.Thread | None = None
        self._owner: threading.Thread | None = None  # it has taken a step of this episode, and calls reset()
        self._has_warned = False

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=not self._has_state):
            raise StreamtrainError(
                f"another thread is in a call of this policy, which has one episode. {_ADVICE}"
            )

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def note_reset(self) -> None:
        self._own.resets = True
        self._stepping = self._owner = None

    def note_step(self) -> None:
        if not self._has_state or (thread := threading.current_thread()) is self._stepping:
            return
        if getattr(self._own, "resets", False) and not self._has_warned:
            if self._owner and self._owner is not thread and self._owner.is_alive():
                raise StreamtrainError(f"another thread is running an episode of this policy. {_ADVICE}")
            self._owner = thread
        if self._stepping and self._stepping.is_alive() and not self._has_warned:
            self._has_warned = True
            warn(
                "several threads call this policy, and their steps count as one episode. "
                "If each has its own episode, load one policy for each."
            )
        self._stepping = thread
