"""robomimic's HDF5 layout: many episodes in a file, as groups `data/demo_<N>`."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column
from streamtrain.data.defaults import Defaults, guess_defaults, role
from streamtrain.data.fields import Spec, image_layout
from streamtrain.data.health.failures import Evidence, Mark, is_outcome, outcome
from streamtrain.data.loader import Episode
from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.formats.base import FileLoader, switch
from streamtrain.formats.common.alignment import Rule, apply_plan, decoded, plan_rows
from streamtrain.formats.common.columns import Deferred, as_text, read_whole
from streamtrain.formats.common.default_fields import no_action_note
from streamtrain.formats.common.folders import HDF5_SUFFIXES, Survey, find_files, in_order
from streamtrain.formats.filetypes.hdf5 import Group, attribute, group_instruction, group_mark, members
from streamtrain.formats.robomimic import libero
from streamtrain.storage.files import COLUMN_BYTES, File, Location, known

_PROBED_FILES = 16
_DEMO = re.compile(r"demo_?\d+")
_PER_STEP = re.compile(
    r"(actions|actions_abs|rewards|dones)$|(states|obs|next_obs|action_dict|datagen_info)(/|$)"
)
# MimicGen's record of where a demo came from. Its length varies, and is not the number of steps.
_PROVENANCE = ("src_demo_inds", "src_demo_labels")
_OBSERVED = re.compile(r"(next_)?obs(/|$)")
_PROPRIOCEPTION = re.compile(r"obs/robot\d+_(eef_pos|eef_quat|gripper_qpos)")
# `datagen_info` holds the controller's targets, which are the action in another form.
_NEVER_INPUT = re.compile(r"(obs/)?datagen_info/|initial_state/")


class RobomimicLoader(FileLoader):
    """robomimic files, and those of robosuite, MimicGen, LIBERO and Isaac Lab, which share the layout.

    A key is `demo_<N>` if there is one file, and `<file>/demo_<N>` if there are several. The filter keys
    under `mask/` are the splits.

    Args:
        path: a file, or a folder of such files.
        flip_frames: whether frames are stored upside down, and are to be turned upright. `auto` follows
            the image convention that LIBERO records in each file.
        shift_actions: whether each observation was recorded after its row's action, so that observation t
            goes with action t+1. `auto` shifts the files that LIBERO wrote.
    """

    format_name = "robomimic"

    def __init__(
        self,
        path: Location,
        *,
        flip_frames: bool | str = "auto",
        shift_actions: bool | str = "auto",
        **options: Any,
    ) -> None:
        super().__init__(path, **options)
        self._flip_frames = switch("flip_frames", flip_frames)
        self._shift_actions = switch("shift_actions", shift_actions)
        root, names = find_files(self.path, HDF5_SUFFIXES)
        self._root = os.path.join(root, "")
        self._demos: dict[str, list[str]] = {}  # by file; empty for a file that cannot be read
        foreign, errors = [], []
        for name in names:
            try:
                if demos := _demos_in(self._root + name):
                    self._demos[name] = in_order(demos)
                else:
                    foreign.append(name)
            except StreamtrainError as error:
                self._demos[name] = []
                errors.append(error)
        if not any(self._demos.values()):
            raise errors[0] if errors else StreamtrainError(f"found no data/demo_<N> groups in {self.path}")
        if foreign:
            warn(f"left out files with no data/demo_<N> groups: {listing(foreign, 5)}")
        if len(self._demos) > 1:
            self._reject_conversions()
        self._find_instructions(RobomimicLoader.list_episodes(self))

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        for path in survey.ending(*HDF5_SUFFIXES)[:_PROBED_FILES]:
            with suppress(StreamtrainError):
                if _demos_in(str(path)):
                    return True
        return False

    def list_episodes(self) -> list[str]:
        # An unreadable file is listed as one episode, so that it is reported or skipped like any other.
        return [key for name, demos in self._demos.items() for key in self._keys(name, demos) or [name]]

    def list_splits(self) -> Mapping[str, Sequence[str]]:
        splits: dict[str, list[str]] = {}
        unsplit: list[str] = []
        for name, demos in self._demos.items():
            file = File.at(self._root + name) if demos else None
            masks = _masks(file) if file else {}
            for split, named in masks.items():
                splits.setdefault(split, []).extend(self._keys(name, in_order(named)))
            if "train" not in masks:
                unsplit += self._keys(name, demos) or [name]
        if "train" not in splits:
            return {**splits, **super().list_splits()}
        splits["train"] = in_order(splits["train"] + unsplit)  # or files without masks would be left out
        return splits

    def load(self, key: str) -> Episode:
        name, demo = self._place(key)
        file = File.at(self._root + name)
        if not demo:
            members(file, "data")  # raises what is wrong with the file
            raise StreamtrainError(f"{file.path} could not be read when the dataset was opened")
        group = Group.at(file, f"data/{demo}/")
        columns = group.columns(partial(_per_step, group))
        if extras := _extras(group.names):
            _align_extras(group, columns, extras)
        _add_labels(group, columns)
        columns = dict(self._with_instruction(key, columns))
        flip, shift = self._corrections(group)
        if flip:
            columns |= _transformed(libero.upright, {n: c for n, c in columns.items() if _OBSERVED.match(n)})
        return self._matched_by_name(key, _transformed(libero.shifted, columns) if shift else columns)

    def default_fields(self, spec: Spec) -> Defaults:
        allowed = {name: field for name, field in spec.items() if not _NEVER_INPUT.match(name)}
        numeric = [name for name, field in allowed.items() if field.is_numeric and field.size]
        observed = [name for name in numeric if _OBSERVED.match(name) and role(name) == "observation"]
        inputs = [name for name in observed if _PROPRIOCEPTION.fullmatch(name)]
        if inputs:
            # With cameras the policy is meant to find the object in the images.
            cameras = [name for name in observed if image_layout(name, spec[name])]
            inputs += cameras or [name for name in observed if name == "obs/object"]
        elif libero.has_libero_fields(spec):
            inputs = [name for name in libero.INPUTS if name in observed]
        states = [name for name in numeric if name.partition("/")[0] == "states"]
        guess = guess_defaults(allowed)
        outputs = ("actions",) if "actions" in numeric else guess.outputs
        chosen = tuple(inputs or observed or states) or guess.inputs
        return Defaults(
            chosen, outputs, notes=(*self._notes(), *(() if outputs else (no_action_note(chosen),)))
        )

    def _place(self, key: str) -> tuple[str, str]:
        """The file and the demo. A file that cannot be read has no demo."""
        if len(self._demos) == 1:
            return next(iter(self._demos)), key
        name, _, demo = (key, "", "") if key in self._demos else key.rpartition("/")
        return name, demo

    def _metadata_parts(self) -> Sequence[str]:
        return list(self._demos)

    def _metadata_part_of(self, key: str) -> str:
        return self._place(key)[0]

    def _stated_metadata(self, part: str) -> Metadata:
        file = File.at(self._root + part)
        if (found := known.get((file, "demo metadata"))) is None:
            found = Group.at(file, f"data/{self._demos[part][0]}/").metadata()
            known.put((file, "demo metadata"), found, 2 * COLUMN_BYTES)
        return found

    def _env_args(self) -> list[dict[str, Any]]:
        """The description of the environment in each file that has one."""
        found = []
        for name in filter(self._demos.get, self._demos):
            with suppress(TypeError, ValueError, KeyError):
                arguments = json.loads(attribute(File.at(self._root + name), "data", "env_args"))
                found += [arguments] * isinstance(arguments["env_name"], str)
        return found

    def _stored_instruction(self, key: str) -> str | None:
        name, demo = self._place(key)
        return group_instruction(File.at(self._root + name), f"data/{demo}/") if demo else None

    def _stored_mark(self, key: str) -> Mark | None:
        name, demo = self._place(key)
        file = File.at(self._root + name)
        if mark := group_mark(file, f"data/{demo}"):
            return mark
        marks = known.get((file, "mask marks"))
        if marks is None:
            marks = known.put((file, "mask marks"), _mask_marks(file, self._demos[name]), COLUMN_BYTES)
        return marks.get(demo)

    def _corrections(self, group: Group) -> tuple[bool, bool]:
        """Whether to turn a demo's frames upright, and whether to shift its rows."""
        header = libero.header(group.file)
        late = header.by_libero and libero.has_libero_fields(group.names)
        return (
            header.upside_down if self._flip_frames is None else self._flip_frames,
            late if self._shift_actions is None else self._shift_actions,
        )

    def _notes(self) -> Iterator[str]:
        name, demos = next(item for item in self._demos.items() if item[1])
        with suppress(StreamtrainError):  # reported when that demo is loaded
            group = Group.at(File.at(self._root + name), f"data/{demos[0]}/")
            flip, shift = self._corrections(group)
            if flip:
                yield (
                    "Frames are stored upside down and are turned upright; do the same to the simulator's "
                    "when you deploy. To keep them as stored, use --format-options flip_frames=false."
                )
            if shift:
                yield (
                    "Each observation was recorded after its row's action, so observation t goes with action "
                    "t+1. To keep the stored rows, use --format-options shift_actions=false."
                )
            unmarked = libero.has_libero_fields(group.names) and not libero.header(group.file).by_libero
            if unmarked and self._flip_frames is None and self._shift_actions is None:
                yield (
                    "These are LIBERO's fields without its attributes, so they are read as stored. To read "
                    "them as LIBERO's, use --format-options flip_frames=true shift_actions=true."
                )

    def _keys(self, name: str, demos: list[str]) -> list[str]:
        return demos if len(self._demos) == 1 else [f"{name}/{demo}" for demo in demos]

    def _reject_conversions(self) -> None:
        """Reject two versions of the same demos. robomimic keeps raw, low-dim and image files together."""
        seen: dict[bytes, tuple[str, tuple[str, ...]]] = {}
        for name, demos in self._demos.items():
            try:
                group = Group.at(File.at(self._root + name), f"data/{demos[0]}/")
                actions = read_whole(group.column("actions")).astype(np.float32).tobytes()
            except (StreamtrainError, IndexError):
                continue
            other, fields = seen.setdefault(actions, (name, group.names))
            if fields != group.names:
                raise StreamtrainError(
                    f"{other} and {name} in {self.path} hold the same demos with different fields. "
                    "Give the path of one file."
                )


def _demos_in(path: str) -> list[str]:
    return [name for name in members(File.at(path), "data") if _DEMO.fullmatch(name)]


def _masks(file: File) -> dict[str, list[str]]:
    if not members(file, "mask"):
        return {}
    group = Group.at(file, "mask/")
    return {name: read_whole(as_text(group.locate(name))).ravel().tolist() for name in group.names}


def _mask_marks(file: File, demos: Sequence[str]) -> dict[str, Mark]:
    """The marks that masks such as `success` and `failed` give. A demo that none lists has the other mark."""
    listed: dict[str, Mark] = {}
    unlisted: dict[str, Mark] = {}
    for name, named in _masks(file).items() if any(map(is_outcome, members(file, "mask"))) else ():
        if (succeeded := outcome(name, True)) is not None:
            mark = Mark(Evidence.STORED, succeeded, f"the mask {name!r}")
            listed |= dict.fromkeys(named, mark)
            unlisted |= dict.fromkeys(demos, mark._replace(succeeded=not succeeded))
    return unlisted | listed


def _per_step(group: Group, name: str) -> Column:
    column = group.column(name)
    if column.dtype.kind in "biuf":
        return column
    return decoded(column, f"{group.file.path}: field {name!r}")


def _transformed(change: Callable[[str, Column], Column], columns: dict[str, Column]) -> dict[str, Column]:
    return {name: Deferred(partial(change, name), column) for name, column in columns.items()}


def _add_labels(group: Group, columns: dict[str, Column]) -> None:
    """Add a demo's HDF5 attributes as fields: LIBERO's instruction, and Isaac Lab's success flag."""
    labels = {"language_instruction": libero.header(group.file).instruction}
    if _is_isaac_lab(group.names):
        labels["success"] = attribute(group.file, group.prefix, "success")
    for name, value in labels.items():
        if value is not None and not np.ndim(value) and "actions" in columns:
            columns.setdefault(name, Deferred(partial(_on_each_row, columns["actions"]), value))


def _on_each_row(actions: Column, value: Any) -> Column:
    return ArrayColumn(np.broadcast_to(value, actions.shape[:1]))


@lru_cache(maxsize=64)
def _is_isaac_lab(names: tuple[str, ...]) -> bool:
    return any(name.startswith(("initial_state/", "states/")) for name in names)


@lru_cache(maxsize=64)
def _extras(names: tuple[str, ...]) -> list[str]:
    """The arrays that the format does not declare as per-step numbers, and which need a closer look."""
    return [name for name in names if not _PER_STEP.match(name)]


def _align_extras(group: Group, columns: dict[str, Column], extras: list[str]) -> None:
    stored = {}
    for name in ("actions", *extras):
        if name in _PROVENANCE:
            del columns[name]
        elif name in columns:
            with suppress(StreamtrainError):  # it stays deferred, and raises if it is asked for
                stored[name] = group.column(name)
    plan = plan_rows(stored)
    columns.update(apply_plan(plan, stored, group.file.path))
    for name in plan.named(Rule.LEFT_OUT):
        del columns[name]
