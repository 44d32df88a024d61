"""streamtrain's default networks in torch. Each function returns its weights and a function for the loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from harness.update_cases import ACTED, CASES, CHUNK, FRAME_SIDE, OBSERVED
from harness.updates import median_seconds

Network = tuple[list[nn.Module], Callable[[], Any]]
_WIDTH, _FLOW_WIDTH, _FLOW_BLOCKS, _FREQUENCIES = 128, 256, 3, 6


def recurrent(kind: type[nn.RNNBase], rows: int, steps: int) -> Network:
    observation, action = torch.randn(rows, steps, OBSERVED), torch.randn(rows, steps, ACTED)
    grip = (torch.randn(rows, steps) > 0).float()
    dense, memory = nn.Linear(OBSERVED, _WIDTH), kind(_WIDTH, _WIDTH, batch_first=True)
    heads = nn.Linear(_WIDTH, ACTED), nn.Linear(_WIDTH, 1)

    def loss() -> Any:
        features, _ = memory(dense(observation).relu())
        closed = nn.functional.binary_cross_entropy_with_logits(heads[1](features)[..., 0], grip)
        return nn.functional.mse_loss(heads[0](features), action) + closed

    return [dense, memory, *heads], loss


def flow(rows: int) -> Network:
    size, width = CHUNK * ACTED, _FLOW_WIDTH
    observation, label = torch.randn(rows, OBSERVED), torch.randn(rows, size)
    context = nn.Sequential(
        nn.Linear(OBSERVED, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, width)
    )
    entry, exit_ = nn.Linear(size + 2 * _FREQUENCIES, width, bias=False), nn.Linear(width, size)
    blocks = [
        nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        for _ in range(_FLOW_BLOCKS)
    ]
    frequencies = torch.pi * 2.0 ** torch.arange(-1, _FREQUENCIES - 1)

    def loss() -> Any:
        noise, time = torch.randn_like(label), torch.rand(rows, 1)
        point, angles = noise + time * (label - noise), time * frequencies
        hidden = context(observation) + entry(torch.cat([point, angles.sin(), angles.cos()], 1))
        for block in blocks:
            hidden = hidden + block(hidden)
        return nn.functional.mse_loss(exit_(hidden), label - noise)

    return [context, entry, exit_, *blocks], loss


def camera(rows: int) -> Network:
    """Channels last, which is torch's faster layout on a CPU."""
    frames = torch.randint(256, (rows, FRAME_SIDE, FRAME_SIDE, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    action = torch.randn(rows, ACTED)
    stack, channels, side = [nn.Conv2d(3, 32, 5, 2, 2), nn.ReLU(inplace=True)], 32, FRAME_SIDE // 2
    while side > 6:
        stack += [nn.Conv2d(channels, 64, 3, 2, 1), nn.ReLU(inplace=True)]
        channels, side = 64, -(-side // 2)
    stack += [nn.Flatten(), nn.Linear(channels * side**2, _WIDTH), nn.LayerNorm(_WIDTH), nn.ReLU()]
    stack += [nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, ACTED)]
    network = nn.Sequential(*stack).to(memory_format=torch.channels_last)
    return [network], lambda: nn.functional.mse_loss(network(frames / 127.5 - 1), action)


def time_update(name: str, seconds: float) -> dict[str, float]:
    """Time updates on one batch that is already in memory."""
    rows, steps = CASES[name].rows, CASES[name].steps
    modules, loss = {
        "flow": lambda: flow(rows),
        "lstm": lambda: recurrent(nn.LSTM, rows, steps),
        "gru": lambda: recurrent(nn.GRU, rows, steps),
        "camera": lambda: camera(rows),
    }[name]()
    weights = list(nn.ModuleList(modules).parameters())
    optimizer = torch.optim.Adam(weights)

    def update() -> None:
        optimizer.zero_grad()
        loss().backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()

    return {"seconds": median_seconds(update, seconds), "parameters": float(sum(map(torch.numel, weights)))}
