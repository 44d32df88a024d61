"""Scripted experts for MiniGrid. They read the whole grid, which the policy never sees."""

from collections import deque
from typing import Any

LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE = range(6)
_AHEAD = ((1, 0), (0, 1), (-1, 0), (0, -1))

Position = tuple[int, int]


def position_of(grid_env: Any, kind: str) -> Position:
    index = next(index for index, cell in enumerate(grid_env.grid.grid) if cell and cell.type == kind)
    return index % grid_env.width, index // grid_env.width


def towards(grid_env: Any, target: Position, then: int) -> int:
    """Return the first move of a shortest path to face `target`, or `then` if the agent faces it."""
    start = (int(grid_env.agent_pos[0]), int(grid_env.agent_pos[1]), int(grid_env.agent_dir))
    queue: deque[tuple[tuple[int, int, int], int | None]] = deque([(start, None)])
    seen = {start}
    while queue:
        (x, y, heading), first = queue.popleft()
        ahead = x + _AHEAD[heading][0], y + _AHEAD[heading][1]
        if ahead == tuple(target):
            return then if first is None else first
        cell = grid_env.grid.get(*ahead)
        moves = {FORWARD: (*ahead, heading)} if cell is None or cell.can_overlap() else {}
        for move, pose in (
            moves | {RIGHT: (x, y, (heading + 1) % 4), LEFT: (x, y, (heading - 1) % 4)}
        ).items():
            if pose not in seen:
                seen.add(pose)
                queue.append((pose, move if first is None else first))
    return RIGHT


def door_key_expert(env: Any, observation: Any) -> int:
    grid_env = env.unwrapped
    door = position_of(grid_env, "door")
    if grid_env.grid.get(*door).is_open:
        return towards(grid_env, position_of(grid_env, "goal"), FORWARD)
    return (
        towards(grid_env, door, TOGGLE)
        if grid_env.carrying
        else towards(grid_env, position_of(grid_env, "key"), PICK_UP)
    )


class MemoryExpert:
    """Walks back until it has seen the cue, so that the demos contain what the policy needs."""

    _saw_cue = False

    def __call__(self, env: Any, observation: Any) -> int:
        grid_env = env.unwrapped
        cue = 1, grid_env.height // 2 - 1
        self._saw_cue = (grid_env.step_count > 0 and self._saw_cue) or grid_env.agent_sees(*cue)
        return towards(
            grid_env,
            grid_env.success_pos if self._saw_cue else (1, cue[1] + 1),
            FORWARD if self._saw_cue else RIGHT,
        )


class BabyAIExpert:
    """MiniGrid's own bot, which acts on what the agent has seen so far."""

    def __call__(self, env: Any, observation: Any) -> int:
        from minigrid.utils.baby_ai_bot import BabyAIBot

        if env.unwrapped.step_count == 0:
            self._bot = BabyAIBot(env)
        return int(self._bot.replan())
