"""Train, act and export from a base install in a new virtual environment. Needs a package index."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.episodes import random_episodes, write_npz
from tests.formats.writers import write_rlbench, write_robomimic

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.install

ACTING = """
import json, sys, streamtrain as st
outputs = {}
for data in sys.argv[1:]:
    episode = st.open_dataset(data)[0]
    outputs[data] = list(st.load_policy(f"runs/{data}")({name: rows[0] for name, rows in episode.items()}))
print(json.dumps({"package": st.__file__, "outputs": outputs}))
"""


def run(*command, cwd, status=0):
    unset = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")  # pip compiles nothing, so the first import must
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def built(kind, folder):
    """Build the package from a copy of the checkout, so that no file of an earlier build is included."""
    if kind == "git":
        return f"git+{ROOT.as_uri()}"
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, folder / "source", ignore=leftovers)
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", folder / "dist", cwd=source)
    shutil.rmtree(source)
    (file,) = (folder / "dist").iterdir()
    return file


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_a_base_install_trains_on_hdf5_npz_and_rlbench(kind, tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    python, command = (tmp_path / "venv" / "bin" / name for name in ("python", "streamtrain"))
    run(python, "-m", "pip", "install", "--no-compile", built(kind, tmp_path), cwd=tmp_path)
    write_npz(tmp_path / "npz", random_episodes([5, 6, 7]))
    write_robomimic(tmp_path / "demos.hdf5", {0: 4, 1: 5, 2: 6})
    write_rlbench(tmp_path / "rlbench")
    outputs = {"npz": "action", "demos.hdf5": "actions", "rlbench": "joint_positions"}
    for data in outputs:
        run(command, "fit", "--episodes-dir", data, "--epochs", 2, "--run-dir", f"runs/{data}", cwd=tmp_path)
    found = json.loads(run(python, "-c", ACTING, *outputs, cwd=tmp_path).stdout)
    for data, output in outputs.items():
        assert output in found["outputs"][data] and Path(found["package"]).is_relative_to(tmp_path / "venv")
    assert Path(found["package"]).with_name("py.typed").exists()
    run(command, "export", "runs/npz", "--format", "savedmodel", "--out", "policy", cwd=tmp_path)
    assert 'pip install "streamtrain[envs]"' in run(command, "demo", cwd=tmp_path, status=2).stderr
    shutil.rmtree(tmp_path / "venv")  # gigabytes, which pytest would keep
