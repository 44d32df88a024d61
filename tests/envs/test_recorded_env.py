"""The environment that robomimic files name."""

import json
from importlib.util import find_spec

import h5py
import numpy as np
import pytest

import streamtrain as st

SMALL = {"memory": "none", "updates": 1, "rollout_at": [0], "rollout_episodes": 1}


def written(path, **env_args):
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number in range(3):
            file[f"data/demo_{number}/obs/flat"] = rng.random((6, 3), np.float32)
            file[f"data/demo_{number}/actions"] = rng.random((6, 1), np.float32)
        file["data"].attrs["env_args"] = json.dumps(env_args)
    return path


def test_fit_and_rollout_take_the_environment_and_its_options(fit, tmp_path):
    data = written(tmp_path / "a.hdf5", env_name="Pendulum-v1", type=2, env_kwargs={"max_episode_steps": 7})
    run = fit(data, **SMALL).run_dir
    assert "Pendulum-v1,1,,,," in (run / "rollouts.csv").read_text()
    plain = fit(data, memory="none").run_dir
    assert not (plain / "rollouts.csv").exists()
    assert st.rollout(plain, episodes=1, workers=0)["mean_length"] == 7


@pytest.mark.parametrize(
    ("env_args", "message"),
    [
        ({}, "this data has none"),
        ({"env_name": "os:getcwd", "type": 2}, "neither robosuite's nor Gymnasium's"),
        ({"env_name": "Lift", "type": 1, "env_version": "1.4.1"}, r"pip install 'robosuite==1\.4\.\*'"),
    ],
)
def test_an_environment_that_cannot_be_made_is_named(fit, tmp_path, env_args, message):
    if env_args.get("type") == 1 and find_spec("robosuite"):
        pytest.skip("robosuite is installed")
    with pytest.raises(st.StreamtrainError, match=message):
        fit(written(tmp_path / "a.hdf5", **env_args), env="data", **SMALL)


@pytest.mark.long
@pytest.mark.skipif(not find_spec("robosuite"), reason="needs robosuite")
def test_a_policy_from_robomimic_data_runs_in_robosuite(fit, samples):
    run = fit(samples / "robomimic_lift_lowdim", memory="none", val_fraction=0).run_dir
    result = st.rollout(run, episodes=1, horizon=5)
    assert result["mean_length"] == 5 and result["success_rate"] == 0
