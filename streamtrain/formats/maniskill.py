"""ManiSkill's trajectories: HDF5 groups `traj_<N>`, described by a JSON file of the same name."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from streamtrain.data.columns import Column, LazyEpisode
from streamtrain.data.defaults import Defaults
from streamtrain.data.fields import Spec, image_layout
from streamtrain.data.health.failures import Mark, stored_mark
from streamtrain.data.loader import Episode
from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError, listing, printable, shell_word
from streamtrain.formats.base import FileLoader
from streamtrain.formats.common.alignment import apply_plan, plan_rows
from streamtrain.formats.common.columns import broken
from streamtrain.formats.common.folders import HDF5_SUFFIXES, Survey, find_files, in_order
from streamtrain.formats.filetypes.hdf5 import Group, members
from streamtrain.formats.filetypes.json_files import read_json
from streamtrain.storage.files import COLUMN_BYTES, File, Location, exists, known

_PROBED_FILES = 16
_TRAJECTORY = re.compile(r"traj_\d+")
_OBSERVED = re.compile(r"obs(/|$)")
_NO_INPUT = re.compile(r"obs/(sensor_param|camera_param|pointcloud)/|.*(segmentation|Segmentation|Position)$")


class ManiSkillLoader(FileLoader):
    """ManiSkill 2 and 3. A key is `traj_<N>`, or `<file>/traj_<N>` if there are several files."""

    format_name = "maniskill"

    def __init__(self, path: Location, **options: Any) -> None:
        super().__init__(path, **options)
        self._root, names = find_files(self.path, HDF5_SUFFIXES)
        found: dict[str, list[str]] = {}
        errors = []
        for name in names:
            try:
                found |= {name: own} if (own := _trajectories(self._root / name)) else {}
            except StreamtrainError as error:
                found[name] = [""]  # listed as one episode, so that it is reported or skipped like any other
                errors.append(error)
        if len(errors) == len(found):
            raise errors[0] if errors else StreamtrainError(f"found no traj_<N> groups in {self.path}")
        self._places = {
            "/".join(filter(None, [name * (len(found) > 1), group])): (name, group)
            for name, groups in found.items()
            for group in groups
        }
        self._control_mode = self._only_control_mode()
        self._reject_conversions({name: groups[0] for name, groups in found.items() if groups[0]})
        self._find_instructions(list(self._places))

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        for path in survey.ending(*HDF5_SUFFIXES)[:_PROBED_FILES]:
            with suppress(StreamtrainError):
                groups = _trajectories(path)
                is_described = len(groups) > 1 or exists(path.with_suffix(".json"))
                if groups and is_described and "actions" in members(File.at(path), groups[0]):
                    return True
        return False

    def list_episodes(self) -> list[str]:
        return list(self._places)

    def load(self, key: str) -> Episode:
        name, trajectory = self._places[key]
        file = File.at(self._root / name)
        if not trajectory:
            members(file, "/")  # raises what is wrong with the file
            raise StreamtrainError(f"{file.path} could not be read when the dataset was opened")
        group = Group.at(file, f"{trajectory}/")
        stored: dict[str, Column] = {}
        for field in group.names:
            try:
                column = group.column(field)
                stored |= {field: column} if all(column.shape[1:]) else {}  # `obs` is empty if none was saved
            except StreamtrainError as error:
                stored[field] = broken(str(error))
        return LazyEpisode(self._with_instruction(key, apply_plan(plan_rows(stored), stored, file.path)))

    def default_fields(self, spec: Spec) -> Defaults:
        observed = [name for name, it in spec.items() if _OBSERVED.match(name) and it.is_numeric]
        inputs = [name for name in observed if not _NO_INPUT.match(name)]
        if any(name.endswith("/rgb") for name in inputs):
            inputs = [it for it in inputs if it.endswith("/rgb") or not image_layout(it, spec[it])]
        return Defaults(
            tuple(inputs), ("actions",) * ("actions" in spec), notes=tuple(self._notes(bool(observed)))
        )

    def _notes(self, has_observations: bool) -> Iterator[str]:
        if self._control_mode:
            yield f"The actions are for the control mode {printable(self._control_mode)}."
        if has_observations:
            yield "The final observation has no action and is dropped."
        else:
            path = shell_word(str(self._root / next(iter(self._places.values()))[0]))
            yield (
                "These trajectories hold no observations. ManiSkill adds them in a new file with: python -m "
                f"mani_skill.trajectory.replay_trajectory --traj-path {path} --use-env-states --save-traj "
                "--obs-mode state (or rgb, for cameras)."
            )

    def _description(self, name: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """The environment's arguments, and the entry of each trajectory. Both are empty without the JSON."""
        if not exists(path := (self._root / name).with_suffix(".json")):
            return {}, {}
        if (found := known.get(key := (File.at(path), "maniskill"))) is None:
            stated = read_json(str(path))
            try:
                arguments = dict(stated.get("env_info", {}).get("env_kwargs", {}))
                entries = {f"traj_{it['episode_id']}": it for it in stated["episodes"]}
            except (LookupError, TypeError, AttributeError, ValueError):
                raise StreamtrainError(f"{path} must list `episodes`, each with its `episode_id`") from None
            found = known.put(key, (arguments, entries), COLUMN_BYTES * len(entries))
        return found

    def _stated_metadata(self, part: str) -> Metadata:
        arguments = self._description(next(iter(self._places.values()))[0])[0]
        return Metadata((arguments.get("sim_config") or arguments).get("control_freq"))

    def _stored_mark(self, key: str) -> Mark | None:
        name, trajectory = self._places[key]
        entry = self._description(name)[1].get(trajectory, {})
        return stored_mark(entry, "its JSON") or stored_mark(entry.get("info") or {}, "its JSON")

    def _only_control_mode(self) -> str | None:
        modes: dict[str, str] = {}
        for name in dict.fromkeys(name for name, _ in self._places.values()):
            entries = self._description(name)[1].values()
            modes |= {str(it["control_mode"]): name for it in entries if it.get("control_mode")}
        if len(modes) > 1:
            raise StreamtrainError(
                f"{self.path} has actions for several control modes, which mean different things: "
                f"{listing(f'{mode} in {name}' for mode, name in modes.items())}. Give the path of one file."
            )
        return next(iter(modes), None)

    def _reject_conversions(self, firsts: dict[str, str]) -> None:
        """A replay of trajectory.h5 is saved beside it, under a name such as trajectory.rgb.MODE.h5."""
        seen: dict[str, tuple[str, tuple[str, ...]]] = {}
        for name, trajectory in firsts.items():
            fields = Group.at(File.at(self._root / name), f"{trajectory}/").names
            other, own = seen.setdefault(re.sub(r"\.[^/]*$", "", name), (name, fields))
            if own != fields:
                raise StreamtrainError(
                    f"{other} and {name} in {self.path} hold the same trajectories with different fields. "
                    "Give the path of one file."
                )


def _trajectories(path: Path) -> list[str]:
    return in_order(filter(_TRAJECTORY.fullmatch, members(File.at(path), "/")))
