"""A computer that has the runtimes, and neither TensorFlow nor streamtrain."""

import importlib.metadata
import os
import subprocess
import sysconfig
import venv
from pathlib import Path

PACKAGES = (
    "numpy",
    "ai-edge-litert",
    "onnxruntime",
    "gymnasium",
    "farama-notifications",
    "typing-extensions",
    "cloudpickle",
)


def bare_python(folder):
    """A function that runs the Python of a new virtual environment, in which only PACKAGES are linked."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    for package in map(importlib.metadata.distribution, PACKAGES):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (site / name).symlink_to(package.locate_file(name))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*arguments):
        command = [folder / "bin" / "python", *map(str, arguments)]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)

    for absent in ("tensorflow", "streamtrain"):
        assert "ModuleNotFoundError" in run("-c", f"import {absent}").stderr
    return run
