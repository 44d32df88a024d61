"""`stalled`: a state that repeats exactly while the commands go on changing."""

from collections.abc import Iterator

import numpy as np

from streamtrain.data.health.layout import GRIPPER, Block, Layout, Suspect, Suspects
from streamtrain.data.health.problems import Problem
from streamtrain.data.health.usual import Usual

_LEAST_MEASURED, _LEAST_STEPS = 4, 8
_LEAST_COLUMN_STEPS, _COLUMN_TRAVEL = 20, 0.3  # for a single column
_TRAVEL = 0.05  # of the commands' spread; less is jitter
_LONGER = 3  # times the longest such rest of most episodes. An object rests until it is touched
_RESTS_TRIED = 3


def find(layout: Layout, block: Block) -> Iterator[Suspect]:
    commands = layout.commands
    for field in layout.inputs if len(commands) else ():
        part = layout.vectors[field]
        if layout.spec[field].dtype.kind != "f" and part.stop - part.start < 3:  # a class, or a grid's cell
            continue
        yield from _stuck_columns(layout, block, field)
        moving = block.moves[part].any(axis=0)
        if len(moving) - np.count_nonzero(moving) < _LEAST_MEASURED:
            continue
        ends = np.concatenate([[-1], moving.nonzero()[0], [len(moving)]])
        rests = ends[1:] - ends[:-1] - 1
        for place in np.argsort(-rests, kind="stable")[:_RESTS_TRIED]:
            first, steps = int(ends[place]) + 1, int(rests[place])
            if steps < _LEAST_MEASURED:
                break
            changes = np.count_nonzero(block.moves[commands, first : first + steps].any(axis=0))
            travel = _of_arm(np.ptp(block.values[commands, first : first + steps + 1], axis=1))
            if 2 * changes >= steps and travel > _TRAVEL * _of_arm((block.high - block.low)[commands]):
                is_clear = (  # all inputs stop at once, and this one moves at nearly every other step
                    first >= _LEAST_MEASURED
                    and np.count_nonzero(moving) >= 0.9 * (len(moving) - steps)
                    and not block.moves[layout.states, first : first + steps].any()
                )
                yield Suspect(field, None, block.start + first, steps, (travel, float(is_clear)))
                break


def _stuck_columns(layout: Layout, block: Block, field: str) -> Iterator[Suspect]:
    """Single columns that rest while the command with the same index moves, like a joint without power."""
    part, commands = layout.vectors[field], layout.commands
    resting = block.moves[part] == 0
    if not 1 < len(resting) == len(commands) or np.count_nonzero(resting) < _LEAST_COLUMN_STEPS:
        return
    steps = np.arange(resting.shape[1])
    rests = steps - np.maximum.accumulate(np.where(resting, -1, steps), axis=1)
    for place in (rests.max(axis=1) >= _LEAST_COLUMN_STEPS).nonzero()[0].tolist():
        stop = int(rests[place].argmax()) + 1
        first = stop - int(rests[place, stop - 1])
        if 2 * np.count_nonzero(block.moves[commands[place], first:stop]) >= stop - first:
            travel = float(np.ptp(block.values[commands[place], first : stop + 1]))
            yield Suspect(field, part.start + place, block.start + first, stop - first, (travel, 0.0))


def _of_arm(ranges: np.ndarray) -> float:
    """The second largest of the commands' ranges, since the largest may be a gripper's."""
    return float(np.sort(ranges)[-2 if len(ranges) > 2 else -1])


def judge(layout: Layout, suspects: Suspects, usual: Usual) -> Iterator[Problem]:
    rests: dict[tuple[str, int | None], list[float]] = {}
    suspects = [(key, it) for key, it in suspects if _commands_move(layout, it, usual)]
    for _, suspect in suspects:
        rests.setdefault((suspect.field, suspect.column), []).append(suspect.size)
    # Where a third of the episodes have such a rest, it is part of the task.
    rank = max(1, len(usual.profiled) // 3) if len(usual.profiled) > 1 else 0
    common = {it: sorted(own, reverse=True)[rank] if len(own) > rank else 0 for it, own in rests.items()}
    reported = set()
    for key, (field, column, step, steps, (_, is_clear), _) in sorted(
        suspects, key=lambda it: it[1].column is not None
    ):
        if (
            steps >= _LEAST_STEPS
            and (is_clear or steps >= _LONGER * common[field, column])
            and (key, field) not in reported
        ):
            reported.add((key, field))
            what, name = (
                (repr(field), None) if column is None else (layout.describe(column), layout.names[column])
            )
            message = f"{what} does not change from step {step} to {step + int(steps)}, but the commands do"
            yield Problem(key, "stalled", field, message, column=name, step=step)


def _commands_move(layout: Layout, suspect: Suspect, usual: Usual) -> bool:
    travel = suspect.figures[0]
    if suspect.column is None:
        varies = usual.largest_move[layout.vectors[suspect.field]].any()
        return bool(varies and travel > _TRAVEL * _of_arm(usual.spread[layout.commands]))
    own, commanded = usual.spread[suspect.column], usual.spread[layout.commands[layout.place(suspect.column)]]
    follows = 0.75 * commanded < own < commanded / 0.75
    return bool(
        follows
        and travel > _COLUMN_TRAVEL * commanded
        and not GRIPPER.search(layout.describe(suspect.column))
    )
