import pytest

import streamtrain as st
from streamtrain.data.loader import WrapperLoader
from streamtrain.formats.embeddings import embeddings_behind
from tests.formats import writers
from tests.formats.writers import EMBEDDINGS_RECORD, write_embeddings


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
    write_embeddings(tmp_path, {name: value for name, value in EMBEDDINGS_RECORD.items() if name != lost})
    with pytest.raises(st.StreamtrainError, match=rf"embeddings\.json is damaged: it lacks {lost}"):
        st.open_dataset(tmp_path)


def test_embeddings_from_before_antialiasing_mix_only_with_those_that_were_made_without_it(tmp_path):
    camera = {"shape": [32, 32, 3], "layout": "HWC", "size": [16, 16]}
    loaders = {
        name: st.open_dataset(
            write_embeddings(tmp_path / name, EMBEDDINGS_RECORD | {"cameras": {"observation": camera | own}})
        ).loader
        for name, own in (("old", {}), ("off", {"antialias": False}), ("on", {"antialias": True}))
    }
    assert embeddings_behind(SimpleWrapper([loaders["old"], loaders["off"]])) is loaders["old"]
    with pytest.raises(st.StreamtrainError, match="differ in their encoder or their cameras"):
        embeddings_behind(SimpleWrapper([loaders["old"], loaders["on"]]))


class SimpleWrapper(WrapperLoader):
    def __init__(self, loaders):
        self.loaders = loaders
