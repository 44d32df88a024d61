"""Applies the rules of the automatic recipe, in order."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streamtrain.data.coding import Coding
from streamtrain.data.dataset import Dataset
from streamtrain.data.examples import label_key
from streamtrain.data.metadata import metadata_of
from streamtrain.planning.fields import Fields
from streamtrain.planning.recipe import columns, length, network, timing
from streamtrain.planning.recipe.draft import Draft
from streamtrain.planning.recipe.probe import probe
from streamtrain.planning.sampling import read_sample
from streamtrain.planning.texts import Texts
from streamtrain.stream.pool import Pool

# The demonstrations count as ambiguous if the observation leaves this share of the movement unexplained.
_AMBIGUOUS = 0.15
_TEXT_DROPOUT = 0.05


def draft_recipe(
    pool: Pool,
    train: Dataset,
    fields: Fields,
    given: Mapping[str, Any],
    own_model: bool,
    added: str | None = None,
) -> Draft | None:
    """Choose every setting that is not `given`. None if no training episode could be read.

    Args:
        own_model: the user builds the network, so only the training is chosen.
        added: the instruction, if it is among the inputs although the user did not ask for it.
    """
    reader = fields.reader(train.loader, train.spec).with_stored_labels()
    sample = read_sample(pool, reader, train.episode_keys)
    if not sample.episodes:
        return None
    free = frozenset(output.name for output in fields.outputs) - fields.given_heads
    given = {name: value for name, value in given.items() if name != "outputs"}
    draft = Draft(given, reader, free, sample, len(train), metadata_of(train.loader))
    is_ambiguous = False
    if added:
        reason = (
            f"{added} tells the tasks apart: an optional input, hidden in {_TEXT_DROPOUT:.0%} of the training"
        )
        draft.choose("", inputs=fields.inputs)
        draft.choose(reason, text_dropout=_TEXT_DROPOUT)
    if own_model:
        draft.choose("", outputs=tuple(map(str, fields.outputs)))
    else:
        is_ambiguous = _choose_network(draft, fields)
    length.choose_batches(draft)
    length.choose_length(draft, is_ambiguous)
    return draft


def instruction_to_add(pool: Pool, texts: Texts, train: Dataset, fields: Fields) -> str | None:
    """The instruction, if the default inputs lack it and the training episodes have more than one."""
    if fields.given_inputs or fields.texts(train.spec) or not texts.instruction:
        return None
    sentences = {it for own in texts.sentences(train, texts.instruction, pool).values() for it in own}
    return texts.instruction if len(sentences) > 1 else None


def _choose_network(draft: Draft, fields: Fields) -> bool:
    """Choose the representation and the network. Returns whether the demonstrations are ambiguous."""
    columns.choose_ids(draft)
    columns.choose_scaling(draft)
    codings = columns.choose_rotations(draft)
    columns.choose_two_valued(draft, codings)
    following = columns.choose_relative(draft)
    found, is_ambiguous = None, False
    if draft.commands:
        keys = {label_key(output.name): output.name in following for output in draft.commands}
        actions = _encoded(draft, codings, list(keys))
        steady = timing.steady_steps(draft, actions)
        observations = _encoded(
            draft, codings, [name for name in draft.reader.inputs if name in draft.sample]
        )
        # Of a position target, the observation trivially explains where it is, and not where it is going.
        later = actions[draft.sample.later(steady)]
        moving = np.concatenate(
            [np.full(_encoded(draft, codings, [key]).shape[1], keys[key]) for key in keys]
        )
        found = probe(draft.sample, observations, np.where(moving, later - actions, actions))
        is_ambiguous = found is not None and found.unexplained > _AMBIGUOUS and not found.needs_memory
        timing.choose_chunk(draft, steady, is_ambiguous)
    network.choose_memory(draft, found)
    network.choose_inputs(draft, fields.history)
    network.choose_heads(draft, is_ambiguous, found is not None)
    timing.choose_trimming(draft)
    return is_ambiguous


def _encoded(draft: Draft, codings: Mapping[str, Coding], keys: list[str]) -> np.ndarray:
    rows = {key: draft.sample.rows(key) for key in ["", *keys]}
    return np.hstack([codings[key].encode(it) if key in codings else it for key, it in rows.items()])
