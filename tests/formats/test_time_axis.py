"""Arrays that are stored as (D, T)."""

import numpy as np
import pytest

import streamtrain as st
from tests.formats import writers

WRITERS = {"npz": writers.write_npz, "h5": writers.write_hdf5, "pkl": writers.write_pickle}


def episode(steps, joints=7):
    rng = np.random.default_rng(steps)
    frames = rng.integers(256, size=(steps, 16, 16, 3), dtype=np.uint8)
    return {
        "state": rng.random((steps, joints)),
        "action": rng.random((steps, 2)),
        "reward": rng.random(steps),
        "image": frames,
    }


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("kept", [["image"], []])
def test_time_is_moved_to_the_front_except_where_it_is_already(tmp_path, suffix, kept):
    for steps in (20, 30):
        stored = {
            name: rows if name in kept else np.moveaxis(rows, 0, -1) for name, rows in episode(steps).items()
        }
        WRITERS[suffix](tmp_path / f"episode_{steps}.{suffix}", stored)
    for steps, found in zip((20, 30), st.open_dataset(tmp_path, time_axis=-1), strict=True):
        writers.assert_same(found, episode(steps))


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("joints", [2, 7])
def test_without_the_option_the_error_names_it(tmp_path, suffix, joints):
    for steps in (20, 30, 40):
        stored = {name: episode(steps, joints)[name].T for name in ("state", "action")}
        WRITERS[suffix](tmp_path / f"episode_{steps}.{suffix}", stored)
    with pytest.raises(st.StreamtrainError, match="--format-options time_axis=-1"):
        st.Trainer(tmp_path, run_dir=tmp_path / "run", workers=0).fit()
