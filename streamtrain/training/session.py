"""Runs the training loop, and writes the run folder before and after it."""

import contextlib
import json
import time
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import keras

from streamtrain.envs.runner import EnvRunner
from streamtrain.errors import StreamtrainError, shell_word, warn
from streamtrain.models.compat import overriding
from streamtrain.models.diagram import draw_model
from streamtrain.models.saving import own_layers, save_model
from streamtrain.models.twin import parity
from streamtrain.models.twin.model import Player, Twin
from streamtrain.models.twin.policy import TwinPolicy
from streamtrain.runs.checkpoints import Checkpoint, Checkpoints
from streamtrain.runs.display import Display, height_of, labelled
from streamtrain.runs.folder import RunFolder, versions
from streamtrain.runs.record import Status
from streamtrain.runs.report import write_report
from streamtrain.runs.verdict import Verdict
from streamtrain.runs.verdict_text import WIDTH, summary
from streamtrain.settings.config_file import config_text
from streamtrain.storage.atomic import atomic_file, write_text
from streamtrain.storage.faults import retried
from streamtrain.storage.ownership import LostFolderError, check_owned
from streamtrain.stream.memory_guard import MemoryGuard
from streamtrain.stream.pool import Pool
from streamtrain.training.advice import Advice
from streamtrain.training.building import BuiltModel, outline
from streamtrain.training.distributed import devices
from streamtrain.training.divergence import DivergenceError
from streamtrain.training.job import TrainingJob
from streamtrain.training.logs.monitor import Monitor
from streamtrain.training.loop import Loop
from streamtrain.training.periodic_rollouts import PeriodicRollouts
from streamtrain.training.signals import SignalledError, Signals, exception_for

_SUMMARY_LINES = 23  # of a terminal with 24, which leaves one for the prompt
_FOLDER_CHECK_SECONDS = 1.0


class TrainingSession:
    """Takes a built model to a finished run folder. In a cluster, only the chief has one.

    Args:
        has_objects: the caller gave Python objects that no setting names, so the command cannot resume it.
    """

    def __init__(
        self,
        job: TrainingJob,
        built: BuiltModel,
        pool: Pool,
        guard: MemoryGuard,
        run: RunFolder,
        display: Display,
        start: Checkpoint | None,
        runners: Sequence[EnvRunner],
        has_objects: bool,
    ) -> None:
        rollouts = (
            PeriodicRollouts(runners, built, job.settings, run, display, job.policy) if runners else None
        )
        self._envs = [runner.name for runner in runners]
        self._job = job
        self._built = built
        self._pool = pool
        self._guard = guard
        self._run = run
        self._display = display
        self._start = start
        self._advice = Advice(job.command, run.path, job.settings, has_objects)
        self._folder_check_due = 0.0
        self._monitor = Monitor(pool, guard.watch, run.record.get("seconds", {}) if start else {})
        self._loop = Loop(job, built.model, run, self._monitor, display, start, rollouts)

    def _summary(self) -> dict[str, str]:
        return {
            "model": self._built.describe(self._job.settings),
            "devices": devices.describe(self._job.strategy, self._job.group),
            **self._job.describe(),
            "run": f"{self._run.path}{f', resumed at update {self._start.update}' if self._start else ''}",
            "note": self._changed_versions(),
        }

    def _changed_versions(self) -> str:
        before = self._run.record["versions"] if self._start else {}
        changes = [
            f"{name} {before[name]}, now {now}"
            for name, now in versions().items()
            if before.get(name, now) != now
        ]
        return (
            f"the weights may differ from an uninterrupted run's: it had {'; '.join(changes)}"
            if changes
            else ""
        )

    def run(self, callbacks: Sequence[keras.callbacks.Callback], deadline: float) -> Twin | None:
        self._display.say(labelled(self._summary()))
        if not self._job.settings.cpu_only and (advice := devices.advice()):
            warn(advice)
        signals = Signals()
        try:
            with (
                signals.held(),
                self._pool.checking(signals.check),
                self._pool.checking(self._check_folder),
                overriding([self._built.model], lambda _: {"optimizer": None}),  # the loop puts its own there
            ):
                self._begin()
                self._loop.train(callbacks, deadline)
                if conclusion := self._monitor.conclusion():
                    self._display.say(conclusion)
                return self._finish()
        except SignalledError as stop:
            self._record_stop("interrupted", stop)
            raise exception_for(stop.number) from None
        except BaseException as error:
            self._record_stop("failed" if isinstance(error, Exception) else "interrupted", error)
            raise
        finally:
            self._display.log.close()

    def _check_folder(self) -> None:
        if time.monotonic() >= self._folder_check_due:
            self._folder_check_due = time.monotonic() + _FOLDER_CHECK_SECONDS
            check_owned(self._run.path)

    def _begin(self) -> None:
        job, run, checkpoints = self._job, self._run, Checkpoints(self._run)
        if self._start:
            checkpoints.set_aside_after(self._start.update)
        run.record |= job.record(run) | job.progress.record()
        run.update(
            id=run.record.get("id") or uuid.uuid4().hex,
            status="running",
            error=None,
            settings=job.settings.to_values(),
            signature=self._built.signature.to_json(),
            envs=self._envs,
            versions=versions(),
        )
        self._display.log.open(run / "log.txt")
        if self._pool.trace:
            self._pool.trace.file.open(run / "loaders.csv")
        write_text(run / "config.yaml", config_text(job.config()))
        job.begin(run)
        if not self._start:
            _write_model(self._built.model, checkpoints.network)
            write_text(checkpoints.outline, json.dumps(outline(self._built.model)))
            draw_model(self._built.model, run / "model.png")
        if self._built.own_twin is not None:
            _write_model(self._built.own_twin, checkpoints.own_twin)

    def _finish(self) -> Twin | None:
        """Write the final files. The model comes first, so that a later failure cannot lose the training."""
        job, run = self._job, self._run
        _write_model(self._built.model, run / "model.keras")
        policy = _checked_policy(self._built) if self._built.has_twin else None
        twin = None if policy is None else policy._twin
        if twin is not None:
            _write_model(twin, run / "twin.keras")
        account = job.finish(run, self._loop.measure, policy, self._display)
        if twin is not None:
            twin.reset_state()  # a user's own twin keeps the state of the last replay
        over = job.progress.is_over(job.settings)
        account += "" if over else f"\nstopped by --max-time, with {job.progress.undone(job.settings)} left."
        run.record |= {
            "status": "finished" if over else "out of time",
            "account": account,
            "twin": "checked" if twin else None,
            "peak_ram": self._guard.watch.peak,
            "replaced_loaders": self._pool.replacements,
        }
        write_report(run)
        run.update()  # last: a run that calls itself finished has all of its files
        self._loop.checkpointer.mirror.update()
        made = job.progress.update - (self._start.update if self._start else 0)
        stopped = "" if over else f" {self._advice.after_max_time(made)}"
        self._display.say(self._last_words(account + stopped, twin))
        return twin

    def _last_words(self, account: str, twin: Twin | None) -> str:
        """The final summary. The verdict gets the lines that the rest leaves of a small terminal."""
        run, verdict = self._run, Verdict.read(self._run.path)
        ending = f"results: {run / 'report.html'}"
        if twin is not None:
            own = ", ".join(f"{name!r}: {name}" for name in own_layers(twin))
            objects = f", custom_objects={{{own}}}" if own else ""
            load = f"  streamtrain.load_policy({str(run.path)!r}{objects})"
            export = f"  streamtrain export {shell_word(str(run.path))} --format litert --out DIR"
            has_failed = verdict is not None and (verdict.passed is False or bool(verdict.advice))
            ending += "\nthe twin matches the trained model. " + (
                f"Do not run it on a robot. To study it:\n{load}"
                if has_failed
                else f"Load it, or export it for a robot:\n{load}\n{export}"
            )
        if verdict is None:
            return f"{account}\n{ending}"
        height = _SUMMARY_LINES - height_of(f"{account}\n{ending}", WIDTH)
        return f"{account}\n{summary(verdict, run, height)}\n{ending}"

    def _record_stop(self, status: Status, error: BaseException) -> None:
        self._display.note(f"{status}: {error}".removesuffix(": "))
        # The disk may be what failed. The first error already says so, and must not be replaced.
        with contextlib.suppress(StreamtrainError):
            self._job.stopped(self._run)
            self._run.update(
                status=status, error=str(error) or type(error).__name__, peak_ram=self._guard.watch.peak
            )
        if isinstance(error, LostFolderError):
            return
        updates = Checkpoints(self._run).updates()
        last = (
            f"the last checkpoint is at update {updates[-1]}." if updates else "there is no checkpoint yet."
        )
        if isinstance(error, DivergenceError):  # the same settings would fail in the same way
            if error.after_updates:
                self._display.say(f"{last} {self._advice.after_divergence(self._loop.checkpoint_is_sound)}")
        elif updates:
            self._display.say(f"{last} {self._advice.resume()}")


def _checked_policy(built: BuiltModel) -> TwinPolicy:
    """Derive the twin, and check it as `load_policy` runs it. The verdict then needs no trace of its own."""
    policies: list[TwinPolicy] = []

    def player(twin: Twin) -> Player:
        policies.append(TwinPolicy(twin, raw=True))
        return partial(parity.played_by, policies[0], twin.signature)

    built.twin(player=player)
    return policies[0]


@retried
def _write_model(model: keras.Model, path: Path) -> None:
    with atomic_file(path) as temporary:
        save_model(model, temporary)
