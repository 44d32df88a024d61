"""`embed`: runs a frozen encoder over a dataset once. Each episode becomes a file, so the work can resume."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

from streamtrain.data.dataset import Dataset
from streamtrain.data.episode import length_of, spec_of
from streamtrain.data.fields import Spec, check_inputs, image_layout, is_colour, shrunk
from streamtrain.data.metadata import metadata_in
from streamtrain.data.reader import Reader
from streamtrain.data.summary import blocks
from streamtrain.errors import EpisodeError, StreamtrainError, listing
from streamtrain.formats.embeddings import ENCODER, FORMAT_VERSION, RECORD, Camera, cameras_in, read_record
from streamtrain.planning.sources import labelled_paths
from streamtrain.runs.display import Display
from streamtrain.runs.folder import RunFolder
from streamtrain.settings.definitions import Settings
from streamtrain.storage.atomic import atomic_file, write_arrays, write_text
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.feed import Feed, default_buffer_bytes
from streamtrain.stream.pool import Pool
from streamtrain.stream.sampler import Sampler
from streamtrain.stream.scan import map_episodes

_FRAMES_AT_ONCE = 32


def embed(dataset: Dataset, settings: Settings, out: Path, display: Display) -> str:
    """Write the episodes that `out` still lacks, and return a sentence that says what was done."""
    if not settings.encoder:
        raise StreamtrainError("say which encoder to run, with --encoder PRESET or --encoder FILE.keras")
    defaults = dataset.loader.default_fields(dataset.spec)
    cameras = _cameras(dataset.spec, settings, defaults.inputs)
    for source in map(Path, labelled_paths(settings).values()):
        if out.resolve().is_relative_to(source.resolve()):
            raise StreamtrainError(
                f"--out must lie outside {source}, or its files would be read as episodes there"
            )
    earlier = read_record(out) if (out / RECORD).exists() else None
    if earlier is None and not (out / ENCODER).exists():
        RunFolder(out).check_unused("--out")
    if earlier and not any("antialias" in camera for camera in earlier["cameras"].values()):
        cameras = {name: replace(camera, antialias=False) for name, camera in cameras.items()}  # as it began

    from streamtrain.models.attach_encoder import save_encoder
    from streamtrain.models.layers.pretrained import load_encoder

    encoder = load_encoder(settings.encoder, trainable=False)
    record = {
        "format_version": FORMAT_VERSION,
        "complete": False,
        "encoder": settings.encoder,
        "encoder_digest": _digest(encoder.get_weights()),
        "cameras": {name: asdict(camera) for name, camera in cameras.items()},
        "defaults": {**asdict(defaults), "inputs": list(settings.inputs or defaults.inputs), "notes": []},
        "metadata": asdict(metadata_in(dataset.spec, dataset.rate)),
    }
    if earlier and (earlier["encoder_digest"], cameras_in(earlier["cameras"])) != (
        record["encoder_digest"],
        cameras,
    ):
        raise StreamtrainError(
            f"{out} holds features from other weights, images or sizes. Choose another --out."
        )
    spec = {
        name: field
        for name, field in dataset.spec.items()
        if name in cameras or not image_layout(name, field)
    }
    reader = Reader(dataset.loader, spec, [name for name, field in spec.items() if field.is_text])
    error_policy = ErrorPolicy(settings.on_error == "skip")
    with Pool(settings.workers, settings.load_timeout) as pool:
        files, due = _list_work(pool, reader, dataset.episode_keys, out, error_policy, display)
        with RunFolder(out).locked(), display.counting("embedding episodes", len(due)) as advance:
            with atomic_file(out / ENCODER) as temporary:
                save_encoder(encoder, temporary)
            write_text(out / RECORD, json.dumps(record))
            sampler = Sampler(list(due), 1, shuffle=False, window=_FRAMES_AT_ONCE, lengths=list(due.values()))
            feed = Feed(pool, reader, sampler, error_policy, default_buffer_bytes(), augment=False)
            for key, episode in _encoded(feed, cameras, out / ENCODER) if due else ():
                if key not in error_policy.skipped:
                    write_arrays(out / files[key], episode)
                advance()
            done = {key: file for key, file in files.items() if key not in error_policy.skipped}
            splits = {
                name: [key for key in part.episode_keys if key in done]
                for name, part in dataset.splits.items()
            }
            write_text(
                out / RECORD, json.dumps(record | {"complete": True, "episodes": done, "splits": splits})
            )
    skipped = f", {len(error_policy.skipped)} skipped" if error_policy.skipped else ""
    before = f"; {len(files) - len(due)} were done before" if len(due) < len(files) else ""
    return f"embedded {listing(cameras)} of {len(due)} episode(s){before}{skipped}"


def _list_work(
    pool: Pool, reader: Reader, keys: list[str], out: Path, error_policy: ErrorPolicy, display: Display
) -> tuple[dict[str, str], dict[str, int]]:
    """The file of each usable episode, and the length of each whose file is missing."""
    files: dict[str, str] = {}
    due: dict[str, int] = {}
    with display.counting("reading episodes", len(keys)) as advance:
        for key, found in map_episodes(pool, reader, keys, _contents):
            if isinstance(found, EpisodeError):
                error_policy.report(found)
            else:
                files[key] = f"episodes/{found[0]}.npz"  # named by digest, so a changed episode is redone
                due |= {} if (out / files[key]).exists() else {key: found[1]}
            advance()
    return files, due


def _contents(reader: Reader, key: str) -> tuple[str, int]:
    """An episode's digest and length. Hashing every value costs far less than encoding the images."""
    columns = reader.open(key)
    spec = spec_of(columns)
    values = (rows for name, column in columns.items() for _, rows in blocks(column, spec[name], None))
    return _digest(chain([np.array([key, *columns])], values)), length_of(columns)


def _cameras(spec: Spec, settings: Settings, default_inputs: tuple[str, ...]) -> dict[str, Camera]:
    check_inputs(settings.inputs, spec)
    cameras = {}
    for name in settings.inputs or default_inputs:
        if (layout := image_layout(name, spec[name])) and is_colour(name, spec[name]):
            size = shrunk(spec[name], layout, settings.image_size)
            cameras[name] = Camera(spec[name].shape, layout, size, settings.antialias)
    if not cameras:
        colour = [name for name, field in spec.items() if is_colour(name, field)]
        remedy = f"Choose --inputs from: {listing(colour)}" if colour else "The dataset has none."
        raise StreamtrainError(f"no input holds uint8 colour images. {remedy}")
    return cameras


def _digest(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.blake2b(digest_size=12)
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()


def _encoded(
    feed: Feed, cameras: dict[str, Camera], encoder_file: Path
) -> Iterator[tuple[str, dict[str, Any]]]:
    from streamtrain.models.attach_encoder import encoding_function

    encode = encoding_function(cameras, encoder_file)
    batches = (batch for _, batch in feed.batches(0, feed.sampler.batches_per_epoch) if batch is not None)
    for key, windows in groupby(batches, lambda batch: batch.episode_keys[0]):
        parts = []
        for batch in windows:
            rows = {name: array[batch.mask] for name, array in {**batch, **batch.texts}.items()}
            parts.append(rows | encode(rows))
        yield key, {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
