"""Benchmark output: Markdown tables, JSON with the hardware and library versions, and the exit status."""

import contextlib
import json
import platform
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from streamtrain.errors import StreamtrainError
from streamtrain.stream.memory import capacity
from streamtrain.stream.platform import usable_cores

_PACKAGES = ("streamtrain", "numpy", "h5py", "pillow", "av", "tensorflow", "keras", "torch", "grain")


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return f"\n{title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
    return "" if value is None else str(value)


def machine() -> dict[str, Any]:
    processor, versions = platform.processor(), {"python": platform.python_version()}
    with contextlib.suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip(":\t ")
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    hardware = {"processor": processor, "cores": usable_cores(), "memory_bytes": capacity().total}
    return {"hardware": hardware | {"system": platform.system()}, "versions": versions}


def save(path: Path, results: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(machine() | results, indent=1) + "\n")


def run_main(main: Callable[[], int | None]) -> NoReturn:
    """Exit with the status that `main` returns, or with one message and status 2 on bad input."""
    try:
        sys.exit(main())
    except StreamtrainError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
