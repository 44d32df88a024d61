"""A second copy of a run, on storage that outlives the machine. The copy is itself a run folder."""

import json
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from streamtrain.errors import StreamtrainError, warn
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.folder import REPLAY, RunFolder
from streamtrain.storage.atomic import writing
from streamtrain.storage.copies import FolderCopy, RemoteCopy, files_in
from streamtrain.storage.remote import is_url

_RECORD = "run.json"


class Mirror:
    def __init__(self, run: RunFolder, path: str | None) -> None:
        self._run = run
        self._copy: FolderCopy | RemoteCopy | None = None
        if path and is_url(path):
            self._copy = RemoteCopy(path)
        elif path and (folder := Path(path).expanduser()).resolve() != run.path.resolve():
            self._copy = FolderCopy(folder)
        self._failing = False

    def check(self) -> None:
        """Reject a mirror that holds anything but this run."""
        if (copy := self._copy) is None:
            return
        if isinstance(copy, FolderCopy) and copy.place.resolve().is_relative_to(self._run.path.resolve()):
            raise StreamtrainError("--mirror must lie outside the run folder")
        if _RECORD in (names := copy.names()):
            if _identity(copy) != self._run.record.get("id"):
                raise StreamtrainError(
                    f"{copy.place} holds another run. Choose another --mirror, or pass --resume."
                )
        elif isinstance(copy, FolderCopy):
            RunFolder(copy.place).check_unused("--mirror")
        elif names:
            raise StreamtrainError(f"{copy.place} is not empty. Choose another --mirror.")
        else:
            copy.check_writable()

    def restore(self) -> None:
        """Copy the mirror back if the run folder is missing or older, as when a job changes machines."""
        run, copy = self._run, self._copy
        if copy is None or _RECORD not in (names := copy.names()):
            return
        marker = run / ".restoring"  # so that an interrupted restore is repeated
        if run.has_run:
            stems = (PurePosixPath(name).stem for name in names if _is_checkpoint(name))
            newest = max((int(stem) for stem in stems if stem.isdecimal()), default=-1)
            is_current = max(Checkpoints(run).updates(), default=-1) >= newest and not marker.exists()
            if is_current or RunFolder.open(run.path).record["id"] != _identity(copy):
                return
        elif not marker.exists():
            run.check_unused()
        with run.locked(), writing(marker):
            marker.touch()
            for name in _in_order(names):
                copy.fetch(name, run / name)
            for name in _outdated(files_in(run.path), names):
                (run / name).unlink()
            copy.fetch(_RECORD, run / _RECORD)
            marker.unlink()

    def update(self) -> None:
        """Copy what has changed. A failure is only a warning, and the next checkpoint tries again."""
        if (copy := self._copy) is None:
            return
        try:
            names = files_in(self._run.path)
            copy.tidy()
            for name in [_RECORD, *_in_order(names)]:  # the record comes first, to mark the copy as ours
                copy.store(name, self._run / name)
            for name in _outdated(copy.names(), names):
                copy.remove(name)
            self._failing = False
        except StreamtrainError as error:
            if not self._failing:
                warn(f"the mirror is behind, and will be tried again at the next checkpoint: {error}")
            self._failing = True


def _identity(copy: FolderCopy | RemoteCopy) -> str | None:
    try:
        return json.loads(copy.read(_RECORD)).get("id")
    except (OSError, ValueError, AttributeError) as error:
        raise StreamtrainError(f"{copy.place}/{_RECORD} is damaged: {error!r}") from None


def _is_checkpoint(name: str) -> bool:
    return name.startswith("checkpoints/") and name.endswith(".npz")


def _in_order(names: Iterable[str]) -> list[str]:
    """All but run.json. Checkpoints come last, since they refer to the other files."""
    return sorted(set(names) - {_RECORD}, key=lambda name: (_is_checkpoint(name), name))


def _outdated(target: set[str], source: set[str]) -> list[str]:
    return [
        it for it in target - source if _is_checkpoint(it) or it.startswith(("tensorboard/", f"{REPLAY}/"))
    ]
