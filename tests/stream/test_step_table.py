"""Windows that are gathered from the table of all steps equal those that a loader reads."""

import threading

import numpy as np
import pytest

import streamtrain as st
from streamtrain.data.reader import Reader
from streamtrain.stream.batch import staged
from streamtrain.stream.cache.steps import make_table
from streamtrain.stream.error_policy import ErrorPolicy
from streamtrain.stream.feed import Feed
from streamtrain.stream.pool import Pool
from streamtrain.stream.sampler import Sampler
from tests.episodes import Counting
from tests.stream.toy_loaders import Crashing

LENGTHS = [9, 1, 14, 5]


def feed_of(pool, loader, tabled, policy=None, stage=None, **windows):
    reader = Reader(loader, st.Dataset(Counting(LENGTHS)).spec)
    sampler = Sampler(loader.list_episodes(), 3, lengths=LENGTHS, **windows)
    table = make_table(pool, reader, sampler, LENGTHS, 1 << 20) if tabled else None
    assert bool(table) == tabled
    return Feed(pool, reader, sampler, policy or ErrorPolicy(), 1 << 20, False, table=table, stage=stage)


def values(feed, count=12):
    return [
        batch and (batch.episode_keys, batch.loss_mask.tolist(), [it.tolist() for it in batch.values()])
        for _, batch in feed.batches(0, count)
    ]


@pytest.mark.parametrize(
    "windows", [{"window": 1}, {"window": 4}, {"window": 4, "stride": 1, "lead": 2}, {"window": 99}, {}]
)
def test_the_batches_are_the_same(windows):
    with Pool(2) as pool:
        read, gathered = (values(feed_of(pool, Counting(LENGTHS), on, **windows)) for on in (False, True))
    assert gathered == read


def test_each_episode_is_loaded_once(monkeypatch):
    feed, loaded, load = feed_of(Pool(0), Counting(LENGTHS), True, window=1), [], Counting.load
    monkeypatch.setattr(Counting, "load", lambda self, key: loaded.append(key) or load(self, key))
    values(feed, 30)
    assert sorted(loaded) == ["e0", "e1", "e2", "e3"]


def test_an_episode_that_crashes_its_loader_is_skipped_and_the_rest_is_unchanged():
    with Pool(2) as pool, pytest.warns(UserWarning, match="e0.*SIGSEGV"):
        read, gathered = (
            values(feed_of(pool, Crashing(LENGTHS), on, ErrorPolicy(skip=True), window=2))
            for on in (False, True)
        )
    assert gathered == read and "e0" not in str(read)


def test_the_table_can_be_dropped_in_mid_stream():
    feed, expected = (feed_of(Pool(0), Counting(LENGTHS), on, window=2) for on in (True, False))
    for (index, batch), (_, other) in zip(feed.batches(0, 12), expected.batches(0, 12), strict=True):
        np.testing.assert_array_equal(batch["action"], other["action"])
        feed.table = feed.table if index < 3 else None


def test_long_rows_and_data_that_does_not_fit_get_no_table():
    loader = Counting(LENGTHS)
    reader, keys = Reader(loader, st.Dataset(loader).spec), loader.list_episodes()
    assert not make_table(Pool(0), reader, Sampler(keys, 3, lengths=[10**5] * 4), [10**5] * 4, 1 << 30)
    assert not make_table(Pool(0), reader, Sampler(keys, 3, lengths=LENGTHS, window=2), LENGTHS, 100)


@pytest.mark.parametrize("tabled", [False, True])
def test_the_next_batch_is_staged_in_another_thread(tabled):
    def stage(arrays):
        return threading.current_thread(), arrays["action"].copy()

    with Pool(1) as pool:
        feed, threads = feed_of(pool, Counting(LENGTHS), tabled, stage=stage, window=2), []
        for _, batch in feed.batches(0, 12):
            pool.result(pool.submit(pool.register(str), 0))  # so that the queued batches are loaded
            if staged(batch):
                threads.append(staged(batch)[0])
                np.testing.assert_array_equal(staged(batch)[1], batch["action"])
    assert len(threads) >= 10 and threading.current_thread() not in threads
