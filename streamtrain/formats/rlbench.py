"""RLBench: a folder per episode, with a pickle of low-dimensional steps and a PNG per frame."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column, LazyEpisode
from streamtrain.data.defaults import Defaults, guess_defaults
from streamtrain.data.fields import Spec
from streamtrain.data.loader import Episode
from streamtrain.errors import StreamtrainError, unknown
from streamtrain.formats import pictures
from streamtrain.formats.base import FileLoader, choice
from streamtrain.formats.disk import COLUMN_BYTES, File, known
from streamtrain.formats.folders import PathLike, Survey, in_order, splits_by_folder, walk
from streamtrain.formats.pickles import read_pickle
from streamtrain.formats.wrappers import Deferred, broken

_STEPS_FILE = "low_dim_obs.pkl"
_CLASSES = ("rlbench.demo.Demo", "rlbench.backend.observation.Observation")
_FRAMES_FOLDER = re.compile(r"(?P<camera>[^.].*)_(?P<kind>rgb|depth|mask)")
_EPISODE_FOLDER = re.compile(r"episode\d+")
_PROBED_EPISODES = 8
_HISTORY_STEPS = 4
_DEPTH_STEPS = np.float32(2**24 - 1)
_GREY_DEPTH_STEPS = np.float32(1000)


class RLBenchLoader(FileLoader):
    """RLBench episodes of any number of tasks and variations. A key is the episode's relative folder.

    Each camera gives `<camera>_rgb` (uint8, H x W x 3), `<camera>_depth` (float32, H x W; 0 at the near
    clipping plane and 1 at the far one) and `<camera>_mask` (int32 object handles, H x W).

    Args:
        path: any folder above the episodes, or one episode's folder.
        camera: the camera among the default inputs. Default: front, else wrist, else the first.
        predict: `positions` or `velocities`: which values of the joints are the default output.
    """

    format_name = "rlbench"

    def __init__(
        self, path: PathLike, *, camera: str | None = None, predict: str = "positions", **options: Any
    ) -> None:
        super().__init__(path, **options)
        self.predict = choice("predict value", predict, ("positions", "velocities"))
        self.camera = camera
        folder = self.path if self.path.is_dir() else self.path.parent
        found = []
        for prefix, folders, files in walk(folder):
            # An episode that has lost its pickle is still listed, so that the loss is reported.
            numbered = _EPISODE_FOLDER.fullmatch(os.path.basename(prefix[:-1]))
            if _STEPS_FILE in map(str.lower, files) or (numbered and _cameras(folders)):
                found.append(prefix[:-1])
                folders.clear()
        if not found:
            raise StreamtrainError(f"found no RLBench episodes (folders with {_STEPS_FILE}) in {self.path}")
        self._root = str(folder.parent if found == [""] else folder)
        self._episodes = [folder.name] if found == [""] else found
        if camera is not None:
            folders = [name for key in self._episodes[:_PROBED_EPISODES] for name in self._entries(key)]
            if camera not in _cameras(folders):
                raise StreamtrainError(unknown("camera", str(camera), _cameras(folders)))

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        return any(file.name.lower() == _STEPS_FILE for file in survey.files)

    def list_episodes(self) -> list[str]:
        return list(self._episodes)

    def list_splits(self) -> Mapping[str, Sequence[str]]:
        return splits_by_folder(self._episodes)

    def load(self, key: str) -> Episode:
        folder = os.path.join(self._root, key)
        entries = self._entries(key)
        steps_file = next((name for name in entries if name.lower() == _STEPS_FILE), _STEPS_FILE)
        length, columns = _low_dim(File.at(os.path.join(folder, steps_file)))
        frames = partial(_frames, folder, length)
        cameras = {name: Deferred(frames, name) for name in entries if _FRAMES_FOLDER.fullmatch(name)}
        return LazyEpisode(columns | cameras)

    def default_fields(self, spec: Spec) -> Defaults:
        cameras = _cameras([name for name in spec if not name.endswith("_mask")])
        camera = next((name for name in (self.camera, "front", "wrist", *cameras) if name in cameras), None)
        wanted = ("joint_positions", "gripper_open", f"{camera}_rgb", f"{camera}_depth")
        inputs = tuple(name for name in wanted if name in spec)
        guess = guess_defaults(spec)
        if guess.outputs:  # a subclass has derived an action
            return Defaults(inputs or guess.inputs, guess.outputs, _HISTORY_STEPS)
        joints = f"joint_{self.predict}"
        outputs = [f"{joints}@1"] if joints in spec else []
        if "gripper_open" in spec:
            outputs.append("gripper_open@1:binary")
        for name, field in (("target_position", "task_low_dim_state"), ("gripper_position", "gripper_pose")):
            if field in spec and spec[field].shape[-1:] >= (3,):
                outputs.append(f"{name}={field}[0:3]")
        labels = ("task_low_dim_state", "gripper_pose")
        inputs = inputs or tuple(name for name in guess.inputs if name not in labels)
        note = "RLBench stores no action, so the labels marked @1 are the next step's values."
        return Defaults(inputs, tuple(outputs), _HISTORY_STEPS, (note,))

    def _entries(self, key: str) -> list[str]:
        folder = os.path.join(self._root, key)
        try:
            return sorted(os.listdir(folder))
        except OSError as error:
            raise StreamtrainError(f"cannot list {folder}: {error.strerror}") from None


def _cameras(names: Sequence[str]) -> list[str]:
    return in_order({match["camera"] for match in map(_FRAMES_FOLDER.fullmatch, names) if match})


def _low_dim(file: File) -> tuple[int, dict[str, Column]]:
    """The number of steps and their attributes. Remembered, or each window would unpickle them all."""
    if remembered := known.get((file, "steps")):
        return remembered
    demo = read_pickle(file, _CLASSES)
    steps = demo.get("_observations") if isinstance(demo, dict) else demo
    if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
        raise StreamtrainError(f"{file.path} does not hold an RLBench demo")
    if not steps:
        raise StreamtrainError(f"{file.path} is empty: it holds no steps")
    columns = _stacked(steps, "", file.path)
    if all(isinstance(step.get("misc"), dict) for step in steps):
        columns |= _stacked([step["misc"] for step in steps], "misc/", file.path)
    weight = sum(c.array.nbytes for c in columns.values() if isinstance(c, ArrayColumn))
    return known.put((file, "steps"), (len(steps), columns), weight + 2 * COLUMN_BYTES * len(columns))


def _stacked(steps: list[dict[str, Any]], prefix: str, path: str) -> dict[str, Column]:
    """The attributes that are numbers in every step. Those that were not recorded are None."""
    columns: dict[str, Column] = {}
    for name in steps[0]:
        values = [step.get(name) for step in steps]
        if any(value is None or isinstance(value, dict) for value in values):
            continue
        try:
            array = np.array(values)
        except ValueError:
            columns[f"{prefix}{name}"] = broken(f"{path}: the steps of field {name!r} differ in shape")
            continue
        if array.dtype.kind in "biuf":
            columns[f"{prefix}{name}"] = ArrayColumn(array)
    return columns


def _frames(episode: str, length: int, name: str) -> Column:
    folder = os.path.join(episode, name, "")
    upper = not os.path.exists(f"{folder}0.png") and os.path.exists(f"{folder}0.PNG")

    def path_of(row: int) -> str:
        return f"{folder}{row}{'.PNG' if upper else '.png'}"

    if os.path.exists(path_of(length)):
        raise StreamtrainError(f"{folder} has more frames than the {length} steps in {_STEPS_FILE}")
    if name.endswith("_rgb"):
        return pictures.PngFiles(path_of, length, (3,), np.dtype(np.uint8), pictures.decode_rgb)
    if name.endswith("_depth"):
        return pictures.PngFiles(path_of, length, (), np.dtype(np.float32), _decode_depth)
    return pictures.PngFiles(path_of, length, (), np.dtype(np.int32), _decode_mask)


def _decode_depth(data: bytes, out: np.ndarray) -> None:
    """24 bits with red as the high byte; or, before 2021, thousandths in a greyscale picture."""
    if pictures.png_header(data)[1]:
        out[...] = pictures.decode_grey(data)
        out /= _GREY_DEPTH_STEPS
    else:
        out[...] = pictures.decode_words(data, ">") >> 8
        out /= _DEPTH_STEPS


def _decode_mask(data: bytes, out: np.ndarray) -> None:
    """24 bits with red as the low byte, the reverse of depth."""
    grey = pictures.png_header(data)[1]
    out[...] = pictures.decode_grey(data) if grey else pictures.decode_words(data, "<") & 0xFFFFFF
