"""Chooses the batches, the length and the optimiser, from the data's size and a count of operations.

No clock is read, so the same data gives the same settings on any machine. The constants that turn
operations into seconds describe a typical pair of CPU cores.
"""

import math

import numpy as np

from streamtrain.data.examples import label_key
from streamtrain.data.fields import Output, image_layout, shrunk
from streamtrain.planning.recipe.draft import Draft

EPOCHS = 20

_MOST_SECONDS, _MOST_SECONDS_WITH_CAMERAS = 450, 1500
_LEAST_SECONDS, _SECONDS_PER_STEP, _SECONDS_PER_FRAME = 25, 0.02, 0.07  # small data gets less than the most
_UPDATES_PER_ROOT_STEP = 60
_AMBIGUOUS_FACTOR = 3  # a distribution takes longer to learn than one answer
_CAMERA_PASSES, _CAMERA_PASSES_FOR_CLASSES = 80, 30  # a class needs less precision than a position
_GRID_PASSES = 30
_LEAST_UPDATES = 200

_STEPS_PER_BATCH, _FRAMES_PER_BATCH, _RECURRENT_STEPS_PER_BATCH = 256, 64, 512
_LONGEST_WHOLE, _LONGEST_WHOLE_WITH_CAMERAS = 1000, 200  # steps of an episode that is not cut into windows

_SECONDS_PER_UPDATE = 4e-3
_SECONDS_PER_PRODUCT = 6 / 80e9  # one multiplication and addition, forwards and backwards
_SECONDS_PER_RECURRENT_STEP = 1e-4
_SECONDS_PER_BYTE = 5e-10  # to load
_PRODUCTS_PER_CELL, _SENTENCE_WIDTH = 25_000, 64
_PRODUCTS_PER_PIXEL = {"keypoints": 1150, "flatten": 2500, "frozen": 12_000, "tuned": 36_000}


def choose_batches(draft: Draft) -> None:
    mean, longest = float(np.mean(draft.lengths)), max(draft.lengths)
    if draft["memory"] == "none":
        steps = _FRAMES_PER_BATCH if draft.cameras else _STEPS_PER_BATCH
        draft.choose("", window=draft["stride"] or (1 if draft.cameras else 2))
        most = steps
    else:
        steps, most = _RECURRENT_STEPS_PER_BATCH, 32
        limit = _LONGEST_WHOLE_WITH_CAMERAS if draft.cameras else _LONGEST_WHOLE
        if longest > limit or draft["stride"] or draft["burn_in"] or not draft["pad"]:
            draft.choose("", window=limit // 4, burn_in=limit // 16)
        else:
            draft.choose("", window=0)
        if not draft["window"]:
            draft.choose("", by_length=True)
    rows = 2 ** round(math.log2(max(steps / min(draft["window"] or mean, mean), 1)))
    draft.choose("", batch_size=min(most, max(rows, 4 if draft.cameras else 8)))


def choose_length(draft: Draft, is_ambiguous: bool) -> None:
    mean = float(np.mean(draft.lengths))
    span = min(draft["window"] or mean, mean)
    steps = min(draft["batch_size"] * span, draft.steps)
    seconds = _seconds_per_update(draft, steps, span)
    if given := draft["updates"] or (draft["steps"] and draft["steps"] / steps):
        updates = math.ceil(given)
        draft.choose("", epoch_updates=math.ceil(updates / EPOCHS))
    elif draft["epochs"]:
        updates = draft["epochs"] * (draft["epoch_updates"] or math.ceil(draft.steps / steps))
    else:
        wanted = min(_updates_wanted(draft, steps, is_ambiguous), _time_allowed(draft) / seconds)
        wanted *= draft["effort"] or 1
        epochs = max(1, round(wanted / draft["epoch_updates"])) if draft["epoch_updates"] else EPOCHS
        draft.choose("", epochs=epochs)
        draft.choose("", epoch_updates=_rounded(wanted / EPOCHS))
        updates = draft["epochs"] * draft["epoch_updates"]
    # An encoder that is learned from few demonstrations overfits without more noise and decay.
    learns_keypoints = draft.cameras and draft["pooling"] == "keypoints" and not draft["encoder"]
    for name, value in (
        ("optimizer", "adamw"),
        ("weight_decay", 0.1 if learns_keypoints else 0.01),
        ("learning_rate", 4e-3 if learns_keypoints else 2e-3),
        ("schedule", "cosine"),
        ("warmup", min(200, updates // 10)),
        ("ema", round(1 - 1 / min(max(updates / 20, 10), 1000), 4)),
    ):
        draft.choose("", **{name: value})
    minutes = updates * seconds / 60
    duration = f"{minutes:.0f} min" if minutes >= 1.5 else f"{max(10, round(minutes * 60, -1)):.0f} s"
    reason = f"{draft.steps:,} steps: {updates:,} updates of {steps:.0f}, about {duration} on 2 CPU cores"
    draft.note(reason)


def _updates_wanted(draft: Draft, steps: float, is_ambiguous: bool) -> float:
    """The length for batches of this many steps, if time were no limit."""
    if draft.cameras:
        passes = _CAMERA_PASSES if draft.continuous else _CAMERA_PASSES_FOR_CLASSES
        return max(passes * draft.steps / steps, _LEAST_UPDATES)
    updates = _UPDATES_PER_ROOT_STEP * math.sqrt(draft.steps) * min(1, _RECURRENT_STEPS_PER_BATCH / steps)
    updates *= _AMBIGUOUS_FACTOR if is_ambiguous else 1
    return max(updates, _GRID_PASSES * draft.steps / steps) if draft["grids"] else updates


def _time_allowed(draft: Draft) -> float:
    each, most = (
        (_SECONDS_PER_FRAME, _MOST_SECONDS_WITH_CAMERAS)
        if draft.cameras or draft["grids"]
        else (_SECONDS_PER_STEP, _MOST_SECONDS)
    )
    return min(max(each * draft.steps, _LEAST_SECONDS), most)


def _rounded(count: float) -> int:
    """To two significant digits, and at least 1."""
    return max(1, int(float(f"{count:.2g}")))


def _seconds_per_update(draft: Draft, steps: float, span: float) -> float:
    spec, units, history = draft.reader.spec, draft["units"], draft["history"] or 1
    products, width, loaded = 0.0, 0, float(draft.reader.step_bytes)
    for name in draft.reader.inputs:
        if layout := image_layout(name, spec[name]):
            pretrained = "tuned" if draft["finetune"] else "frozen"
            kept, whole = (math.prod(shrunk(spec[name], layout, it)) for it in (draft["image_size"], 1 << 30))
            loaded -= spec[name].step_bytes * (1 - kept / whole) * draft["antialias"]
            pixels = kept * (draft["crop"] or 1) ** 2
            products += pixels * _PRODUCTS_PER_PIXEL[pretrained if draft["encoder"] else draft["pooling"]]
        elif name in draft["grids"]:
            products, width = products + math.prod(spec[name].shape[:2]) * _PRODUCTS_PER_CELL, width + 128
        elif name in draft.reader.texts:
            width += _SENTENCE_WIDTH
        else:
            width += spec[name].size * history * (draft["id_size"] if name in draft["ids"] else 1)
    for following in filter(None, draft["dense"]):
        products, width = products + width * following, following
    width += 128 * len(draft.cameras)
    recurrent = draft["memory"] in ("lstm", "gru")
    for _ in range(draft["layers"]):
        attention = (8 * units + 4 * min(span, draft["context"])) if draft["context"] else 0
        products, width = products + (4 * (width + units) if recurrent else width + attention) * units, units
    read = steps * (1 + (draft["burn_in"] + history - 1) / span)
    products *= read
    for text in draft["outputs"]:
        output = Output.parse(text, draft.reader.source_spec)
        size = spec[label_key(output.name)].size * (1 if output.kind.discrete else draft["chunk"] or 1)
        if output.head in ("flow", "denoiser"):
            inner = draft["flow_units"]
            blocks = draft["flow_blocks"] * (2 * inner + width)
            products += steps * draft["denoiser_draws"] * inner * (2 * size + width + blocks)
        else:
            products += steps * width * size
    return (
        _SECONDS_PER_UPDATE
        + products * _SECONDS_PER_PRODUCT
        + recurrent * draft["layers"] * span * _SECONDS_PER_RECURRENT_STEP
        + read * loaded * _SECONDS_PER_BYTE
    )
