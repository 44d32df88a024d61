"""The run folder, and its run.json."""

import itertools
import json
import os
import platform
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any, Unpack

from streamtrain import __version__
from streamtrain.errors import StreamtrainError, listing
from streamtrain.runs.record import RunRecord
from streamtrain.settings.definitions import Settings
from streamtrain.settings.resolve import resolve
from streamtrain.storage.atomic import locking, remove_temporary_files, write_text, writing
from streamtrain.storage.faults import retried
from streamtrain.storage.ownership import owning
from streamtrain.storage.remote import is_url

FORMAT_VERSION = 1
REPLAY = "replay"  # the folder of the episodes that an algorithm has collected
PROBLEMS = "problems.json"  # what the checks found in the data


class RunFolder:
    """The folder of one run. No file in it refers to the folder's path, so it can be moved.

    Attributes:
        record: the contents of run.json.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if is_url(path):
            raise StreamtrainError(
                "a run folder must be on this machine. --mirror keeps a copy of it at an address, and "
                "--resume with --run-dir DIR and that --mirror fetches it."
            )
        self.path = Path(path).expanduser()
        self.record: RunRecord = {}

    @classmethod
    def named_after(cls, name: str) -> "RunFolder":
        """A new folder name under ./runs, made from `name` and the time."""
        stem = f"{re.sub(r'[^A-Za-z0-9_]+', '-', name).strip('-') or 'run'}-{time.strftime('%Y%m%d-%H%M%S')}"
        places = (Path("runs", f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
        return cls(next(place for place in places if not place.exists()))

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "RunFolder":
        run = cls(path)
        if not run.has_run:
            raise StreamtrainError(f"{run.path} is not a run folder: {_why_not_a_run(run.path)}")
        try:
            run.record = json.loads(retried((run / "run.json").read_bytes)())
            version = int(run.record["format_version"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise StreamtrainError(f"{run / 'run.json'} is damaged: {error!r}") from None
        if version > FORMAT_VERSION:
            raise StreamtrainError(
                f"{run.path} has format version {version}, and this streamtrain reads up to "
                f"{FORMAT_VERSION}. Upgrade streamtrain."
            )
        return run

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def has_run(self) -> bool:
        return (self / "run.json").is_file()

    @property
    def has_ended(self) -> bool:
        """Whether the model files are those of its latest training."""
        return self.record["status"] in ("finished", "out of time")

    @property
    def command(self) -> str:
        """The command that made the run."""
        return self.record["algorithm"]["name"] if "algorithm" in self.record else "fit"

    @property
    def config(self) -> dict[str, Any]:
        """The stored values of all the settings and options that its command takes."""
        return self.record["algorithm"]["config"] if "algorithm" in self.record else self.record["settings"]

    @property
    def settings(self) -> Settings:
        return resolve(Settings, {}, self.record["settings"]).settings

    def check_unused(self, flag: str = "--run-dir") -> None:
        """Reject a folder that is not empty, or that cannot be written."""
        if self.has_run:
            resume = ", or continue it with --resume" * (flag == "--run-dir")
            raise StreamtrainError(f"{self.path} already holds a run. Choose another {flag}{resume}.")
        nearest = next(place for place in (self.path, *self.path.absolute().parents) if os.path.exists(place))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise StreamtrainError(f"cannot make the folder {self.path}: {nearest} is not a writable folder")
        if nearest == self.path and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            raise StreamtrainError(f"{self.path} is not empty. Choose another {flag}.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder, and lock it against other processes."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        with locking(self / ".lock", wait=False) as is_held:
            if is_held is False:
                raise StreamtrainError(f"another process is using the run folder {self.path}")
            remove_temporary_files(self.path)
            with ExitStack() as stack:
                with writing(self.path):
                    stack.enter_context(owning(self.path))
                yield

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder of a new run, and check that no other run has started in it meanwhile."""
        with self.locked():
            self.check_unused()
            yield

    def update(self, **entries: Unpack[RunRecord]) -> None:
        """Add entries to the record, and write run.json."""
        self.record = {"format_version": FORMAT_VERSION, **self.record, **entries}
        write_text(self / "run.json", json.dumps(self.record, indent=2) + "\n")


def _why_not_a_run(path: Path) -> str:
    if not path.exists():
        return "it does not exist"
    if (path / "policy.json").exists():
        return "it is an export. Give the run that it was made from."
    inside = sorted(file.parent for file in path.glob("*/run.json"))
    return "it has no run.json" + (f". These are: {listing(inside, 5)}" if inside else "")


def versions() -> dict[str, str]:
    found = {"streamtrain": __version__, "python": platform.python_version()}
    for name in ("tensorflow", "keras", "numpy", "h5py"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:  # installed under another name, such as tensorflow-cpu
            found[name] = "unknown"
    return found
