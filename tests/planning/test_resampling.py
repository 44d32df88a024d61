import h5py
import numpy as np
import pytest

import streamtrain as st
from streamtrain.data.columns import ArrayColumn
from streamtrain.formats.common.resampling import resampled
from streamtrain.planning.sources import open_run_episodes, open_source
from streamtrain.runs.folder import RunFolder
from streamtrain.settings.definitions import Settings
from tests.episodes import Counting, collect, problems_of, write_npz
from tests.formats.lerobot_writers import CAMERA, edit_info, write_lerobot
from tests.formats.video_writers import numbers_in
from tests.formats.writers import write_hdf5


def steps(length):
    return {"observation": np.arange(length)[:, None] * [1.0, -1.0], "action": np.arange(length) + 0.5}


def lerobot(folder, rate):
    edit_info(write_lerobot(folder, lengths=(rate,)), fps=rate)


def hdf5(folder, rate):
    write_hdf5(folder / "episode_0.hdf5", steps(rate))
    with h5py.File(folder / "episode_0.hdf5", "a") as file:
        file.attrs["fps"] = rate


def timed_npz(folder, rate):
    write_npz(folder, [steps(rate) | {"timestamp": np.arange(rate) / rate}])


def csv(folder, rate):
    folder.mkdir()
    lines = [f"{1000 * step // rate},{step},{step}" for step in range(rate)]
    (folder / "run_0.csv").write_text("\n".join(["time_ms,q,action", *lines]))


def opened(*paths, **settings):
    return open_source(Settings.from_values({"episodes_dir": paths, "workers": 0, **settings}))


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("write", [lerobot, hdf5, timed_npz, csv])
def test_mixed_rates_are_reported_and_resampled(tmp_path, write, apart):
    write(tmp_path / "fast", 50)
    write(tmp_path / "slow", 10)
    paths = [tmp_path / "fast", tmp_path / "slow"] if apart else [tmp_path]
    (problem,) = problems_of(opened(*paths), "mixed rates")
    assert all(text in problem["message"] for text in ("10 Hz (slow/", "50 Hz (fast/", "--resample 10"))
    dataset = opened(*paths, resample=10)
    fast, slow = (episode["action"].reshape(10, -1)[:, 0].astype(int).tolist() for episode in dataset)
    assert (dataset.rate, fast, slow) == (10, list(range(0, 50, 5)), list(range(10)))
    assert not problems_of(dataset, "mixed rates")


def test_clocks_that_differ_a_little_are_one_rate(tmp_path):
    write_npz(tmp_path, [steps(30) | {"timestamp": np.arange(30) / rate} for rate in (28.6, 30, 29.5, 31)])
    assert not problems_of(opened(tmp_path), "mixed rates")


@pytest.mark.parametrize(("rate", "target"), [(50, 10), (30, 20), (10, 25), (100, 0.7), (12.5, 3)])
def test_each_step_is_the_latest_recorded_one(rate, target):
    episode = steps(301) | {"timestamp": np.arange(301) / rate, "task": "lift"}
    found = resampled(episode, rate, target)
    times = np.arange(found["action"].shape[0]) / target
    latest = np.searchsorted(episode["timestamp"], times + 1e-9) - 1
    assert times[-1] < 301 / rate <= times[-1] + 1 / target + 1e-9 and found["task"] == "lift"
    np.testing.assert_array_equal(found["observation"].read(), episode["observation"][latest])
    np.testing.assert_array_equal(found["action"].read(1, 3), episode["action"][latest[1:3]])
    np.testing.assert_allclose(found["timestamp"].read(), times, atol=1e-9)


def test_a_window_reads_only_its_own_frames():
    class Frames(ArrayColumn):
        def read_into(self, out, start):
            read.extend(range(start, start + len(out)))

    read = []
    frames = Frames(np.broadcast_to(np.uint8(0), (10**6, 32, 32, 3)))
    resampled({"camera": frames}, 50, 10)["camera"].read(100, 103)
    assert read == [500, 505, 510]


def test_video_frames_stay_with_their_steps(tmp_path):
    dataset = opened(write_lerobot(tmp_path, "v3.0", "video"), resample=5)
    assert numbers_in(dataset[3][CAMERA]) == dataset[3]["index"].tolist() == [12, 14, 16]


def test_a_field_of_another_length_is_not_hidden(tmp_path):
    with pytest.raises(st.StreamtrainError, match="'observation' has 49 rows, but 'action' has 50"):
        resampled(steps(50) | {"observation": np.zeros(49)}, 50, 10)["observation"].read()


def test_a_source_without_a_rate_needs_one_and_is_augmented_after_resampling():
    class Shifted(Counting):
        def augment(self, episode, rng):
            return episode | {"action": episode["action"] + len(episode["action"])}

    with pytest.raises(st.StreamtrainError, match=r"states none.*--rate HZ"):
        open_source(Settings(resample=10, workers=0), Shifted([6]))
    ((_, _, batch),) = collect(
        open_source(Settings(resample=10, rate=20, workers=0), Shifted([6])), workers=0
    )
    assert batch["action"] == [[[3.5], [5.5], [7.5]]]


def test_a_run_keeps_its_rate_for_the_policy_and_for_evaluation(fit, tmp_path, capsys):
    lerobot(tmp_path / "data/fast", 50)
    lerobot(tmp_path / "data/slow", 10)
    assert st.Trainer(tmp_path / "data", resample=10, exclude="fast/0")._sources.needs_recipe
    run = fit(tmp_path / "data", resample=10, memory="none").run_dir
    assert "Differences per step are not rescaled" in capsys.readouterr().out
    assert st.load_policy(run).signature.rate == 10
    assert len(open_run_episodes(RunFolder.open(run), {})[0]["fast/0"]["action"]) == 10
    with pytest.raises(st.StreamtrainError, match=r"--resample was 10\.0, now 5\.0"):
        st.Trainer(run_dir=run, resume=True, resample=5).fit()


def test_a_rate_far_above_the_recorded_one_is_refused(tmp_path):
    timed_npz(tmp_path, 10)
    with pytest.raises(st.StreamtrainError, match="limit of 100 times the recorded 10 Hz"):
        opened(tmp_path, resample=1e6)
