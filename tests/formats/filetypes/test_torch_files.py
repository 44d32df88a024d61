"""Files of `torch.save`. tests/fixtures/tensors.pt was written by PyTorch 2.13 from `EXPECTED`."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

import streamtrain as st
from tests.formats.writers import assert_same

SAVED = Path(__file__).parents[2] / "fixtures" / "tensors.pt"
WHOLE = np.arange(24, dtype=np.float32).reshape(6, 4)
# The first two are views of one storage, and `obs/half` was saved as bfloat16.
EXPECTED = {
    "obs/state": WHOLE.T,
    "action": WHOLE[2:, 1:3],
    "obs/half": np.float32([0.5, -2, 3, 8]),
    "done": np.arange(4) == 3,
}


def rewritten(path, change):
    with zipfile.ZipFile(SAVED) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, change(name, source.read(name)))
    return path


def test_tensors_are_read_without_pytorch():
    assert_same(st.open_dataset(SAVED)[0], EXPECTED)


def test_the_code_in_a_file_is_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    path = rewritten(tmp_path / "0.pt", lambda name, data: pickle.dumps(Touch()) if ".pkl" in name else data)
    with pytest.raises(st.StreamtrainError, match="not on the allow-list"):
        st.open_dataset(path)
    assert not (tmp_path / "touched").exists()


def test_a_tensor_cannot_reach_past_its_storage(tmp_path):
    path = rewritten(tmp_path / "0.pt", lambda name, data: data[:8] if "/data/" in name else data)
    with pytest.raises(st.StreamtrainError, match="truncated or damaged"):
        st.open_dataset(path)


def test_the_old_format_says_how_to_convert_it(tmp_path):
    (tmp_path / "0.pt").write_bytes(pickle.dumps(119547037146038801333356, 2))
    with pytest.raises(st.StreamtrainError, match="save it again"):
        st.open_dataset(tmp_path)
