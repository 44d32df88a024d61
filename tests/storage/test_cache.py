"""The entries that are kept between runs: damage, changed sources, the size limit, kills and a full disk."""

import os
import signal
import subprocess
import sys
import time

import pytest

import streamtrain as st
from streamtrain.storage.cache import DatasetCache, sources_of
from streamtrain.storage.cache_home import size_limit, stored_files
from streamtrain.storage.versions import LISTING, stamp
from tests.processes import with_small_disk


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMTRAIN_CACHE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def put(cache, name, size=0, stamps=None):
    cache.write(
        name, size, lambda file: (file.write(bytes(size)), (stamps or {__file__: stamp(__file__)}, name))[1]
    )


def held(home):
    return sum(file.size for file in stored_files(home))


def test_an_entry_belongs_to_its_dataset():
    put(DatasetCache(["a", "b\udcff"]), "entry")
    assert DatasetCache(["a", "b\udcff"]).read("entry") == "entry"
    assert DatasetCache(["a"]).read("entry") is None
    assert sources_of(DatasetCache(["a", "b\udcff"]).folder) == ["a", "b\udcff"]


def test_every_cut_and_every_flipped_byte_is_a_miss():
    put(cache := DatasetCache(["a"]), "entry")
    path = cache.folder / "entry"
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert cache.read("entry") is None and not path.exists()


def test_an_entry_under_another_name_is_a_miss():
    put(cache := DatasetCache(["a"]), "one")
    (cache.folder / "one").rename(cache.folder / "other")
    assert cache.read("other") is None


def test_a_file_that_is_rewritten_with_the_same_size_and_time_is_noticed(tmp_path):
    (source := tmp_path / "source").write_text("1")
    put(cache := DatasetCache(["a"]), "entry", stamps={str(source): stamp(str(source))})
    assert cache.read("entry")
    before = source.stat()
    time.sleep(0.02)  # file times are as coarse as the kernel's tick
    source.write_text("2")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.read("entry") is None


def test_a_listing_changes_with_a_new_file_but_not_with_a_new_folder(tmp_path):
    listing = f"{tmp_path}{LISTING}"
    put(cache := DatasetCache(["a"]), "entry", stamps={listing: stamp(listing)})
    (tmp_path / "runs").mkdir()
    assert cache.read("entry")
    (tmp_path / "new.png").touch()
    assert cache.read("entry") is None


def test_the_entry_that_was_used_longest_ago_is_evicted(home, monkeypatch):
    monkeypatch.setenv("STREAMTRAIN_CACHE_LIMIT", "35KB")
    first = DatasetCache(["first"])
    for name in "abc":
        put(first, name, 10_000)
    first.read("a")
    put(second := DatasetCache(["second"]), "d", 10_000)
    assert [first.read(name) for name in "abc"] == ["a", None, "c"] and second.read("d") == "d"
    assert held(home) <= size_limit()


def test_a_dataset_above_the_limit_keeps_its_first_entries(home, monkeypatch):
    monkeypatch.setenv("STREAMTRAIN_CACHE_LIMIT", "35KB")
    cache = DatasetCache(["a"])
    for name in "abcdef":
        put(cache, name, 10_000)
    assert [cache.read(name) for name in "abcdef"] == ["a", "b", "c", None, None, None]


def test_an_entry_that_can_never_fit_evicts_nothing(monkeypatch):
    monkeypatch.setenv("STREAMTRAIN_CACHE_LIMIT", "35KB")
    put(DatasetCache(["a"]), "small", 10_000)
    put(cache := DatasetCache(["a"]), "large", 50_000)
    assert (cache.read("small"), cache.read("large")) == ("small", None)


def test_files_that_the_user_keeps_in_the_cache_home_are_neither_counted_nor_evicted(monkeypatch):
    monkeypatch.setenv("STREAMTRAIN_CACHE_LIMIT", "15KB")
    (own := DatasetCache(["a"]).folder.with_name("my robot") / "0.hdf5").parent.mkdir(parents=True)
    own.write_bytes(bytes(20_000))
    for name in "ab":
        put(cache := DatasetCache([name]), name, 10_000)
    assert own.exists() and cache.read("b") == "b"


@pytest.mark.parametrize("stamps", [{}, {"memory://demos/0.npz": ("file", 10, "")}])
def test_a_result_is_not_kept_if_a_change_could_go_unnoticed(home, stamps):
    DatasetCache(["a"]).write("entry", 0, lambda _: (stamps, 1))
    assert held(home) == 0


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("STREAMTRAIN_CACHE_LIMIT", "plenty")
    with pytest.raises(st.StreamtrainError, match=r"STREAMTRAIN_CACHE_LIMIT must be .*'plenty'"):
        DatasetCache(["a"])


def test_a_home_that_cannot_be_made_only_gives_misses(home):
    home.write_text("a file")
    put(cache := DatasetCache(["a"]), "entry")
    assert cache.read("entry") is None


def test_a_kill_while_writing_leaves_a_miss_and_a_file_that_is_removed_later(home):
    script = """if True:
        import os
        from streamtrain.storage.cache import DatasetCache
        DatasetCache(["a"]).write("entry", 5000, lambda file: os.kill(os.getpid(), 9))
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert DatasetCache(["a"]).read("entry") is None and held(home) == 5000
    for file in stored_files(home):
        os.utime(file.path, (0, 0))
    put(cache := DatasetCache(["a"]), "other")
    assert cache.read("other") == "other" and held(home) < 5000


def test_a_small_disk_is_not_filled(home):
    script = """if True:
        import shutil
        from streamtrain.storage.cache import DatasetCache
        cache = DatasetCache(["a"])
        for name in "abcdefgh":
            result = {"/absent": None}, name
            cache.write(name, 300_000, lambda file: (file.write(bytes(300_000)), result)[1])
        print("".join(filter(None, map(cache.read, "abcdefgh"))), shutil.disk_usage(cache.folder).free)
    """
    home.mkdir()
    if not (command := with_small_disk(home, "1m", [sys.executable, "-c", script])):
        pytest.skip("mounting is not permitted")
    kept, free = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert kept == "abc" and int(free) > 100_000
