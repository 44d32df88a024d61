"""The folder that `streamtrain embed` writes: episodes with an encoder's features in place of images."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streamtrain.data.columns import LazyEpisode
from streamtrain.data.defaults import Defaults
from streamtrain.data.fields import Spec
from streamtrain.data.loader import Episode, EpisodeLoader, inner_loaders
from streamtrain.data.metadata import Metadata
from streamtrain.errors import StreamtrainError, listing
from streamtrain.formats.base import FileLoader
from streamtrain.formats.common.folders import Survey
from streamtrain.formats.filetypes.named_arrays import stored_arrays
from streamtrain.storage.files import File, Location, exists, read_bytes

RECORD, ENCODER = "embeddings.json", "encoder.keras"
FORMAT_VERSION = 1

_ENTRIES = ("complete", "encoder", "encoder_digest", "cameras", "defaults")
_FINAL_ENTRIES = ("episodes", "splits")  # written once every episode is there


@dataclass(frozen=True)
class Camera:
    """The shape and layout of a field's original uint8 images, and the size that the encoder was given."""

    shape: tuple[int, ...]
    layout: str
    size: tuple[int, int]
    antialias: bool


def cameras_in(record: Mapping[str, Any]) -> dict[str, Camera]:
    return {
        name: Camera(
            tuple(it["shape"]), it["layout"], (it["size"][0], it["size"][1]), it.get("antialias", False)
        )
        for name, it in record.items()
    }


def method_of(record: Mapping[str, Any]) -> tuple[str, dict[str, Camera]]:
    """All that decides an image's features, from the record of embeddings."""
    return record["encoder_digest"], cameras_in(record["cameras"])


def read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads(read_bytes(folder / RECORD))
        version = int(record["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise StreamtrainError(f"cannot read {folder / RECORD}: {error!r}") from None
    if version > FORMAT_VERSION:
        raise StreamtrainError(f"{folder} has format version {version}, which is newer than this streamtrain")
    needed = (*_ENTRIES, *_FINAL_ENTRIES) if record.get("complete") else _ENTRIES
    if missing := [name for name in needed if name not in record]:
        raise StreamtrainError(f"{folder / RECORD} is damaged: it lacks {listing(missing)}")
    return record


class EmbeddingsLoader(FileLoader):
    """The output of `streamtrain embed`. Keys, field names, splits and defaults are the source dataset's."""

    format_name = "embeddings"

    def __init__(self, path: Location, **options: Any) -> None:
        super().__init__(path, **options)
        self.path = _folder_in(Survey.of(self.path)) or self.path
        self.record = read_record(self.path)
        if not self.record["complete"]:
            raise StreamtrainError(
                f"{self.path} is not complete. Run the same `streamtrain embed` again to finish it."
            )

    @classmethod
    def detect(cls, survey: Survey) -> bool:
        return _folder_in(survey) is not None

    @property
    def _embedded_fields(self) -> list[str]:
        """The health checks skip these, since features are not measurements."""
        return list(self.record["cameras"])

    def list_episodes(self) -> list[str]:
        return list(self.record["episodes"])

    def list_splits(self) -> Mapping[str, Sequence[str]]:
        return self.record["splits"]

    def load(self, key: str) -> Episode:
        return LazyEpisode(stored_arrays(File.at(self.path / self.record["episodes"][key])))

    def default_fields(self, spec: Spec) -> Defaults:
        saved = self.record["defaults"]
        cameras = ", ".join(self.record["cameras"])
        note = f"Features of {self.record['encoder']}. The twin will take images: {cameras}."
        inputs = tuple(name for name in saved["inputs"] if name in spec)
        return Defaults(inputs, tuple(saved["outputs"]), saved["history"], (note,), saved["no_loss"])

    def _stated_metadata(self, part: str) -> Metadata:
        return Metadata(**self.record.get("metadata", {}))


def _folder_in(survey: Survey) -> Path | None:
    """Find the embeddings folder. A subfolder counts only if no other data, such as its source, is there."""
    for folder in (survey.path, *(file.parent for file in survey.files if file.name == RECORD)):
        if exists(folder / RECORD) and exists(folder / ENCODER):
            return folder if all(folder in file.parents for file in survey.files) else None
    return None


def embeddings_behind(loader: EpisodeLoader) -> EmbeddingsLoader | None:
    """The `EmbeddingsLoader` inside `loader`, if any. Mixed sources must share the encoder and cameras."""
    found = [leaf for leaf in inner_loaders(loader) if isinstance(leaf, EmbeddingsLoader)]
    for other in found[1:]:
        if method_of(other.record) != method_of(found[0].record):
            raise StreamtrainError(
                f"{found[0].path} and {other.path} differ in their encoder or their cameras"
            )
    return found[0] if found else None
