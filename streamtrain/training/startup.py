"""The start-up of a run, which offline and online training share. It imports TensorFlow only to train."""

import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from streamtrain.envs.runner import EnvRunner
from streamtrain.errors import StreamtrainError
from streamtrain.runs.checkpoints import Checkpoint, Checkpoints
from streamtrain.runs.display import Display
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.mirror import Mirror
from streamtrain.settings.definitions import Settings
from streamtrain.storage.faults import naming_the_open_files_limit
from streamtrain.stream.memory_guard import MemoryGuard, guarded_pool
from streamtrain.stream.pool import Pool
from streamtrain.stream.trace import LoaderTrace
from streamtrain.training.distributed.group import WorkerGroup

if TYPE_CHECKING:
    from streamtrain.training.building import BuiltModel
    from streamtrain.training.job import TrainingJob


def check_resume_flags(resume: bool, allow_changes: bool, run_dir: object) -> None:
    if (resume or allow_changes) and not (resume and run_dir):
        raise StreamtrainError("--resume needs --run-dir" if resume else "--allow-changes needs --resume")


def run_to_resume(
    path: str | os.PathLike[str] | None, command: str, given: Mapping[str, Any], group: WorkerGroup
) -> RunFolder | None:
    """Open the run at `path`, after restoring it from its mirror if need be. None if there is no run yet."""
    mirror = Settings.from_values({"mirror": given.get("mirror")}).mirror
    if path is not None and group.is_chief:
        run = RunFolder(path)
        Mirror(run, mirror or (RunFolder.open(path).settings.mirror if run.has_run else None)).restore()
    group.all_gather()  # the others wait until the chief has restored the folder
    if path is None or not RunFolder(path).has_run:
        return None
    if (run := RunFolder.open(path)).command != command:
        raise StreamtrainError(
            f"{run.path} is a run of `streamtrain {run.command}`, so only that command can resume it. "
            f"To start from its weights, give another --run-dir and --init-from {run.path}"
        )
    return run


def check_folders(run: RunFolder, settings: Settings, resume: bool, is_chief: bool) -> None:
    """Load the record of a resumed run. On the chief, reject a run folder or mirror that is in use."""
    if resume and run.has_run:
        run.record = RunFolder.open(run.path).record
    elif is_chief:
        run.check_unused()
        run.record = {}
    if is_chief:
        Mirror(run, settings.mirror).check()


@dataclass(frozen=True)
class Startup:
    """What a run holds from its start to its end.

    Attributes:
        checkpoint: the one to resume from; None if nothing has been trained yet.
        deadline: the `time.monotonic()` at which `--max-time` stops the training.
    """

    run: RunFolder
    checkpoint: Checkpoint | None
    pool: Pool
    guard: MemoryGuard
    display: Display
    deadline: float

    def train(
        self,
        job: "TrainingJob",
        built: "BuiltModel",
        runners: Sequence[EnvRunner],
        callbacks: Sequence[Any],
        has_objects: bool,
    ) -> Any:
        """Train on the chief, and return the twin. A new run's folder is made only after all checks."""
        from streamtrain.training.session import TrainingSession

        session = TrainingSession(
            job, built, self.pool, self.guard, self.run, self.display, self.checkpoint, runners, has_objects
        )
        with nullcontext() if self.run.record else self.run.claimed():
            return session.run(callbacks, self.deadline)


@contextmanager
def start_up(
    run: RunFolder, settings: Settings, resume: bool, display: Display, is_chief: bool = True
) -> Iterator[Startup]:
    """Lock a resumed run's folder, load its last checkpoint, and start the loader pool."""
    deadline = time.monotonic() + (settings.max_time or math.inf)
    resume = resume and run.has_run
    with naming_the_open_files_limit(), display.noting_warnings(), ExitStack() as stack:
        if resume and is_chief:
            stack.enter_context(run.locked())
        check_folders(run, settings, resume, is_chief)
        checkpoint = _last_checkpoint(run) if resume else None
        pool, guard = stack.enter_context(
            guarded_pool(settings.workers, settings.load_timeout, settings.memory_limit)
        )
        pool.trace = LoaderTrace() if settings.trace_loaders and is_chief else None
        yield Startup(run, checkpoint, pool, guard, display, deadline)


def _last_checkpoint(run: RunFolder) -> Checkpoint | None:
    """None only if nothing has been trained yet, because starting again would overwrite the results."""
    if Checkpoints(run).updates():
        return Checkpoints(run).load()
    if made := run.record["counters"]["update"]:
        raise StreamtrainError(
            f"{run.path} is {run.record['status']}, at update {made}, but its checkpoints are gone, "
            "so it cannot be resumed. Choose another --run-dir."
        )
    return None
