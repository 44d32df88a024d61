"""Operating system differences: Linux-only calls, which all have portable fallbacks, and cgroup limits."""

import contextlib
import math
import os
import sys
from pathlib import Path


def use_linux_calls() -> bool:
    """Whether to use Linux-only calls. STREAMTRAIN_PORTABLE=1 forces the code path that macOS takes."""
    return sys.platform == "linux" and os.environ.get("STREAMTRAIN_PORTABLE", "0") == "0"


def cgroup_folders(controller: str, root: Path = Path("/")) -> list[Path]:
    """The v1 and v2 cgroup folders that may limit this process: its own and all above them."""
    mount = root / "sys/fs/cgroup"
    folders = [mount, mount / controller]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                base = mount / controller if controllers else mount
                inner = Path(path.lstrip("/"))
                folders += [base / part for part in (inner, *inner.parents)]
    return list(dict.fromkeys(folders))


def usable_cores(root: Path = Path("/")) -> int:
    """The number of cores that this process may use, given its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if use_linux_calls() else os.cpu_count() or 1
    for folder in cgroup_folders("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no such file, or the word "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores
