"""The processes that train one run together: the chief, and any workers on other machines.

The chief does all that a lone process would, and alone writes files. The others load and compute their share
of each batch when it orders them to. Free of TensorFlow, unless there is a cluster to join.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from streamtrain.errors import StreamtrainError

PLACEMENT = ("distribute", "cpu_only")  # settings of one start of a run, which a resume does not inherit


class WorkerGroup:
    """A process on its own. `Cluster` is the same with company.

    Attributes:
        strategy: TensorFlow's, if that is settled already.
    """

    rank, size = 0, 1

    def __init__(self, strategy: Any = None) -> None:
        self.strategy = strategy

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: Any = None) -> list[Any]:
        """Wait for all, and give each one's plain value, by rank. Raises if one has stopped instead."""
        return [value]

    def broadcast(self, value: Any = None) -> Any:
        """The value of the chief, as an order or as news."""
        return self.all_gather(value)[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Whatever stops this process within the block stops the others too, and they are told why."""
        yield

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around work that needs the others, so that the loss of one is reported as such."""
        yield

    def check_alike(self, facts: Mapping[str, Any]) -> None:
        """Refuse to go on unless all have the same values, which are given by what to call them."""
        everyone = self.all_gather(facts)
        for rank, theirs in enumerate(everyone):
            for name, value in everyone[0].items():
                if theirs.get(name) != value:
                    raise StreamtrainError(
                        f"worker {rank} differs from the chief in {name}: {theirs.get(name)}, not {value}. "
                        "All must run the same command on the same episodes, and to resume they must all "
                        "see --run-dir."
                    )
