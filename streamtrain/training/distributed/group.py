"""The processes that train one run together: the chief, and any workers on other machines.

The chief runs the training loop, and only the chief writes files. The other workers load and compute their
part of each batch when it tells them to. This module does not import TensorFlow.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from streamtrain.errors import StreamtrainError


class WorkerGroup:
    """The training processes of a run. This class is the single-process case; `Cluster` spans machines.

    Attributes:
        strategy: the `tf.distribute` strategy, if the user gave one or a cluster was joined.
    """

    rank, size = 0, 1

    def __init__(self, strategy: Any = None) -> None:
        self.strategy = strategy

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: Any = None) -> list[Any]:
        """Wait for every worker, and return each one's JSON value by rank. Raises if one has stopped."""
        return [value]

    def broadcast(self, value: Any = None) -> Any:
        """Send the chief's value to every worker, and return it."""
        return self.all_gather(value)[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If this process fails within the block, stop the other workers too and tell them why."""
        yield

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Report a broken connection within the block as the loss of another worker."""
        yield

    def check_alike(self, facts: Mapping[str, Any]) -> None:
        """Raise unless all workers have the same `facts`. The keys name them in the error's message."""
        everyone = self.all_gather(facts)
        for rank, theirs in enumerate(everyone):
            for name, value in everyone[0].items():
                if theirs.get(name) != value:
                    raise StreamtrainError(
                        f"worker {rank} differs from the chief in {name}: {theirs.get(name)}, not {value}. "
                        "All must run the same command on the same episodes, and to resume they must all "
                        "see --run-dir."
                    )
