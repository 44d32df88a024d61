"""Scripted experts for MiniGrid. They read the whole grid, which the policy never sees."""

from collections import deque
from typing import Any

LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE = range(6)
_AHEAD = ((1, 0), (0, 1), (-1, 0), (0, -1))

Place = tuple[int, int]


def place_of(world: Any, kind: str) -> Place:
    index = next(index for index, cell in enumerate(world.grid.grid) if cell and cell.type == kind)
    return index % world.width, index // world.width


def towards(world: Any, target: Place, then: int) -> int:
    """The first move of a shortest way to face `target`; or `then`, once there."""
    start = (int(world.agent_pos[0]), int(world.agent_pos[1]), int(world.agent_dir))
    queue: deque[tuple[tuple[int, int, int], int | None]] = deque([(start, None)])
    seen = {start}
    while queue:
        (x, y, heading), first = queue.popleft()
        ahead = x + _AHEAD[heading][0], y + _AHEAD[heading][1]
        if ahead == tuple(target):
            return then if first is None else first
        cell = world.grid.get(*ahead)
        moves = {FORWARD: (*ahead, heading)} if cell is None or cell.can_overlap() else {}
        for move, pose in (
            moves | {RIGHT: (x, y, (heading + 1) % 4), LEFT: (x, y, (heading - 1) % 4)}
        ).items():
            if pose not in seen:
                seen.add(pose)
                queue.append((pose, move if first is None else first))
    return RIGHT


def door_key_expert(env: Any, observation: Any) -> int:
    world = env.unwrapped
    door = place_of(world, "door")
    if world.grid.get(*door).is_open:
        return towards(world, place_of(world, "goal"), FORWARD)
    return towards(world, door, TOGGLE) if world.carrying else towards(world, place_of(world, "key"), PICK_UP)


class MemoryExpert:
    """Walks back until it has seen the cue, so that the policy can know what the expert knows."""

    _knows = False

    def __call__(self, env: Any, observation: Any) -> int:
        world = env.unwrapped
        cue = 1, world.height // 2 - 1
        self._knows = (world.step_count > 0 and self._knows) or world.agent_sees(*cue)
        return towards(
            world, world.success_pos if self._knows else (1, cue[1] + 1), FORWARD if self._knows else RIGHT
        )
