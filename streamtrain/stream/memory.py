"""How much memory this process tree uses, and how much its machine or container has."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import psutil

from streamtrain.stream.platform import cgroup_folders, use_linux_calls

# The limit file, the usage file, and the prefix of the keys in memory.stat: for cgroup v2, then v1.
_CGROUP_FILES = (
    ("memory.high", "memory.current", ""),  # above it, the kernel slows the processes to a crawl
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class Capacity(NamedTuple):
    total: int  # bytes
    available: int  # bytes that can still be allocated, counting page cache that can be dropped


def capacity(root: Path = Path("/")) -> Capacity:
    """Total and available memory within this process's cgroup limits. psutil alone reports the host's."""
    host = psutil.virtual_memory()
    total, available = host.total, host.available
    for folder in cgroup_folders("memory", root):
        for limit_file, usage_file, prefix in _CGROUP_FILES:
            with contextlib.suppress(OSError, ValueError):  # no such file, or the word "max"
                limit = int((folder / limit_file).read_text())
                total = min(total, limit)
                used = int((folder / usage_file).read_text()) - _page_cache(folder, prefix)
                available = min(available, max(0, limit - used))
    return Capacity(total, min(total, available))


def tree_bytes() -> int:
    """Bytes of memory used by this process and its descendants, with shared pages counted once."""
    process = psutil.Process()
    total = process.memory_full_info().pss if use_linux_calls() else process.memory_info().rss
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            usage = child.memory_full_info()
            total += usage.pss if use_linux_calls() else usage.uss  # the parent's RSS has the slots
    return int(total)


def _page_cache(folder: Path, prefix: str) -> int:
    try:
        stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except OSError:
        return 0
    return sum(int(stat.get(f"{prefix}{name}", 0)) for name in ("active_file", "inactive_file"))
