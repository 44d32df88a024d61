"""What the user sees during a run: a live bar on a terminal, plain lines anywhere else."""

import itertools
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from streamtrain.errors import listing, printable, printable_lines, warning_listeners
from streamtrain.storage.logs import LogFile

LABEL_WIDTH = 10
_MOST_COLUMNS = 16  # named for each field
_PLAIN_SECONDS = 30.0  # between status lines when there is no terminal
_FIRST_COUNT_SECONDS = 10.0

Report = Callable[[int, int], None]  # is told how many things are done, and of how many


def aligned(rows: Iterable[Sequence[str]]) -> str:
    """Format rows as lines of aligned columns."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def task_text(task: str, longest: int = 50) -> str:
    """An instruction for a line of the terminal."""
    text = printable(task[: longest + 1]) or "(no instruction)"
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def kind_text(port: Mapping[str, Any]) -> str:
    """What the caller gives or gets for a stored port."""
    return "text" if port.get("text") else f"{port['dtype']}{port['shape']}"


def columns_text(field: Mapping[str, Any]) -> str:
    """The `names` and `units` of a field or a port, as JSON holds them."""
    names, units = field.get("names", ()), field.get("units", "")
    if isinstance(units, str):
        return f"{listing(names, _MOST_COLUMNS)} {f'({units})' * bool(units)}".strip()
    pairs = zip(names or map(str, range(len(units))), units, strict=True)
    return listing((f"{name} ({unit})" if unit else name for name, unit in pairs), _MOST_COLUMNS)


def labelled(rows: Mapping[str, str]) -> str:
    """Format each text beside its label. Labels without text are left out."""
    return "\n".join(
        f"{'' if number else label:{LABEL_WIDTH}}{printable(line)}".rstrip()
        for label, text in rows.items()
        for number, line in enumerate(text.split("\n") if text else ())
    )


def _wrapped(text: str, width: int) -> str:
    """Wrap lines, indenting past their labels. A command on a line of its own stays whole, to be copied."""
    lines = []
    for line in text.splitlines():
        is_command = line.startswith("  ") and line[2:3] != " "
        indent = " " * (LABEL_WIDTH if line[LABEL_WIDTH - 2 : LABEL_WIDTH] == "  " else 2)
        wrapper = textwrap.TextWrapper(width, "", indent, break_long_words=False, break_on_hyphens=False)
        lines.append(line if is_command else wrapper.fill(line))
    return "\n".join(lines)


def height_of(text: str, width: int) -> int:
    """The number of lines that a text takes on a terminal."""
    return sum(max(1, -(-len(line) // width)) for line in _wrapped(text, width).splitlines())


class Display:
    """Prints lines and progress. `log` gets each line with its time, even if nothing is printed."""

    def __init__(self, quiet: bool = False, stderr: bool = False) -> None:
        self.log = LogFile()
        self._warnings: set[str] = set()
        self._quiet = quiet
        self._stderr = stderr
        self._console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.live = self._console.is_terminal and not self._console.is_dumb_terminal and not quiet
        if self.live:
            self._console.width -= 3  # or the echo of Ctrl-C would wrap, and leave a stale bar behind

    def say(self, text: str) -> None:
        """Print a line. A closed pipe or terminal is ignored, since it must not end a run."""
        self.note(text)
        text = printable_lines(text)
        try:
            if self.live:
                self._console.print(_wrapped(text, self._console.width))
            elif not self._quiet:
                print(text, file=sys.stderr if self._stderr else sys.stdout, flush=True)
        except OSError:
            self._quiet = True

    def note(self, text: str) -> None:
        """Add a text to the log only."""
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        self.log.add("".join(f"{now}  {line}\n" for line in printable_lines(text).split("\n")))

    @contextmanager
    def noting_warnings(self) -> Iterator[None]:
        warning_listeners.append(self._note_warning)
        try:
            yield
        finally:
            warning_listeners.remove(self._note_warning)

    def _note_warning(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            self.note(f"warning: {message}")

    @contextmanager
    def bar(
        self, total: float, first: float = _PLAIN_SECONDS
    ) -> Iterator[Callable[[float, Callable[[], str]], None]]:
        """Yield `show(done, status)`. It is cheap: `status` is called only when it will be seen.

        Args:
            first: seconds until the first status line, if there is no terminal.
        """
        text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
        progress = Progress(
            text, BarColumn(None), console=self._console, transient=True, refresh_per_second=4, expand=True
        )
        task = progress.add_task("", total=total)
        interval = 0.2 if self.live else _PLAIN_SECONDS
        due = time.monotonic() + (0 if self.live else first)

        def show(done: float, status: Callable[[], str]) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + interval
                if self.live:
                    progress.update(task, completed=done, description=printable(status()))
                else:
                    self.say(status())

        if not self.live:
            yield show
            return
        progress.start()
        try:
            yield show
        finally:
            with suppress(OSError):
                progress.stop()

    @contextmanager
    def reporting(self, what: str) -> Iterator[Report]:
        with self.bar(1.0, _FIRST_COUNT_SECONDS) as show:
            yield lambda done, total: show(done / total, lambda: f"{what} {done}/{total}")

    @contextmanager
    def counting(self, what: str, total: int) -> Iterator[Callable[[], None]]:
        """Yield a function to call once for each of `total` things."""
        numbers = itertools.count(1)
        with self.reporting(what) as report:
            yield lambda: report(next(numbers), total)
