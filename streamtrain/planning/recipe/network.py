"""Chooses the network: memory, image encoder, heads and widths."""

from dataclasses import replace

from streamtrain.data.examples import label_key
from streamtrain.planning.recipe.draft import Draft
from streamtrain.planning.recipe.probe import Probe

_MOST_WHITENED = 256  # columns
_LONGEST_MEMORY, _LONGEST_CONTEXT = 200, 256  # steps
_HISTORY_NOISE = 0.1
_STATE_DROPOUT = 0.1
_IMAGE_SIZE, _CROP = 96, 0.85
_CAMERA_DRAWS, _DENOISER_STEPS = 4, 5
_DENOISER_NOISE = 0.7  # less than in training, which avoids rare actions and still gets out of a stall
_WIDE_CHUNK = 1000  # numbers in a chunk, above which the denoiser is widened


def choose_memory(draft: Draft, probe: Probe | None) -> None:
    """With cameras the probe sees only the state, whose past also tells what the images show."""
    if not draft.continuous:
        draft.choose("discrete actions often depend on what is out of view: using a GRU", memory="gru")
    elif probe and probe.needs_memory and not draft.sees:
        reason = f"earlier steps explain {probe.memory_gain:.0%} of the ambiguous actions: using a GRU"
        draft.choose(reason, memory="gru")
    elif draft.sees:
        draft.choose(
            "one frame and no history, so that the policy cannot just continue its motion", memory="none"
        )
    else:
        found = "earlier steps add nothing" if probe else "too few episodes to tell whether memory helps"
        draft.choose(f"{found}: using the last two observations", memory="none")
    if draft["memory"] == "transformer":
        draft.choose("", context=max(2, min(max(draft.lengths), _LONGEST_CONTEXT)))
    elif draft["memory"] != "none":
        draft.choose("", memory_span=max(2, min(max(draft.lengths), _LONGEST_MEMORY)))


def choose_inputs(draft: Draft, default_history: int) -> None:
    """`default_history` is the one that the dataset's loader asks for."""
    history = 1 if draft.sees or not draft.continuous else 2
    draft.choose("", history=max(history, default_history))
    columns = sum(draft.reader.spec[name].size for name in draft.states)
    if draft.continuous and 0 < columns <= _MOST_WHITENED:
        draft.choose("", whiten=True)
    if draft["whiten"] and draft["history"] > 1:
        draft.choose("", history_noise=_HISTORY_NOISE)
    if draft.cameras and draft.continuous:
        draft.choose("", image_size=_IMAGE_SIZE)
        draft.choose("", crop=_CROP)
        draft.choose("", color_contrast=not draft["encoder"])
        encoder = "pretrained features" if draft["encoder"] else "keypoints"
        reason = f"images: {encoder} from random crops at up to {draft['image_size']} pixels"
        draft.choose(reason, pooling="keypoints")
    if draft.sees and draft["whiten"]:
        reason = f"hiding the state in {_STATE_DROPOUT:.0%} of the steps, so that the policy uses its cameras"
        draft.choose(reason, state_dropout=_STATE_DROPOUT)


def choose_heads(draft: Draft, is_ambiguous: bool, was_probed: bool) -> None:
    free = [output.name for output in draft.commands if output.name in draft.free_heads]
    if not draft.may_decode:
        draft.note(
            "--loss needs a plain head: no denoiser, no clipping, and no rules for single action columns"
        )
        free = []
    outputs = [replace(it, head="denoiser") if it.name in free else it for it in draft.reader.outputs]
    draft.choose("", outputs=tuple(map(str, outputs)))
    if any(output.head == "denoiser" for output in outputs):
        if is_ambiguous:
            reason = "the demonstrations act in several ways: a denoiser head, which samples one of them"
        else:
            found = "the demonstrations mostly agree" if was_probed else "few demonstrations"
            reason = f"{found}: a denoiser head, which takes the likeliest action"
        draft.choose(reason, denoiser_noise=_DENOISER_NOISE * is_ambiguous)
        if not any(output.head == "flow" for output in outputs):
            draft.choose("", flow_steps=_DENOISER_STEPS)
    if draft.commands and draft.may_decode:
        draft.choose("", decode=True)
    iterative = [it for it in outputs if it.head in ("denoiser", "flow")]
    for output in iterative:
        size = draft.reader.spec[label_key(output.name)].size * (draft["chunk"] or 1)
        needed = 2 * size if output.head == "flow" else 512 if size > _WIDE_CHUNK else 0
        if needed > draft["flow_units"]:
            draft.choose(f"{output.name} has {size} numbers in a chunk: widening its head", flow_units=needed)
    if draft.cameras and any(it.head == "denoiser" for it in iterative):
        draft.choose("", denoiser_draws=_CAMERA_DRAWS)
    if draft["memory"] != "none":
        return
    # These heads are deep networks themselves.
    if len(iterative) == len(outputs) and not draft.given.keys() & {"units", "dropout"}:
        draft.choose("", dense=(0,))
        draft.choose("", layers=0)
    else:
        draft.choose("", dense=(256, 256))
        draft.choose("", units=256)
