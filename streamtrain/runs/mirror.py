"""A second copy of a run, on storage that outlives the machine. The copy is itself a run folder."""

import shutil
from pathlib import Path

from streamtrain.errors import StreamtrainError, warn
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.folder import REPLAY, RunFolder
from streamtrain.storage.atomic import atomic_file, remove_temporary_files, writing


class Mirror:
    def __init__(self, run: RunFolder, path: str | None) -> None:
        self._run = run
        self._copy = RunFolder(path) if path and Path(path).resolve() != run.path.resolve() else None
        self._failing = False

    def check(self) -> None:
        """Reject a mirror folder that holds anything but this run."""
        if self._copy is None:
            return
        if self._copy.path.resolve().is_relative_to(self._run.path.resolve()):
            raise StreamtrainError("--mirror must lie outside the run folder")
        if not self._copy.has_run:
            self._copy.check_unused("--mirror")
        elif RunFolder.open(self._copy.path).record.get("id") != self._run.record.get("id"):
            raise StreamtrainError(
                f"{self._copy.path} holds another run. Choose another --mirror, or pass --resume."
            )

    def restore(self) -> None:
        """Copy the mirror back if the run folder is missing or older, as when a job changes machines."""
        run, copy = self._run, self._copy
        if copy is None or not copy.has_run:
            return
        marker = run / ".restoring"  # so that an interrupted restore is repeated
        if run.has_run:
            same = RunFolder.open(run.path).record["id"] == RunFolder.open(copy.path).record["id"]
            if not same or (_newest(run) >= _newest(copy) and not marker.exists()):
                return
        elif not marker.exists():
            run.check_unused()
        with run.locked(), writing(marker):
            marker.touch()
            _synchronize(copy.path, run.path)
            _copy_changed(copy / "run.json", run / "run.json")
            marker.unlink()

    def update(self) -> None:
        """Copy what has changed. A failure is only a warning, and the next checkpoint tries again."""
        if self._copy is None:
            return
        try:
            _copy_changed(self._run / "run.json", self._copy / "run.json")  # first, to mark it as ours
            _synchronize(self._run.path, self._copy.path)
            self._failing = False
        except StreamtrainError as error:
            if not self._failing:
                warn(f"the mirror is behind, and will be tried again at the next checkpoint: {error}")
            self._failing = True


def _newest(run: RunFolder) -> int:
    return max(Checkpoints(run).updates(), default=-1)


def _synchronize(source: Path, target: Path) -> None:
    """Copy everything but run.json. Checkpoints come last, since they refer to the other files."""
    with writing(target):
        remove_temporary_files(target)
        files = [path for path in source.rglob("[!.]*") if path.is_file() and path != source / "run.json"]
        for file in sorted(
            files, key=lambda path: (path.parent.name == "checkpoints" and path.suffix == ".npz", path)
        ):
            _copy_changed(file, target / file.relative_to(source))
        for file in [
            *target.glob("checkpoints/*.npz"),
            *target.glob("tensorboard/*"),
            *target.glob(f"{REPLAY}/*"),
        ]:
            if not (source / file.relative_to(target)).exists():
                file.unlink()


def _copy_changed(source: Path, target: Path) -> None:
    with writing(target):
        if not target.exists() or _stamp(source) != _stamp(target):
            with atomic_file(target) as temporary:
                shutil.copy2(source, temporary)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
