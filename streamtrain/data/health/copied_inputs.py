"""`copy of input`: a label that equals an input of the same step, instead of saying where to go next."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from streamtrain.data.defaults import role
from streamtrain.data.fields import Output
from streamtrain.data.health.layout import Block, Layout, Suspect, Suspects
from streamtrain.data.health.problems import Problem
from streamtrain.data.health.usual import Usual
from streamtrain.errors import shell_word

_GAP = 0.1  # of the label's mean move. A target that is reached in one step has a gap of 1
_LEAST_STEPS = 4


def find(layout: Layout, block: Block) -> Iterator[Suspect]:
    states = layout.states
    for number, output in enumerate(layout.outputs):
        part = layout.vectors.get(output.field)
        if not part or output.shift or output.kind.discrete or not len(states):
            continue
        if number and role(output.field) != "action":  # an auxiliary output may well describe the present
            continue
        columns = np.arange(part.start, part.stop)
        if output.part:
            columns = columns.reshape(layout.spec[output.field].shape)[..., slice(*output.part)].ravel()
        columns = columns[block.mean_move[columns] > 0]
        if not len(columns) or block.values.shape[1] < _LEAST_STEPS:
            continue
        # Comparing a few steps first leaves one candidate for each column, and usually none.
        some = block.values[:, :: block.values.shape[1] // _LEAST_STEPS]
        distances = np.abs(some[columns, None] - some[states]).sum(axis=2)
        allowed = _GAP * block.mean_move[columns]
        if 2 * np.count_nonzero(distances.min(axis=1) < 2 * some.shape[1] * allowed) < len(columns):
            continue
        nearest = states[distances.argmin(axis=1)]
        copied = np.abs(block.values[columns] - block.values[nearest]).mean(axis=1) < allowed
        if np.count_nonzero(block.moves[columns[copied]].any(axis=0)) < _LEAST_STEPS - 1:
            continue  # a single switch may agree by chance
        if 2 * copied.sum() > len(columns) or 2 * copied.sum() == len(columns) > 2:
            figures = number, int(nearest[copied][0]), int(copied.sum())
            yield Suspect(output.field, int(columns[copied][0]), block.start, 1, figures)


def judge(layout: Layout, suspects: Suspects, usual: Usual) -> Iterator[Problem]:
    by_output: dict[float, dict[str, Suspect]] = {}
    for key, suspect in suspects:
        by_output.setdefault(suspect.figures[0], {}).setdefault(key, suspect)
    usually = {number for number, found in by_output.items() if 2 * len(found) > len(usual.profiled)}
    shifted = (replace(it, shift=1) if number in usually else it for number, it in enumerate(layout.outputs))
    advice = f". Use --outputs {' '.join(shell_word(_as_typed(it, layout)) for it in shifted)}"
    for found in by_output.values():
        everywhere = len(found) == len(usual.profiled) > 1
        for key, (field, column, step, _, figures, _) in found.items():
            assert column is not None
            number, state, count = map(int, figures)
            message = (
                f"{count} column(s) of {field!r} equal the input {layout.fields[state]!r} of the same step"
                f"{', in every episode' * everywhere}{advice * (number in usually)}"
            )
            episode = None if everywhere else key
            yield Problem(episode, "copy of input", field, message, column=layout.names[column], step=step)
            if everywhere:
                break


def _as_typed(output: Output, layout: Layout) -> str:
    """An output's text, with its head only if that is not the default."""
    short = str(output).removesuffix(f":{output.head}")
    is_default = output.field in layout.spec and Output.parse(short, layout.spec).head == output.head
    return short if is_default else str(output)
