"""What a run and `inspect` take from ROS bags besides episodes: the topics, and how they were aligned."""

from collections.abc import Collection
from typing import Any

from streamtrain.data.dataset import Dataset
from streamtrain.data.fields import image_layout
from streamtrain.data.loader import EpisodeLoader, inner_loaders
from streamtrain.data.selection import parse_joined
from streamtrain.errors import shell_word
from streamtrain.formats.blend import Blend, column_order_of, definitions_for
from streamtrain.formats.rosbag.loader import RosbagLoader
from streamtrain.planning.fields import Fields
from streamtrain.settings.definitions import Settings
from streamtrain.settings.options import flag

_CARRIED = ("format", "rate", "select", "exclude", "successes_only", "split_seed", "recipe", "effort")


def live_alignment(loader: EpisodeLoader, inputs: Collection[str]) -> dict[str, Any]:
    """How live messages become these inputs. Of several sources, the first one with bags counts."""
    for number, own in enumerate(inner_loaders(loader)):
        if isinstance(own, RosbagLoader):
            define, sources = _definitions(loader, number, inputs) if isinstance(loader, Blend) else ({}, [])
            fields = [*(name for name in inputs if name not in define), *sources]
            alignment = own._live_alignment(fields, column_order_of(loader))
            return alignment | {"define": define} if alignment["topics"] else {}
    return {}


def _definitions(blend: Blend, number: int, inputs: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """The `--define` of each input in one source, and the fields that they are made of."""
    own = sorted(definitions_for([blend.present[number]], blend.define).items(), key=lambda it: ":" in it[0])
    define = {name: text for target, text in own if (name := target.rpartition(":")[2]) in inputs}
    return define, [
        it.field for text in define.values() for it in parse_joined(text, blend._own_specs[number])
    ]


def topics_and_command(
    dataset: Dataset, settings: Settings, fields: Fields | None, skips: bool
) -> dict[str, Any]:
    """The `topics` of a dataset of bags, and a `command` that spells out what `fit` would choose for it."""
    if not isinstance(loader := dataset.loader, RosbagLoader):
        return {}
    if fields:
        inputs, outputs = fields.inputs, settings.outputs or loader.default_fields(dataset.spec).outputs
        used = [it.field for it in fields.outputs]
    else:  # without a command topic, the policy predicts where the robot goes next
        inputs = settings.inputs or loader.default_fields(dataset.spec).inputs
        states = [name for name in inputs if not image_layout(name, dataset.spec[name])]
        used = [name for name in states if name.endswith("/position")] or states
        outputs = tuple(f"{name}@1" for name in used)
    found: dict[str, Any] = {"topics": loader._topic_table()}
    if inputs and outputs and not settings.loader:
        options = settings.format_options | loader._options_for([*inputs, *used])
        words = ["--episodes-dir", *settings.episodes_dir]
        words += ["--format-options", *(f"{name}={value}" for name, value in options.items())]
        for name in _CARRIED:
            if (value := getattr(settings, name)) != getattr(Settings(), name):
                words += [
                    flag(name),
                    *map(str, value if isinstance(value, tuple) else [value] * (value is not True)),
                ]
        words += ["--on-error", "skip"] * skips
        words += ["--inputs", *inputs, "--outputs", *outputs]
        found["command"] = f"streamtrain fit {' '.join(map(shell_word, words))}"
    return found
