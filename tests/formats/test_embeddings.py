import json

import pytest

import streamtrain as st
from tests.formats import writers

RECORD = {
    "format_version": 1,
    "complete": True,
    "encoder": "tiny",
    "encoder_digest": "00",
    "cameras": {},
    "defaults": {"inputs": ["observation"], "outputs": ["action"], "history": 1, "no_loss": None},
    "episodes": {"demo_7": "episodes/0a.npz"},
    "splits": {},
}


def write_embeddings(folder, record=RECORD):
    writers.write_npz(folder / "episodes" / "0a.npz", writers.plain_episode())
    (folder / "embeddings.json").write_text(json.dumps(record))
    (folder / "encoder.keras").touch()
    return folder


def test_embeddings_are_found_from_above_unless_other_data_lies_beside_them(tmp_path):
    folder = write_embeddings(tmp_path / "embedded")
    for path in (folder, tmp_path, folder / "embeddings.json"):
        dataset = st.open_dataset(path)
        assert (dataset.episode_keys, dataset.loader.path) == (["demo_7"], folder)
        writers.assert_same(dataset[0], writers.plain_episode())
    writers.write_robomimic(tmp_path / "source.hdf5")
    assert st.open_dataset(tmp_path).loader.format_name == "robomimic"


@pytest.mark.parametrize("lost", ["complete", "cameras", "episodes"])
def test_a_record_that_lacks_an_entry_is_named(tmp_path, lost):
    write_embeddings(tmp_path, {name: value for name, value in RECORD.items() if name != lost})
    with pytest.raises(st.StreamtrainError, match=rf"embeddings\.json is damaged: it lacks {lost}"):
        st.open_dataset(tmp_path)
