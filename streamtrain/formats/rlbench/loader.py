"""RLBench: a folder per episode, with a pickle of low-dimensional steps and a PNG per frame."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from streamtrain.data.columns import Column, LazyEpisode
from streamtrain.data.defaults import Defaults, guess_defaults
from streamtrain.data.fields import Spec
from streamtrain.data.loader import Episode
from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError, unknown
from streamtrain.formats.base import FileLoader, choice
from streamtrain.formats.common.columns import Deferred, broken, constant
from streamtrain.formats.common.folders import Survey, in_order, walk
from streamtrain.formats.rlbench.frames import Metres, frames, has_frames
from streamtrain.formats.rlbench.steps import COMMAND, read_number, read_sentences, read_steps
from streamtrain.storage.files import File, Location, exists, is_folder, list_folder

_STEPS_FILE = "low_dim_obs.pkl"
_SENTENCES_FILE = "variation_descriptions.pkl"
_NUMBER_FILE = "variation_number.pkl"
_FRAMES_FOLDER = re.compile(r"(?P<camera>[^.].*)_(?P<kind>rgb|depth|mask)")
_EPISODE_FOLDER = re.compile(r"episode\d+")
_TASK = re.compile(r"([^/]+)/(?:variation\d+|all_variations)/episodes/[^/]+$")
_ARMS = ("", "left", "right")
_PROBED_EPISODES = 8
_HISTORY_STEPS = 4
_POSE = ("x", "y", "z", "qx", "qy", "qz", "qw")
_UNITS = {
    "joint_positions": ("rad",) * 7,
    "joint_velocities": ("rad/s",) * 7,
    "gripper_pose": ("m",) * 3 + ("",) * 4,
}


class RLBenchLoader(FileLoader):
    """RLBench episodes of any number of tasks and variations. A key is the episode's relative folder.

    Each camera gives `<camera>_rgb` (uint8, H x W x 3), `<camera>_depth` (float32, H x W) and
    `<camera>_mask` (int32 object handles, H x W). Old attribute names are mapped to current ones.

    Args:
        path: any folder above the episodes, or one episode's folder.
        camera: the camera among the default inputs. Default: front, else wrist, else the first.
        predict: the joints' `positions` or `velocities`, or the recorded `commands`, as default output.
        depth: `fraction` is 0 at the near clipping plane and 1 at the far one; or `metres`.
    """

    format_name = "rlbench"
    _listing = "_episodes"

    def __init__(
        self,
        path: Location,
        *,
        camera: str | None = None,
        predict: str = "positions",
        depth: str = "fraction",
        **options: Any,
    ) -> None:
        super().__init__(path, **options)
        self._predict = choice("predict value", predict, ("positions", "velocities", "commands"))
        self._depth = choice("depth unit", str(depth).replace("meters", "metres"), ("fraction", "metres"))
        self._camera = camera
        folder = self.path if is_folder(self.path) else self.path.parent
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

    def load(self, key: str) -> Episode:
        folder = os.path.join(self._root, key)
        entries = self._entries(key)
        paths = {name.lower(): os.path.join(folder, name) for name in entries}
        length, columns = read_steps(File.at(paths.get(_STEPS_FILE, os.path.join(folder, _STEPS_FILE))))
        make = partial(self._frames, folder, length, columns)
        fields = columns | {name: Deferred(make, name) for name in entries if _FRAMES_FOLDER.fullmatch(name)}
        if _NUMBER_FILE in paths and "variation_number" not in fields:
            fields["variation_number"] = Deferred(partial(_variation, length), paths[_NUMBER_FILE])
        return LazyEpisode(
            fields | _instructions(paths.get(_SENTENCES_FILE) or _descriptions_file(folder), length)
        )

    def default_fields(self, spec: Spec) -> Defaults:
        tasks = {match[1]: key for key in reversed(self._episodes) if (match := _TASK.search(key))}
        views = [name for name in spec if _FRAMES_FOLDER.fullmatch(name) and not name.endswith("_mask")]
        if len(tasks) > 1 and self._camera is None:  # they may have been recorded with different cameras
            everywhere = set(views).intersection(*map(self._entries, tasks.values()))
            views = [name for name in views if name in everywhere]
        cameras = _cameras(views)
        camera = next((name for name in (self._camera, "front", "wrist", *cameras) if name in cameras), None)
        inputs = [
            name for arm in _ARMS for name in _of(arm, "joint_positions", "gripper_open") if name in spec
        ]
        inputs += [name for name in (f"{camera}_rgb", f"{camera}_depth") if name in views]
        guess = guess_defaults(spec)
        labels = ("task_low_dim_state", "gripper_pose", "variation_number")
        inputs = inputs or [name for name in guess.inputs if not name.endswith(labels)]
        if guess.outputs:  # a subclass has derived an action
            return Defaults(tuple(inputs), guess.outputs, _HISTORY_STEPS)
        notes = ["RLBench stores no action, so the labels marked @1 are the next step's values."]
        if len(tasks) > 1:
            notes.append(f"There are {len(tasks)} tasks, and no input says which one to perform.")
        if not (outputs := self._outputs(spec, one_task=len(tasks) <= 1)):
            notes.append("No joint or gripper values were recorded. Name the label with --outputs.")
        return Defaults(tuple(inputs), outputs, _HISTORY_STEPS, tuple(notes))

    def _stated_metadata(self, part: str) -> Metadata:
        """RLBench's files name nothing, but its layout is fixed."""
        names = {field: _POSE for arm in _ARMS for field in _of(arm, "gripper_pose")}
        units = {field: own for arm in _ARMS for name, own in _UNITS.items() for field in _of(arm, name)}
        cameras = _cameras(self._entries(self._episodes[0])) if self._depth == "metres" else []
        return Metadata(None, names, {**units, **{f"{camera}_depth": "m" for camera in cameras}})

    def _outputs(self, spec: Spec, one_task: bool) -> tuple[str, ...]:
        outputs = []
        for arm in _ARMS:
            joints, gripper = _of(arm, f"joint_{self._predict}", "gripper_open")
            if self._predict == "commands":
                joints = f"misc/{arm}_{COMMAND}" if arm else f"misc/{COMMAND}"
            outputs += [f"{joints}@1"] * (joints in spec) + [f"{gripper}@1:binary"] * (gripper in spec)
        if self._predict == "commands" and not any(COMMAND in output for output in outputs):
            raise StreamtrainError(
                f"these episodes have no {COMMAND}, which RLBench has recorded since October 2023. "
                "Use --format-options predict=positions."
            )
        # The task's state has another meaning, and another length, in each task.
        points = [["target_position", "task_low_dim_state"]] * one_task
        for name, field in points + [_of(arm, "gripper_position", "gripper_pose") for arm in _ARMS]:
            if field in spec and spec[field].shape[-1:] >= (3,):
                outputs.append(f"{name}={field}[0:3]")
        return tuple(outputs)

    def _frames(self, folder: str, length: int, steps: Mapping[str, Column], name: str) -> Column:
        column = frames(folder, length, name)
        if self._depth == "fraction" or not name.endswith("_depth"):
            return column
        near, far = (f"misc/{name.removesuffix('_depth')}_camera_{plane}" for plane in ("near", "far"))
        if near not in steps or far not in steps:
            raise StreamtrainError(
                f"{folder} does not record {near} and {far}, so its depth cannot be given in metres. "
                "Use --format-options depth=fraction."
            )
        return Metres(column, steps[near], steps[far])

    def _entries(self, key: str) -> list[str]:
        folder = os.path.join(self._root, key)
        names = sorted(name for name, _ in list_folder(folder))
        # The bimanual fork makes a folder for everything that it might record, point clouds included.
        if any(name.endswith("_point_cloud") for name in names):
            return [n for n in names if not _FRAMES_FOLDER.fullmatch(n) or has_frames(f"{folder}/{n}")]
        return names


def _of(arm: str, *names: str) -> list[str]:
    return [f"{arm}/{name}" if arm else name for name in names]


def _cameras(names: Iterable[str]) -> list[str]:
    return in_order({match["camera"] for match in map(_FRAMES_FOLDER.fullmatch, names) if match})


def _variation(length: int, path: str) -> Column:
    return constant(read_number(File.at(path)), length)


def _descriptions_file(episode: str) -> str | None:
    """Find the file of a variation's descriptions, which is beside its `episodes` folder."""
    variation = os.path.dirname(os.path.dirname(episode))
    names = (_SENTENCES_FILE, _SENTENCES_FILE.replace(".pkl", ".PKL"))
    return next(filter(exists, (os.path.join(variation, name) for name in names)), None)


def _instructions(path: str | None, length: int) -> dict[str, Column]:
    """The first sentence, and all of them as lines, so that the shape does not depend on their number."""
    try:
        sentences = read_sentences(File.at(path)) if path else []
    except StreamtrainError as error:
        return dict.fromkeys(("instruction", "variation_descriptions"), broken(str(error)))
    if not sentences:
        return {}
    texts = {"instruction": sentences[0], "variation_descriptions": "\n".join(sentences)}
    return {name: constant(text, length) for name, text in texts.items()}
