"""Rollouts during training: when they are due, and what is kept of them."""

import itertools
from collections.abc import Sequence
from typing import Any

from streamtrain.envs.results import format_result, format_tasks, table_row
from streamtrain.envs.runner import EnvRunner
from streamtrain.errors import StreamtrainError
from streamtrain.models.twin.policy import TwinPolicy
from streamtrain.runs.display import Display, Report
from streamtrain.runs.folder import RunFolder
from streamtrain.runs.progress import Progress
from streamtrain.runtime.policy import Policy
from streamtrain.settings.definitions import Settings
from streamtrain.training.building import BuiltModel

_DEFAULT_COUNT = 5
_SHOWN_TASKS = 3


class PeriodicRollouts:
    """Tests the policy in each environment. The first one counts for `patience` and `best-success`."""

    def __init__(
        self,
        runners: Sequence[EnvRunner],
        built: BuiltModel,
        settings: Settings,
        run: RunFolder,
        display: Display,
        policy: Policy | None,
    ) -> None:
        self._runners = runners
        self._built = built
        self._settings = settings
        self._run = run
        self._display = display
        self._policy = policy or TwinPolicy(built.live_twin(), encoders=built.encoders)
        for runner in runners:
            runner.check_one_step(self._policy, settings.rollout_seed)

    def are_due(self, progress: Progress, epochs: int | None) -> bool:
        settings, update = self._settings, progress.update
        if settings.rollout_every:
            regular = update % settings.rollout_every == 0
        else:
            by_default = not settings.rollout_at and not settings.quick
            regular = by_default and progress.is_at_one_of(_DEFAULT_COUNT, settings, epochs)
        return (regular or update in (0, *settings.rollout_at)) and update != progress.tried_at

    def run(self, progress: Progress, report: Report) -> list[dict[str, Any]]:
        settings, rows, results = self._settings, [], []
        self._built.refresh_own_twin()
        seeds = range(settings.rollout_seed, settings.rollout_seed + settings.rollout_episodes)
        folder, ended = self._run / "rollouts" / f"update-{progress.update}", itertools.count(1)
        for runner in self._runners:
            result = runner.measure(
                self._policy,
                seeds,
                folder,
                folder / "episodes" if settings.save_rollouts else None,
                lambda: report(next(ended), len(seeds) * len(self._runners)),
            )
            self._display.say(f"test at update {progress.update}: {format_result(result)}")
            rows.append({"update": progress.update, **table_row(result), "steps": progress.steps})
            results.append(result)
        if tasks := format_tasks(results, _SHOWN_TASKS):
            self._display.say(tasks)
        if rows[0]["success_rate"] is None and settings.patience and settings.patience_on == "success":
            raise StreamtrainError(
                "--patience-on success needs a measure of success. Give one with --success."
            )
        for row in rows:
            suffix = f"@{row['env']}" * (row is not rows[0])
            progress.note_result(f"success{suffix}", row["success_rate"], settings)
            progress.note_result(f"return{suffix}", row["mean_return"], settings)
        progress.tried_at = progress.update
        return rows
