"""Times whole commands, as a user would run them. Each function returns seconds."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.workloads import Workload


def importing() -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import tensorflow, keras"], capture_output=True, check=True)
    return time.perf_counter() - began


def fitting(workload: Workload, cache_home: str, *flags: str, until: str = "", updates: bool = True) -> float:
    """The time of `streamtrain fit`, with the automatic recipe unless the flags give another.

    Args:
        until: stop at the first line that starts so.
        updates: False to leave out what the run counts as updating, with the first update's compilation.
    """
    *inputs, output = workload.fields
    variables = os.environ | {"STREAMTRAIN_CACHE_HOME": cache_home, "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "streamtrain", "fit", "--episodes-dir", workload.path]
        command += [
            "--inputs",
            *inputs,
            "--outputs",
            output,
            "--recipe",
            "auto",
            "--run-dir",
            Path(folder, "run"),
        ]
        began, lines = time.perf_counter(), []
        with subprocess.Popen(
            [*command, *flags], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=variables
        ) as process:
            for line in process.stdout or ():
                lines.append(line)
                if until and line.startswith(until):
                    process.kill()
                    return time.perf_counter() - began
        seconds = time.perf_counter() - began
        if until or process.returncode:
            raise AssertionError("".join(lines))
        spent = json.loads(Path(folder, "run", "run.json").read_bytes())["seconds"]
        return seconds - (0 if updates else spent["updates"])
