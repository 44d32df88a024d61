import functools
import gc
import os
import random
import threading
import time

import h5py
import numpy as np
import psutil
import pytest

import streamtrain as st
from tests.episodes import Counting, InMemory, collect
from tests.processes import wait_until


@pytest.fixture(params=["tuned", "portable"])
def platform(request, monkeypatch):
    monkeypatch.setenv("STREAMTRAIN_PORTABLE", str(int(request.param == "portable")))


def test_every_episode_appears_once_per_epoch_padded_with_zeros(platform):
    lengths = [3, 10, 1, 7, 5, 9, 2]
    dataset = st.Dataset(Counting(lengths))
    with st.EpisodeStream(dataset, batch_size=3, epochs=4, workers=2) as stream:
        assert len(stream) == 12
        orders = []
        for batch in stream:
            orders.append(batch.episode_keys)
            for row, key in enumerate(batch.episode_keys):
                length = lengths[int(key[1:])]
                assert batch.mask[row].tolist() == [t < length for t in range(batch.mask.shape[1])]
                np.testing.assert_array_equal(batch["observation"][row, :length], dataset[key]["observation"])
                assert not batch["action"][row, length:].any()
    assert [len(keys) for keys in orders] == [3, 3, 1] * 4
    epochs = [tuple(key for keys in orders[start : start + 3] for key in keys) for start in range(0, 12, 3)]
    assert all(sorted(epoch) == dataset.episode_keys for epoch in epochs)
    assert len(set(epochs)) == 4


def test_the_order_depends_only_on_the_seed():
    class Sleepy(Counting):
        def load(self, key):
            time.sleep(random.SystemRandom().uniform(0, 0.05))  # `random` itself would be seeded alike
            return super().load(key)

    dataset = st.Dataset(Sleepy(range(1, 13)))
    first, *others = (collect(dataset, batch_size=2, workers=workers, seed=3) for workers in (0, 1, 3))
    assert others == [first, first]
    assert collect(dataset, batch_size=2, workers=0, seed=4) != first
    unshuffled = collect(dataset, batch_size=12, workers=0, shuffle=False)
    assert unshuffled[0][0] == dataset.episode_keys


def test_windows_cover_every_step_and_never_cross_an_episode():
    lengths = [1, 7, 50, 400]
    seen = []
    with st.EpisodeStream(st.Dataset(Counting(lengths)), batch_size=5, window=16, workers=2) as stream:
        for batch in stream:
            assert batch.mask.shape[1] == 16
            for row, key in enumerate(batch.episode_keys):
                values = batch["observation"][row, batch.mask[row], 0]
                first = 1000 * int(key[1:]) + batch.starts[row]
                assert values.tolist() == list(range(first, first + len(values)))
                seen += values.tolist()
    assert sorted(seen) == [1000 * index + t for index, length in enumerate(lengths) for t in range(length)]
    assert len(seen) == 458


def test_augmentation_differs_by_episode_and_epoch_but_not_by_loader_count():
    sources = ("rng", "numpy", "random", "own")  # one field for each source of randomness

    class Noisy(InMemory):
        def augment(self, episode, rng):
            draws = (rng.random, np.random.rand, random.random, self.rng.random)
            for source, draw in zip(sources, draws, strict=True):
                episode[source] += draw()  # in place, on an array that the loader keeps
            return episode

    dataset = st.Dataset(Noisy([{source: np.zeros(2) for source in sources} for _ in range(4)]))
    dataset.loader.rng = np.random.default_rng(0)
    first, *others = (collect(dataset, batch_size=1, epochs=2, workers=workers) for workers in (0, 1, 3))
    assert others == [first, first]
    for source in sources:
        assert len({arrays[source][0][0] for _, _, arrays in first}) == 8, source
        assert not dataset[0][source].any(), source
        assert collect(dataset, batch_size=4, workers=0, augment=False)[0][2][source] == [[0, 0]] * 4


@pytest.mark.parametrize("workers", [0, 2])
def test_kept_batches_and_kept_slices_stay_valid(workers, platform):
    dataset = st.Dataset(Counting([1 + index % 9 for index in range(60)]))
    expected = [arrays["action"] for _, _, arrays in collect(dataset, batch_size=1, workers=0)]
    assert [
        batch["action"].tolist() for batch in list(st.EpisodeStream(dataset, 1, workers=workers))
    ] == expected
    with st.EpisodeStream(dataset, 1, workers=workers, buffer_bytes=1) as stream:
        slices = [batch["action"][0, :1] for batch in stream]
    gc.collect()
    assert [part.tolist() for part in slices] == [rows[0][:1] for rows in expected]


def test_arrays_are_aligned_writable_and_reuse_their_slots():
    episodes = [{"a": np.ones((3, 5), np.uint8), "b": np.ones(3), "c": np.ones(3, bool)}] * 200
    addresses = set()
    with st.EpisodeStream(st.Dataset(InMemory(episodes)), batch_size=1, workers=1) as stream:
        for batch in stream:
            assert all(array.ctypes.data % 64 == 0 and array.flags.writeable for array in batch.values())
            addresses.add(batch["a"].ctypes.data)
    assert len(addresses) <= 5


def test_prefetching_is_bounded_in_bytes(tmp_path):
    class Logged(InMemory):
        def load(self, key):
            (tmp_path / f"{key}-{os.getpid()}").touch()
            return super().load(key)

    def furthest():
        return max(int(path.name[1:].split("-")[0]) for path in tmp_path.iterdir())

    dataset = st.Dataset(Logged([{"x": np.zeros((1, 1000), np.uint8)}] * 30))
    with st.EpisodeStream(dataset, batch_size=1, workers=2, buffer_bytes=3500, shuffle=False) as stream:
        for _ in range(5):
            next(stream)
        wait_until(lambda: furthest() >= 5)
        time.sleep(0.5)  # long enough for the loaders to run further, if nothing stopped them
        assert furthest() == 5


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loaders_exception_comes_with_its_key_and_traceback(workers):
    class Faulty(Counting):
        def load(self, key):
            return self.the_faulty_method() if key == "e5" else super().load(key)

        def the_faulty_method(self):
            raise ZeroDivisionError("the cause")

    with pytest.raises(
        st.StreamtrainError,
        match=r"(?s)'e5'.*Traceback.*test_episode_stream.py.*the_faulty_method.*the cause",
    ):
        collect(st.Dataset(Faulty([2] * 8)), batch_size=2, workers=workers)


@pytest.mark.parametrize("window", [None, 2])
def test_skipping_gives_the_same_batches_for_any_loader_count(window):
    episodes = [{"x": np.full((3, 2), index)} for index in range(9)]
    episodes[0], episodes[4], episodes[7] = (
        {"y": np.zeros(3)},
        {"x": np.zeros((0, 2))},
        {"x": np.zeros((3, 5))},
    )
    dataset = st.Dataset(InMemory(episodes))
    with pytest.warns(UserWarning, match="skipping"):
        options = {"batch_size": 2, "epochs": 2, "window": window, "on_error": "skip"}
        assert collect(dataset, workers=0, **options) == collect(dataset, workers=3, **options)
        stream = st.EpisodeStream(dataset, workers=0, **options)
        assert sum(batch.mask.sum() for batch in stream) == 2 * 6 * 3
    assert "no field x" in stream.skipped["e0"]
    assert "empty" in stream.skipped["e4"]
    assert "float64[5] here, but int64[2]" in stream.skipped["e7"]


def test_text_and_single_values_do_not_break_a_batch():
    episodes = [{"x": np.ones(n), "task": "lift " * n, "goal": 7.0, "deep": {"y": [[1]] * n}} for n in (2, 3)]
    dataset = st.Dataset(InMemory(episodes))
    assert dataset[0]["task"].tolist() == ["lift lift "] * 2
    ((_, _, arrays),) = collect(dataset, batch_size=2, workers=0, shuffle=False)
    assert arrays == {
        "x": [[1, 1, 0], [1, 1, 1]],
        "goal": [[7, 7, 0], [7, 7, 7]],
        "deep/y": [[[1], [1], [0]], [[1], [1], [1]]],
    }


@pytest.mark.parametrize("count", [0, 1, 5])
def test_fewer_episodes_than_loaders(count):
    dataset = st.Dataset(Counting([2] * 5)).select(range(count))
    assert len(collect(dataset, batch_size=1, workers=4)) == count


def test_leaving_early_leaves_no_process_or_descriptor(platform):
    me = psutil.Process()
    gc.collect()
    before = set(me.children()), me.num_fds()
    with st.EpisodeStream(st.Dataset(Counting([5] * 100)), batch_size=1, workers=2) as stream:
        assert next(stream).mask.all()
        assert len(set(me.children()) - before[0]) >= 1
    gc.collect()
    assert (set(me.children()), me.num_fds()) == before


def test_a_loader_that_cannot_be_pickled_is_rejected_with_advice():
    loader = Counting([2])
    loader.lock = threading.Lock()
    with pytest.raises(st.StreamtrainError, match=r"cannot be sent.*lock.*workers=0"):
        st.EpisodeStream(st.Dataset(loader), workers=1)


@pytest.mark.parametrize(
    "options", [{"batch_size": 0}, {"window": 0}, {"workers": -1}, {"epochs": 1.5}, {"on_error": "ignore"}]
)
def test_bad_arguments_are_named(options):
    with pytest.raises(st.StreamtrainError, match=next(iter(options))):
        st.EpisodeStream(st.Dataset(Counting([2])), **options)


def test_a_loader_may_open_its_file_on_first_use_and_cache_things(tmp_path):
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file["a"] = [1, 2]

    @functools.cache
    def factor():
        return 10

    class Lazy(st.EpisodeLoader):
        def __init__(self):
            self.file, self.others = None, {}

        @functools.cached_property
        def again(self):
            return h5py.File(tmp_path / "all.h5")

        def list_episodes(self):
            return ["a"]

        def load(self, key):
            self.file = self.file or h5py.File(tmp_path / "all.h5")
            other = self.others.setdefault(key, h5py.File(tmp_path / "all.h5"))
            return {"x": factor() * self.file[key][()] + other[key][()] + self.again[key][()]}

    assert collect(st.Dataset(Lazy()), workers=1)[0][2] == {"x": [[12, 24]]}


def test_mixed_precisions_share_a_batch_unless_digits_would_be_lost():
    episodes = [{"x": np.ones(1, np.float32)}] * 2 + [
        {"x": np.array([0.1])},
        {"x": np.array([1_700_000_001.0])},
    ]
    dataset = st.Dataset(InMemory(episodes))
    assert collect(dataset.select([2]), workers=0)[0][2]["x"][0] == pytest.approx([0.1])
    with pytest.raises(st.StreamtrainError, match=r"'e3'.*too large for the float32"):
        collect(dataset, workers=0)
