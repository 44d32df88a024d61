"""robomimic's HDF5 layout: many episodes in a file, as groups `data/demo_<N>`."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from streamtrain.data.columns import Column, LazyEpisode
from streamtrain.data.defaults import Defaults, guess_defaults, role
from streamtrain.data.fields import Spec, picture_layout
from streamtrain.data.loader import Episode
from streamtrain.errors import StreamtrainError, listing, warn
from streamtrain.formats.alignment import Rule, apply_plan, decoded, plan_rows
from streamtrain.formats.base import FileLoader
from streamtrain.formats.disk import File
from streamtrain.formats.folders import HDF5_SUFFIXES, PathLike, Survey, find_files, in_order
from streamtrain.formats.hdf5 import Group, members
from streamtrain.formats.wrappers import as_text, read_whole

_PROBED_FILES = 16
_DEMO = re.compile(r"demo_?\d+")
_PER_STEP = re.compile(
    r"(actions|actions_abs|rewards|dones)$|(states|obs|next_obs|action_dict|datagen_info)(/|$)"
)
# MimicGen's record of where a demo came from. Its length differs between demos and is not theirs.
_PROVENANCE = ("src_demo_inds", "src_demo_labels")
_PROPRIOCEPTION = re.compile(r"obs/robot\d+_(eef_pos|eef_quat|gripper_qpos)")
# `datagen_info` holds the controller's targets, which are the action in another form.
_NEVER_INPUT = re.compile(r"(obs/)?datagen_info/|initial_state/")


class RobomimicLoader(FileLoader):
    """robomimic files, and those of robosuite, MimicGen and Isaac Lab, which share the layout.

    A key is `demo_<N>` if there is one file, and `<file>/demo_<N>` if there are several. The filter keys
    under `mask/` are the splits.
    """

    format_name = "robomimic"

    def __init__(self, path: PathLike, **options: Any) -> None:
        super().__init__(path, **options)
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
            warn(f"left out, having no data/demo_<N> groups: {listing(foreign, 5)}")
        if len(self._demos) > 1:
            self._refuse_conversions()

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
        if "train" in splits:  # otherwise a file without masks would silently not be trained on
            splits["train"] = in_order(splits["train"] + unsplit)
        return splits

    def load(self, key: str) -> Episode:
        if len(self._demos) == 1:
            name, demo = next(iter(self._demos)), key
        else:
            name, _, demo = (key, "", "") if key in self._demos else key.rpartition("/")
        file = File.at(self._root + name)
        if not demo:
            members(file, "data")  # raises what is wrong with the file
            raise StreamtrainError(f"{file.path} could not be read when the dataset was opened")
        group = Group.at(file, f"data/{demo}/")
        columns = group.columns(partial(_per_step, group))
        if extras := _extras(group.names):
            _align_extras(group, columns, extras)
        return LazyEpisode(columns)

    def default_fields(self, spec: Spec) -> Defaults:
        allowed = {name: field for name, field in spec.items() if not _NEVER_INPUT.match(name)}
        numeric = [name for name, field in allowed.items() if field.is_numeric and field.size]
        observed = [name for name in numeric if name.startswith("obs/") and role(name) == "observation"]
        inputs = [name for name in observed if _PROPRIOCEPTION.fullmatch(name)]
        if inputs:
            # With cameras the policy is meant to find the object in the pictures.
            cameras = [name for name in observed if picture_layout(name, spec[name])]
            inputs += cameras or [name for name in observed if name == "obs/object"]
        states = [name for name in numeric if name.partition("/")[0] == "states"]
        guess = guess_defaults(allowed)
        outputs = ("actions",) if "actions" in numeric else guess.outputs
        return Defaults(tuple(inputs or observed or states) or guess.inputs, outputs)

    def _keys(self, name: str, demos: list[str]) -> list[str]:
        return demos if len(self._demos) == 1 else [f"{name}/{demo}" for demo in demos]

    def _refuse_conversions(self) -> None:
        """robomimic keeps the raw, low-dimensional and image versions of the same demos side by side."""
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


def _per_step(group: Group, name: str) -> Column:
    column = group.column(name)
    if column.dtype.kind in "biuf":
        return column
    return decoded(column, f"{group.file.path}: field {name!r}")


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
