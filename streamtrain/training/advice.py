"""Tells the user how to go on with a run that has stopped."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streamtrain.errors import shell_word
from streamtrain.settings.definitions import Settings
from streamtrain.settings.options import flag

_LOWER_RATE = 0.1
_MORE_TIME, _LEAST_SECONDS = 10, 600


@dataclass(frozen=True)
class Advice:
    """`has_objects`: the caller gave Python objects that no setting names, so a command would lack them."""

    command: str
    folder: Path
    settings: Settings
    has_objects: bool

    def resume(self, **changes: Any) -> str:
        given = {"resume": True, "run_dir": str(self.folder), **changes}
        if self.has_objects:
            return f"To resume, run your program again with\n  {_keywords({'run_dir': None} | given)}"
        return f"Resume with:\n{self._command_line(given)}"

    def after_max_time(self, updates: int) -> str:
        """`updates` were made in this command. With hardly any, start-up would use up the time again."""
        more = round(max(_MORE_TIME * (self.settings.max_time or 0), _LEAST_SECONDS))
        return self.resume() if updates > 1 else self.resume(max_time=more)

    def after_divergence(self, can_resume: bool) -> str:
        rate = float(f"{min(self.settings.learning_rate * _LOWER_RATE, Settings.learning_rate):.2g}")
        if can_resume:
            return self.resume(allow_changes=True, learning_rate=rate)
        places = (Path(f"{self.folder}-{number}") for number in itertools.count(2))
        given = {"run_dir": str(next(it for it in places if not it.exists())), "learning_rate": rate}
        if self.has_objects:
            return f"Its weights had begun to diverge, so run your program again with\n  {_keywords(given)}"
        mirror = {"mirror": f"{self.settings.mirror.rstrip('/')}-2"} if self.settings.mirror else {}
        line = self._command_line({"config": str(self.folder / "config.yaml")} | given | mirror)
        return f"Its weights had begun to diverge, so start again with:\n{line}"

    def _command_line(self, given: dict[str, Any]) -> str:
        words = (flag(name) + f" {shell_word(str(it))}" * (it is not True) for name, it in given.items())
        return f"  streamtrain {self.command} {' '.join(words)}"


def _keywords(given: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in given.items())
