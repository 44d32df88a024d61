import pytest

import streamtrain as st
from streamtrain.envs import cartpole
from tests.algorithms.games import QUICK, Aim, Echo, aim_expert, history, score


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
        st.dagger(Echo, lambda shown: shown, run_dir=tmp_path / "refused", **QUICK | settings)
