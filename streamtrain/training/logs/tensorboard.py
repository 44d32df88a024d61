"""Scalars for TensorBoard, which need not be installed to write them."""

import contextlib
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from streamtrain.storage.atomic import writing

_NOT_PLOTTED = ("update", "env")


class TensorBoardWriter:
    """Writes one event file. It deletes earlier ones, which may hold updates that a resumed run repeats."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"events.out.tfevents.{time.time_ns() // 1000}"
        with writing(folder):
            folder.mkdir(exist_ok=True)
            for earlier in folder.glob("events.out.tfevents.*"):
                earlier.unlink()
        self._writer = tf.io.TFRecordWriter(str(self._path))
        self._append(tf.compat.v1.Event(file_version="brain.Event:2"))

    def write(self, group: str, row: Mapping[str, Any]) -> None:
        """Plot a row against its update, and against the steps seen so far if it has those."""
        for prefix, counter in (("", "update"), ("by samples/", "steps")):
            if row.get(counter) in (None, ""):
                continue
            event = tf.compat.v1.Event(step=int(row[counter]))
            for name, value in row.items():
                if name not in (*_NOT_PLOTTED, counter) and value not in (None, ""):
                    tag = f"held out/{name[4:]}" if name.startswith("val_") else f"{group}/{name}"
                    event.summary.value.add(tag=prefix + tag, simple_value=float(value))
            self._append(event)

    def _append(self, event: Any) -> None:
        event.wall_time = time.time()
        with contextlib.suppress(tf.errors.OpError):  # the tables hold the same, and report a full disk
            self._writer.write(event.SerializeToString())
            self._writer.flush()
