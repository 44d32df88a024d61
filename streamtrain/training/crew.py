"""The processes that train one run together: the chief, and any workers on other machines.

The chief does all that a lone process would, and alone writes files. The others load and compute their share
of each batch when it orders them to. Free of TensorFlow, unless there is a cluster to join.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from streamtrain.errors import StreamtrainError
from streamtrain.runs.settings import Settings

PLACEMENT = ("distribute", "cpu_only")  # settings of one start of a run, which a resume does not inherit
_JOBS = ("chief", "worker")


class Crew:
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

    def meet(self, value: Any = None) -> list[Any]:
        """Wait for all, and give each one's plain value, by rank. Raises if one has stopped instead."""
        return [value]

    def chiefs(self, value: Any = None) -> Any:
        """The value of the chief, as an order or as news."""
        return self.meet(value)[0]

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
        everyone = self.meet(facts)
        for rank, theirs in enumerate(everyone):
            for name, value in everyone[0].items():
                if theirs.get(name) != value:
                    raise StreamtrainError(
                        f"worker {rank} differs from the chief in {name}: {theirs.get(name)}, not {value}. "
                        "All must run the same command on the same episodes, and to resume they must all "
                        "see --run-dir."
                    )


def assemble(given: dict[str, Any]) -> Crew:
    """The crew that the given settings ask for. A strategy that is given as `distribute` is taken out."""
    strategy = None if isinstance(given.get("distribute"), str | None) else given.pop("distribute")
    settings = Settings.from_values({name: given.get(name) for name in PLACEMENT})
    config = _tf_config() if settings.distribute == "auto" and strategy is None else None
    hide_gpus_if_asked(settings)
    if strategy is None and config is None and settings.distribute != "slurm":
        return Crew()
    import streamtrain.models  # noqa: F401  (before anything else imports TensorFlow)
    from streamtrain.training import cluster

    if strategy is None and settings.distribute == "slurm":
        config = cluster.slurm_config()
    if config is not None and sum(map(len, config["cluster"].values())) > 1:
        strategy = cluster.join(config)
    return cluster.crew_under(strategy)


def hide_gpus_if_asked(settings: Settings) -> None:
    if settings.cpu_only:
        import streamtrain.models  # noqa: F401
        from streamtrain.training.devices import hide_gpus

        hide_gpus()


def _tf_config() -> dict[str, Any] | None:
    """TensorFlow would wait for ever on some of the mistakes that are refused here."""
    if not (text := os.environ.get("TF_CONFIG", "").strip()):
        return None
    try:
        config = json.loads(text)
        if not config.get("cluster"):
            return None
        jobs, task = config["cluster"], config["task"]
        job, index = task["type"], int(task["index"])
        addresses = [address for own in jobs.values() for address in own]
        if others := [name for name in jobs if name not in _JOBS]:
            raise ValueError(f"every task trains, so its jobs can only be chief and worker, not {others[0]}")
        if len(jobs.get("chief", ())) > 1:
            raise ValueError("it has several chiefs")
        if not 0 <= index < len(jobs.get(job, ())):
            raise ValueError(f"its cluster has no {job} {index}")
        ports = [address.rpartition(":")[2] for address in addresses]
        if not all(port.isdecimal() and 0 < int(port) < 1 << 16 for port in ports):
            raise ValueError("each job must be a list of HOST:PORT")
        if len(set(addresses)) < len(addresses):
            raise ValueError("two tasks have the same address")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise StreamtrainError(
            f'cannot use TF_CONFIG: {cause}. It should read {{"cluster": {{"worker": ["a:2222", "b:2222"]}}, '
            '"task": {"type": "worker", "index": 0}}. To ignore it, give --distribute none.'
        ) from None
    return {"cluster": jobs, "task": {"type": job, "index": index}}
