import numpy as np
import pytest

import streamtrain as st
from streamtrain.envs import cartpole
from streamtrain.storage.tables import read_csv
from tests.algorithms.toy_envs import QUICK, Aim, Echo, aim_expert, history, score
from tests.processes import memory_over_time, own_pages


@pytest.mark.long
def test_the_pole_is_balanced_without_its_velocities(tmp_path):
    settings = {
        "steps": 6000,
        "round_steps": 1000,
        "round_updates": 100,
        "horizon": 200,
        "units": 32,
        "learning_rate": 0.01,
    }
    run = st.dagger(cartpole.make_env, cartpole.expert, run_dir=tmp_path / "run", **QUICK | settings)
    rounds = [row for row in history(run) if "agreement" in row]
    assert [row["expert_share"] for row in rounds[:3]] == pytest.approx([1, 0.5, 0.25], abs=0.06)
    assert rounds[0]["agreement"] < 0.6 and rounds[-1]["agreement"] > 0.65
    assert len(st.open_dataset(run / "replay")) == rounds[-1]["episodes"]
    assert st.rollout(run, cartpole.make_env, episodes=20, horizon=200, workers=0)["mean_return"] > 190


def test_demonstrations_are_trained_on_beside_the_collected_episodes(tmp_path):
    st.collect(Aim, tmp_path / "demos", expert=aim_expert, episodes=50, workers=0)
    settings = {"episodes": 1, "memory": "none", "learning_rate": 0.02, "dataset": tmp_path / "demos"}
    assert score(st.dagger(Aim, aim_expert, run_dir=tmp_path / "run", **QUICK | settings), Aim) > -0.8
    with pytest.raises(st.StreamtrainError, match="no field 'observation'"):
        st.dagger(Echo, lambda shown: shown, run_dir=tmp_path / "rejected", **QUICK | settings)


WIDE = """
import gymnasium, numpy as np
class Wide(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (10_000,)), gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}
    def step(self, action):
        return self.np_random.random(10_000, np.float32), 0.0, False, False, {}
def expert(observation):
    return int(observation[0] > 0.5)
"""


@pytest.mark.long
def test_memory_stays_flat_while_the_episodes_accumulate_on_disk(python, tmp_path):
    (tmp_path / "wide.py").write_text(WIDE)
    flags = "--env wide.py:Wide --expert wide.py:expert --horizon 50 --steps 10000 --round-steps 250"
    flags += " --round-updates 5 --batch-size 4 --memory none --dense 4 --rollout-at 0 --rollout-episodes 1"
    with python.start_command(
        "dagger", *flags.split(), "--workers", 1, "--run-dir", "run", cwd=tmp_path
    ) as process:
        samples, _, errors = memory_over_time(
            process,
            lambda part: own_pages(part) * (5 <= len(read_csv(tmp_path / "run" / "history.csv")) < 38),
        )
    assert process.returncode == 0, errors
    assert sum(file.stat().st_size for file in (tmp_path / "run" / "replay").iterdir()) > 380 << 20
    early, _, late = np.array_split([sample for sample in samples if sample], 3)
    assert late.max() < early.max() + (40 << 20)
