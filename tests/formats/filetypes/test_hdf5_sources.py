"""HDF5 datasets whose values are in other files."""

import h5py
import numpy as np
import pytest

import streamtrain as st
from tests.formats.writers import write_hdf5

pytestmark = pytest.mark.filterwarnings("ignore::streamtrain.errors.StreamtrainWarning")

VALUES = np.arange(1, 13, dtype=np.float32).reshape(6, 2)


def add_virtual(file, name, *sources):
    layout, rows = h5py.VirtualLayout(VALUES.shape, VALUES.dtype), len(VALUES) // len(sources)
    for start, (path, dataset) in zip(range(0, len(VALUES), rows), sources, strict=True):
        layout[start : start + rows] = h5py.VirtualSource(path, dataset, VALUES.shape)[start : start + rows]
    file.create_virtual_dataset(name, layout)


def write_episode(folder, how):
    """An episode whose observation is in `source.bin`, which is returned."""
    source = folder / "source.bin"
    write_hdf5(source, {"x": VALUES})
    with h5py.File(folder / "episode_0.hdf5", "w") as file:
        file["action"] = file["observation_too"] = VALUES
        if how == "virtual":
            add_virtual(file, "observation", (".", "action"), ("source.bin", "x"))
        elif how == "moved":  # the library also looks beside the file
            add_virtual(file, "observation", (str(folder / "old place/source.bin"), "x"))
        elif how == "nested":
            with h5py.File(folder / "between.bin", "w") as between:
                add_virtual(between, "y", ("source.bin", "x"))
            add_virtual(file, "observation", ("between.bin", "y"))
        elif how == "link":
            file["observation"] = h5py.ExternalLink("source.bin", "x")
        else:
            source.write_bytes(VALUES.tobytes())
            file.create_dataset("observation", VALUES.shape, "f4", external=[(source, 0, h5py.h5f.UNLIMITED)])
    return source


@pytest.mark.parametrize("how", ["virtual", "moved", "nested", "link", "raw"])
def test_a_source_that_is_gone_is_named(tmp_path, how):
    source = write_episode(tmp_path, how)
    dataset = st.open_dataset(tmp_path)
    np.testing.assert_array_equal(dataset[0]["observation"], VALUES)
    source.unlink()
    with pytest.raises(st.StreamtrainError, match=r"episode_0\.hdf5.*source\.bin is missing"):
        dataset[0]
    (tmp_path / "episode_0.hdf5").touch()  # so that nothing about it is cached
    with pytest.raises(st.StreamtrainError, match=r"episode_0\.hdf5.*source\.bin is missing"):
        st.Trainer(
            tmp_path, run_dir=tmp_path / "run", workers=0, inputs=["observation"] * (how == "link")
        ).fit()


@pytest.mark.parametrize("how", ["virtual", "nested", "link", "raw"])
def test_a_source_that_has_lost_its_values_is_named(tmp_path, how):
    source = write_episode(tmp_path, how)
    if how == "raw":
        source.write_bytes(VALUES[:3].tobytes())
    else:
        write_hdf5(source, {"other": VALUES})
    with pytest.raises(st.StreamtrainError, match=r"'observation' is stored elsewhere.*source\.bin"):
        st.open_dataset(tmp_path, ["observation"])[0]


def test_a_virtual_dataset_that_is_its_own_source(tmp_path):
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        add_virtual(file, "action", (".", "action"))
    with pytest.raises(st.StreamtrainError, match="contains itself"):
        st.open_dataset(tmp_path)[0]
