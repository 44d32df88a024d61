"""What `streamtrain doctor` reports: the installation, and a trial of the whole path on made-up episodes."""

import os
import platform
import re
import tempfile
import time
import traceback
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamtrain.errors import StreamtrainError
from streamtrain.exporting.export import export
from streamtrain.runs.checkpoints import Checkpoints
from streamtrain.runs.folder import RunFolder, versions
from streamtrain.stream.memory import capacity
from streamtrain.stream.platform import usable_cores
from streamtrain.training.trainer import Trainer
from streamtrain.units import format_bytes

_EXTRAS = {  # each with the package whose presence shows it
    "envs": "gymnasium",
    "arrow": "pyarrow",
    "video": "av",
    "zarr": "zarr",
    "ros": "rosbags",
    "remote": "s3fs",
    "pretrained": "keras-hub",
    "litert": "ai-edge-litert",
    "serve": "websockets",
    "onnx": "tf2onnx",
    "gpu": "nvidia-cudnn-cu12",
}
_VARIABLES = re.compile(  # by name, since Terraform keeps secrets in other TF_ variables
    "CUDA_VISIBLE_DEVICES|XLA_FLAGS|KERAS_BACKEND|TF_(CPP|CUDNN|ENABLE|FORCE|GPU|NUM|USE|XLA)_.*"
)
_EPISODES, _STEPS, _SIDE, _UPDATES = 12, 16, 64, 60
_SETTINGS: dict[str, Any] = {
    "recipe": "plain",
    "image_size": _SIDE // 2,
    "memory": "gru",
    "shift": 1,
    "epoch_updates": _UPDATES // 4,
    "deterministic": True,
    "cache": 0,
    "quiet": True,
}


class Check(NamedTuple):
    name: str
    passed: bool
    text: str


def installation() -> dict[str, str]:
    """The rows that need no TensorFlow."""
    found = {extra: _version(package) for extra, package in _EXTRAS.items()}
    cores, memory = usable_cores(), format_bytes(capacity().total)
    return {
        "versions": ", ".join(f"{name} {version}" for name, version in versions().items()),
        "machine": f"{platform.platform()}, {cores} core(s), {memory} of RAM",
        "extras": ", ".join(f"{extra} ({_EXTRAS[extra]} {it})" for extra, it in found.items() if it),
        "missing": ", ".join(extra for extra, version in found.items() if not version),
        "variables": " ".join(
            f"{name}={it}" for name, it in os.environ.items() if _VARIABLES.fullmatch(name)
        ),
    }


def _version(package: str) -> str | None:
    return next((it.version for it in metadata.distributions(name=package)), None)


def checks(cpu_only: bool) -> Iterator[Check]:
    """Run the checks in turn. Each needs those before it to have passed."""
    with tempfile.TemporaryDirectory(prefix="streamtrain-doctor-") as folder:
        trial = _Trial(Path(folder), cpu_only)
        for step in (trial.devices, trial.train, trial.resume, trial.export):
            began = time.monotonic()
            try:
                found = step()
            except Exception as error:
                cause = str(error) if isinstance(error, StreamtrainError) else traceback.format_exc().rstrip()
                yield Check(step.__name__, False, f"FAILED: {cause}")
            else:
                text = found if step == trial.devices else f"ok in {time.monotonic() - began:.0f} s: {found}"
                yield Check(step.__name__, True, text)


class _Trial:
    """Trains a network with a camera and a GRU, so that convolutions and recurrent kernels both run."""

    def __init__(self, folder: Path, cpu_only: bool) -> None:
        self._folder = folder
        self._cpu_only = cpu_only

    def devices(self) -> str:
        import streamtrain.models  # noqa: F401  (before anything else imports TensorFlow)
        from streamtrain.training.distributed import devices

        if self._cpu_only:
            devices.hide_gpus()
        return "\n".join(filter(None, [devices.names(), devices.advice()]))

    def train(self) -> str:
        _write_episodes(self._folder / "episodes")
        first, *_, last = (row["loss"] for row in self._fit("whole", _UPDATES).history)
        if not last < first / 2:
            raise StreamtrainError(f"the loss went from {first:.3g} to {last:.3g}, and should have halved")
        return f"{_UPDATES} updates, loss {first:.3g} to {last:.3g}, twin checked"

    def resume(self) -> str:
        self._fit("resumed", _UPDATES // 2, twin=False)
        self._fit("resumed", _UPDATES, twin=False)
        whole, resumed = (
            Checkpoints(RunFolder.open(self._folder / name)).load().arrays["weights"]
            for name in ("whole", "resumed")
        )
        if not all(map(np.array_equal, whole, resumed)):
            raise StreamtrainError("a resumed run ends with other weights than an uninterrupted one")
        return "the same weights as without a stop"

    def export(self) -> str:
        target = next((it for it in ("litert", "onnx") if _version(_EXTRAS[it])), "savedmodel")
        check = export(self._folder / "whole", target, self._folder / "export")["check"]
        return f"{target}, within {check['errors']['action']['largest']:.1g} of the model"

    def _fit(self, name: str, updates: int, twin: bool = True) -> Trainer:
        trainer = Trainer(
            self._folder / "episodes",
            run_dir=self._folder / name,
            resume=True,
            twin=twin,
            updates=updates,
            cpu_only=self._cpu_only,
            **_SETTINGS,
        )
        trainer.fit()
        return trainer


def _write_episodes(folder: Path) -> None:
    """The action is the way from the state to a bright square."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(_EPISODES):
        places = rng.integers(_SIDE - 8, size=(_STEPS, 2))
        image = rng.integers(32, size=(_STEPS, _SIDE, _SIDE, 3), dtype=np.uint8)
        for frame, (row, column) in zip(image, places, strict=True):
            frame[row : row + 8, column : column + 8] = 255
        state = rng.normal(size=(_STEPS, 2)).astype(np.float32)
        action = (places / _SIDE - state).astype(np.float32)
        np.savez(folder / f"episode_{number}.npz", image=image, state=state, action=action)
