"""Chooses the worker group and the devices that the settings and TF_CONFIG ask for."""

import json
import os
from typing import Any

from streamtrain.errors import StreamtrainError
from streamtrain.settings.definitions import Settings
from streamtrain.settings.options import Role
from streamtrain.training.distributed.group import WorkerGroup

_JOBS = ("chief", "worker")


def form_group(given: dict[str, Any]) -> WorkerGroup:
    """Form the worker group. If `given["distribute"]` is a strategy object, it is removed from `given`."""
    strategy = None if isinstance(given.get("distribute"), str | None) else given.pop("distribute")
    settings = Settings.from_values({name: given.get(name) for name in Settings.names(Role.PLACEMENT)})
    config = _tf_config() if settings.distribute == "auto" and strategy is None else None
    hide_gpus_if_asked(settings)
    if strategy is None and config is None and settings.distribute != "slurm":
        return WorkerGroup()
    import streamtrain.models  # noqa: F401  (before anything else imports TensorFlow)
    from streamtrain.training.distributed import cluster

    if strategy is None and settings.distribute == "slurm":
        config = cluster.slurm_config()
    if config is not None and sum(map(len, config["cluster"].values())) > 1:
        strategy = cluster.join(config)
    return cluster.group_for(strategy)


def hide_gpus_if_asked(settings: Settings) -> None:
    if settings.cpu_only:
        import streamtrain.models  # noqa: F401
        from streamtrain.training.distributed.devices import hide_gpus

        hide_gpus()


def _tf_config() -> dict[str, Any] | None:
    """Read and check TF_CONFIG. TensorFlow would wait for ever on some of the mistakes rejected here."""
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
