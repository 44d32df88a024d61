import pytest

import streamtrain as st
from streamtrain.storage.tables import read_csv
from tests.formats.writers import write_robomimic


def test_named_splits_are_used_and_must_not_overlap(fit, tmp_path):
    lengths = {0: 4, 1: 5, 2: 6, 3: 7}
    write_robomimic(tmp_path / "a.hdf5", lengths, {"train": ["demo_0", "demo_3"], "valid": ["demo_1"]})
    rows = read_csv(fit(tmp_path / "a.hdf5", memory="none", twin=False).run_dir / "episodes.csv")
    assert {row["episode"]: row["split"] for row in rows} == {
        "demo_0": "train",
        "demo_3": "train",
        "demo_1": "val",
    }
    write_robomimic(tmp_path / "b.hdf5", lengths, {"train": ["demo_0", "demo_1"], "valid": ["demo_1"]})
    with pytest.raises(st.StreamtrainError, match=r"both the training and the validation split.*demo_1"):
        fit(tmp_path / "b.hdf5")
