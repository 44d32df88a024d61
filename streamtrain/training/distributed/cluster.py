"""Training on several machines: joining the cluster, exchanging messages, and detecting a lost worker."""

import contextlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from streamtrain.errors import LostWorkerError, StreamtrainError
from streamtrain.models.compat import slurm_tasks, tensorflow_has_started
from streamtrain.training.distributed.devices import gpu_count
from streamtrain.training.distributed.group import WorkerGroup
from streamtrain.training.distributed.rendezvous import await_others, limited_handshake
from streamtrain.training.signals import SignalledError, exception_for, signal_behind
from streamtrain.training.step import cause_of

_REPORT_SECONDS = 20.0  # how long a failed worker waits for the others to receive its error
_FRAME_BYTES = 2048  # messages are sent in frames of this size, so all use the same collective operation
_COLLECTIVE_KEY = 1 << 20  # far above the keys that strategies assign
_SLURM_PORTS = range(20_000, 30_000, 16)  # the first port of each job, with room for several tasks on a node
_CONNECTION_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)


def slurm_config() -> dict[str, Any]:
    """The equivalent of TF_CONFIG for this task of a Slurm job step."""
    # SlurmClusterResolver is not used, because it sorts the hosts as text and so puts node10 before node9.
    try:
        first = _SLURM_PORTS[int(os.environ["SLURM_JOB_ID"]) % len(_SLURM_PORTS)]
        hosts = slurm_tasks(os.environ["SLURM_STEP_NODELIST"], os.environ["SLURM_STEP_TASKS_PER_NODE"])
        addresses = [f"{host}:{first + task}" for host, count in hosts for task in range(count)]
        index = int(os.environ["SLURM_PROCID"])
    except (KeyError, ValueError) as error:
        cause = f"{error} is not set" if isinstance(error, KeyError) else error
        raise StreamtrainError(f"--distribute slurm is for a command that srun starts, but {cause}") from None
    return {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}


def join(config: dict[str, Any]) -> tf.distribute.Strategy:
    return _joined(json.dumps(config))


@cache  # a process can join only once
def _joined(config: str) -> tf.distribute.Strategy:
    jobs, task = json.loads(config).values()
    if tensorflow_has_started():
        raise StreamtrainError(
            "cannot join the cluster, since TensorFlow is in use already. Give Trainer a function that "
            "builds the model; or make a MultiWorkerMirroredStrategy at the start of the program, and give "
            "it as `distribute`."
        )
    await_others(jobs[task["type"]][task["index"]], _addresses(jobs))
    # gRPC would try to reach the others through a web proxy, if one is set.
    os.environ.setdefault("no_grpc_proxy", ",".join(it.rpartition(":")[0] for it in _addresses(jobs)))
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(jobs),
        task_type=task["type"],
        task_id=task["index"],
        num_accelerators={"GPU": gpu_count()},
    )
    try:
        with limited_handshake(_addresses(jobs)):
            return tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except tf.errors.OpError as error:
        raise LostWorkerError(f"cannot join the cluster: {cause_of(error)}") from None


def group_for(strategy: Any) -> WorkerGroup:
    if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        group = Cluster(strategy)
        return group if group.size > 1 else WorkerGroup(strategy)
    if not isinstance(strategy, tf.distribute.MirroredStrategy | None):
        raise StreamtrainError(
            "`distribute` is auto, slurm, none, a MirroredStrategy or a MultiWorkerMirroredStrategy, "
            f"not {type(strategy).__name__}"
        )
    return WorkerGroup(strategy)


def _addresses(jobs: dict[str, list[str]]) -> list[str]:
    """The workers' addresses, in order of rank."""
    return [*jobs.get("chief", ()), *jobs.get("worker", ())]


class Cluster(WorkerGroup):
    """The workers of a run on several machines.

    Messages are JSON, sent by collective operations. TensorFlow's heartbeats end a wait for a dead worker.
    """

    def __init__(self, strategy: tf.distribute.MultiWorkerMirroredStrategy) -> None:
        super().__init__(strategy)
        resolver = strategy.cluster_resolver
        jobs = resolver.cluster_spec().as_dict()
        self._addresses = _addresses(jobs)
        self.size = len(self._addresses)
        self.rank = (resolver.task_id or 0) + (resolver.task_type == "worker") * len(jobs.get("chief", ()))
        self._device = f"/job:{resolver.task_type}/task:{resolver.task_id}/device:CPU:0"
        self._has_stopped = False

    def all_gather(self, value: Any = None) -> list[Any]:
        with self.watching():
            everyone = self._exchange({"value": value})
        for rank, message in enumerate(everyone):
            if "value" not in message:
                self._has_stopped = True
                if message["signal"]:
                    raise SignalledError(message["signal"])
                kind = StreamtrainError if message["is_user_error"] else LostWorkerError
                raise kind(f"{self._name(rank)} has stopped: {message['error']}")
        return [message["value"] for message in everyone]

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            with self.watching():
                yield
        except BaseException as error:
            self._report_failure(error)
            if isinstance(error, SignalledError):
                raise exception_for(error.number) from None
            raise

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except _CONNECTION_ERRORS as error:
            self._has_stopped = True
            raise LostWorkerError(
                f"another worker has ended or cannot be reached, so {self._name(self.rank)} stops too; that "
                "one's output may say why. Start all again with --resume, on any number of workers. "
                f"TensorFlow says: {cause_of(error)}"
            ) from None

    def _report_failure(self, error: BaseException) -> None:
        if self._has_stopped:
            return
        self._has_stopped, is_user_error = True, isinstance(error, StreamtrainError)
        text = str(error) if is_user_error else f"{type(error).__name__}: {error}"
        with contextlib.suppress(tf.errors.OpError):
            message = {"error": text, "is_user_error": is_user_error, "signal": signal_behind(error)}
            self._exchange(message, _REPORT_SECONDS)

    def _name(self, rank: int) -> str:
        return f"{f'worker {rank}' if rank else 'the chief'} ({self._addresses[rank]})"

    def _exchange(self, message: dict[str, Any], seconds: float = 0.0) -> list[dict[str, Any]]:
        """Gather every worker's message, as one line of JSON each. `seconds` is the timeout; 0 for none."""
        text = json.dumps([self.rank, message], separators=(",", ":")).encode() + b"\n"
        received = [b""] * self.size
        while not all(b"\n" in part for part in received):
            frame, text = text[:_FRAME_BYTES].ljust(_FRAME_BYTES), text[_FRAME_BYTES:]
            with tf.device(self._device):
                frames = tf.raw_ops.CollectiveGatherV2(
                    input=np.frombuffer(frame, np.int32)[None],
                    group_size=self.size,
                    group_key=_COLLECTIVE_KEY,
                    instance_key=_COLLECTIVE_KEY,
                    ordering_token=[],
                    timeout_seconds=seconds,
                )
            received = [part + row.tobytes() for part, row in zip(received, frames.numpy(), strict=True)]
        by_rank = dict(map(json.loads, received))
        return [by_rank[rank] for rank in range(self.size)]
