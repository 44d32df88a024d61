"""A second copy of a run, on storage that outlives the machine. It is a run folder in its own right."""

import shutil
from pathlib import Path

from streamtrain.errors import StreamtrainError, warn
from streamtrain.runs.files import publishing, remove_drafts, writing
from streamtrain.runs.folder import RunFolder


class Mirror:
    def __init__(self, run: RunFolder, path: str | None) -> None:
        self._run = run
        self._copy = RunFolder(path) if path and Path(path).resolve() != run.path.resolve() else None
        self._failing = False

    def check(self) -> None:
        """Refuse a place that holds anything but this run."""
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
        """Bring the run back if its own folder has been lost, as with a pre-empted machine's disk."""
        if self._copy is not None and self._copy.has_run and not self._run.has_run:
            self._run.check_unused()
            with self._run.locked():
                _synchronize(self._copy.path, self._run.path)
                _copy_changed(self._copy.path / "run.json", self._run / "run.json")

    def update(self) -> None:
        """A mirror that fails must not end the run: it is reported, and tried again next time."""
        if self._copy is None:
            return
        try:
            _copy_changed(self._run / "run.json", self._copy / "run.json")  # first, to mark it as ours
            _synchronize(self._run.path, self._copy.path)
            self._failing = False
        except StreamtrainError as error:
            if not self._failing:
                warn(f"the mirror is behind: {error}")
            self._failing = True


def _synchronize(source: Path, target: Path) -> None:
    """Everything but run.json. Checkpoints come last, since they refer to the other files."""
    with writing(target):
        remove_drafts(target)
        files = [path for path in source.rglob("[!.]*") if path.is_file() and path != source / "run.json"]
        for file in sorted(files, key=lambda path: (path.suffix == ".npz", path)):
            _copy_changed(file, target / file.relative_to(source))
        for file in target.glob("checkpoints/*.npz"):
            if not (source / "checkpoints" / file.name).exists():
                file.unlink()


def _copy_changed(source: Path, target: Path) -> None:
    with writing(target):
        if not target.exists() or _stamp(source) != _stamp(target):
            with publishing(target) as draft:
                shutil.copy2(source, draft)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
