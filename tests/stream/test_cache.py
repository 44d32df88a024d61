import os

import numpy as np
import pytest
from PIL import Image

import streamtrain as st
from streamtrain.data.reader import Reader
from streamtrain.storage.versions import recording
from streamtrain.stream.cache.episodes import make_cache
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.feed import Feed
from streamtrain.stream.memory_guard import MemoryGuard
from streamtrain.stream.pool import Pool
from streamtrain.stream.sampler import Sampler
from streamtrain.stream.watch import RamWatch
from tests.episodes import Counting, collect, write_npz
from tests.formats.writers import write_aloha, write_rlbench
from tests.stream.toy_loaders import Augmenting, Decoding


@pytest.mark.parametrize("kind", [Decoding, Augmenting])
@pytest.mark.parametrize(("window", "on_disk"), [(None, False), (3, True)])
def test_rows_are_decoded_once_and_batches_do_not_change(tmp_path, kind, window, on_disk):
    dataset = st.Dataset(kind(tmp_path / "log"), ["frames"])
    options = {"batch_size": 2, "epochs": 3, "window": window}
    expected = collect(dataset, workers=0, **options)
    (tmp_path / "log").write_text("")
    folder = tmp_path / "cache" if on_disk else None
    # With one batch at a time, no row is asked for again while it is still being decoded.
    assert (
        collect(dataset, workers=2, cache_bytes=1 << 20, cache_dir=folder, buffer_bytes=1, **options)
        == expected
    )
    assert len((tmp_path / "log").read_text()) == 80
    assert not list(tmp_path.glob("cache/*"))


def test_a_cache_smaller_than_the_data_still_helps_and_stays_within_its_size(tmp_path):
    dataset = st.Dataset(Decoding(tmp_path / "log"), ["frames"])
    assert len(collect(dataset, batch_size=1, epochs=3, workers=0, cache_bytes=5 * 16_000 + 6000)) == 30
    assert len((tmp_path / "log").read_text()) == 8 * (10 + 5 + 5)


def test_a_changed_frame_file_is_a_cache_miss(tmp_path):
    write_rlbench(tmp_path, {0: 4})
    with st.EpisodeStream(st.open_dataset(tmp_path, ["front_rgb"]), epochs=3, workers=0) as stream:
        first, second = (next(stream)["front_rgb"][0].copy() for _ in range(2))
        (frame,) = tmp_path.rglob("front_rgb/2.png")
        Image.fromarray(255 - first[2]).save(frame)
        third = next(stream)["front_rgb"][0]
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(third, [first[0], first[1], 255 - first[2], first[3]])


def test_a_changed_file_from_list_files_is_a_cache_miss(tmp_path):
    class Text(Counting):
        def list_files(self, key):
            return [tmp_path / key]

        def load(self, key):
            return {"nested": {"x": np.loadtxt(tmp_path / key)}}

    (tmp_path / "e0").write_text("1 2")
    with st.EpisodeStream(st.Dataset(Text([2])), epochs=2, workers=0, cache_bytes=1 << 20) as stream:
        assert next(stream)["nested/x"].tolist() == [[1, 2]]
        (tmp_path / "e0").write_text("3 4 5")
        assert next(stream)["nested/x"].tolist() == [[3, 4, 5]]


@pytest.mark.parametrize(("jpeg_order", "cached"), [(None, False), ("rgb", True)])
def test_the_cache_is_on_by_default_only_for_data_that_needs_decoding(tmp_path, jpeg_order, cached):
    write_aloha(tmp_path / "episode_0.hdf5", jpeg_order=jpeg_order)
    dataset = st.open_dataset(tmp_path)
    assert (
        bool(make_cache(Reader(dataset.loader, dataset.spec), dataset.episode_keys, None, 1 << 20, None))
        == cached
    )


def test_memory_pressure_empties_the_cache_in_mid_stream_and_it_fills_again(tmp_path):
    dataset = st.Dataset(Decoding(tmp_path / "log"), ["frames"])
    reader, watch = Reader(dataset.loader, dataset.spec), RamWatch(1 << 50)
    cache = make_cache(reader, dataset.episode_keys, 1 << 20, 0, None)
    expected = dict(zip(dataset.episode_keys, dataset, strict=True))
    with Pool(2) as pool, pytest.warns(UserWarning, match="memory is short"):
        guard = MemoryGuard(watch, pool)
        feed = guard.add(
            Feed(pool, reader, Sampler(dataset.episode_keys, 1), ErrorPolicy(), 1 << 20, False, cache)
        )
        held = []
        for index, batch in feed.batches(0, 90):
            np.testing.assert_array_equal(batch["frames"][0], expected[batch.episode_keys[0]]["frames"])
            if index % 30 == 29:
                held.append(cache.arena.held_bytes >= 160_000)
                watch.budget = int(watch.measure().used / 0.94) if index == 29 else 1 << 50
                watch.measure()
                guard.check()
    assert held == [True, False, True]


def test_every_sample_format_records_the_files_it_reads(samples):
    for folder in filter(os.path.isdir, samples.iterdir()):
        dataset = st.open_dataset(folder)
        dataset[0]  # fills the process's caches: the files must be recorded even on a cache hit
        with recording() as stamps:
            dataset[0]
        assert stamps, folder.name


def test_an_uncached_file_that_is_rewritten_between_epochs_is_opened_again(tmp_path):
    write_npz(tmp_path, [{"action": np.ones((3, 1))}])
    with st.EpisodeStream(st.open_dataset(tmp_path), epochs=3, workers=0) as stream:
        assert [next(stream)["action"].sum() for _ in range(2)] == [3, 3]
        write_npz(tmp_path, [{"action": np.full((5, 1), 2.0)}])
        assert next(stream)["action"].sum() == 10
