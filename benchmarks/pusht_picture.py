"""Draw the README's image: a run of `recipe.py --out DIR` on the first three test seeds, however they end.

python benchmarks/pusht_picture.py DIR/pusht-0 docs/pusht.png
"""

import argparse
from typing import Any

import numpy as np
from harness.simulators import push_t
from matplotlib.figure import Figure

import streamtrain as st
from streamtrain.workflows.rollout import DEFAULT_SEED

EPISODES, FRAMES = 3, 8


def frames_until_best(policy: Any, seed: int) -> tuple[list[np.ndarray], float]:
    """Run one episode. Return its frames up to the best reward, or all if it gets none, and that reward."""
    env = push_t()
    observation, _ = env.reset(seed=seed)
    policy.reset()
    frames, rewards, over = [env.render()[::4, ::4].copy()], [], False
    while not over:
        observation, reward, terminated, truncated, _ = env.step(policy(observation)["action"])
        frames.append(env.render()[::4, ::4].copy())
        rewards.append(reward)
        over = terminated or truncated
    return frames[: int(np.argmax(rewards)) + 2] if max(rewards) else frames, max(rewards)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", help="the run folder")
    parser.add_argument("image", help="the image file to write")
    arguments = parser.parse_args()
    policy = st.load_policy(arguments.run)
    figure = Figure((1.2 * FRAMES, 1.35 * EPISODES), dpi=100, layout="constrained")
    for seed, panels in enumerate(figure.subplots(EPISODES, FRAMES), DEFAULT_SEED):
        frames, score = frames_until_best(policy, seed)
        for axes, step in zip(panels, np.linspace(0, len(frames) - 1, FRAMES).astype(int), strict=True):
            axes.imshow(frames[step])
            axes.set_axis_off()
            axes.set_title(f"step {step}", fontsize=8, color="#555", pad=2)
        axes.set_title(f"score {score:.2f}", fontsize=8, fontweight="bold", pad=2)
    figure.savefig(arguments.image)


if __name__ == "__main__":
    main()
