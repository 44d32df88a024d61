import ast
import runpy
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from streamtrain.exporting.runner import runner_source


@pytest.fixture
def runner(tmp_path):
    (tmp_path / "runner.py").write_text(runner_source(), "utf-8")
    return runpy.run_path(str(tmp_path / "runner.py"))


def test_images_from_0_to_1_are_rejected_where_whole_pixels_were_trained_on(runner):
    signature = runner["Signature"]((runner["InputPort"]("camera", (16, 16, 3), "uint8"),), ())
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    for raw in (pixels, 0 * pixels):
        found = runner["ObservationAdapter"](signature)({"camera": raw.astype(np.float32)})["camera"]
        np.testing.assert_array_equal(found, raw[None], strict=True)
    for scaled in (pixels / 255, np.rint(pixels / 255)):  # the second would convert without a loss
        with pytest.raises(runner["StreamtrainError"], match=r"'camera' was uint8.*from 0 to 1\. Give raw"):
            runner["ObservationAdapter"](signature)({"camera": scaled})


def test_no_two_of_the_joined_modules_define_the_same_name():
    nodes = ast.parse(runner_source()).body
    names = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    targets = [target for node in nodes if isinstance(node, ast.Assign) for target in node.targets]
    names += [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
    assert [name for name, count in Counter(names).items() if count > 1] == []


def test_every_name_that_the_runner_uses_is_defined(runner, tmp_path):
    command = [
        sys.executable,
        "-m",
        "ruff",
        "check",
        "--isolated",
        "--select",
        "F821",
        tmp_path / "runner.py",
    ]
    assert subprocess.run(command, capture_output=True, cwd=tmp_path).returncode == 0
    with pytest.warns(UserWarning, match="careful"):
        runner["warn"]("careful")
