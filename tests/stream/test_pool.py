import contextlib
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import streamtrain as st
from streamtrain.data.columns import ArrayColumn, LazyEpisode
from streamtrain.stream import pool
from tests.episodes import Counting, collect
from tests.processes import is_gone, wait_until, with_small_disk
from tests.stream.toy_loaders import Crashing, Slow


def first_time(marker):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


@pytest.mark.parametrize("moment", ["reading", "writing"])
def test_a_loader_killed_during_a_batch_changes_no_batch(tmp_path, moment):
    parent = os.getpid()

    def die_once(key, now):
        if now == moment and key in ("e3", "e8") and os.getpid() != parent and first_time(tmp_path / key):
            os.kill(os.getpid(), signal.SIGKILL)

    class HalfWritten(ArrayColumn):
        def read_into(self, out, start):
            out[...] = -99
            die_once(self.key, "writing")
            super().read_into(out, start)

    class KilledOnce(Counting):
        def load(self, key):
            die_once(key, "reading")
            episode = super().load(key)
            column = HalfWritten(episode["action"])
            column.key = key
            return LazyEpisode(episode | {"action": column})

    dataset = st.Dataset(KilledOnce(range(1, 13)))
    assert collect(dataset, batch_size=2, epochs=2, workers=2) == collect(
        dataset, batch_size=2, epochs=2, workers=0
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["e3", "e8"]


def test_idle_loaders_that_are_killed_are_replaced():
    dataset = st.Dataset(Counting([3] * 30))
    others, keys = set(psutil.Process().children()), []
    with st.EpisodeStream(dataset, 1, workers=2, shuffle=False) as stream:
        for batch in stream:
            keys += batch.episode_keys
            if len(keys) in (3, 15):
                time.sleep(0.5)  # the queue is full by now
                loaders = set(psutil.Process().children()) - others
                assert loaders
                for loader in loaders:
                    loader.kill()
    assert keys == dataset.episode_keys


def test_an_episode_that_always_crashes_is_named_with_the_signal():
    with pytest.raises(st.StreamtrainError, match=r"'e0'.*5 times \(SIGSEGV\)"):
        collect(st.Dataset(Crashing([2] * 6)), batch_size=3, workers=2)


@pytest.mark.parametrize("window", [None, 1])
def test_an_episode_that_always_crashes_can_be_skipped(window):
    with pytest.warns(UserWarning, match="skipping episode 'e0'"):
        batches = collect(
            st.Dataset(Crashing([1] * 6)), batch_size=3, workers=1, window=window, on_error="skip"
        )
    assert sorted(key for keys, _, _ in batches for key in keys) == ["e1", "e2", "e3", "e4", "e5"]


def test_a_slow_load_is_reported_and_waited_for(monkeypatch):
    monkeypatch.setattr(pool, "_SLOW_SECONDS", 1.0)
    with pytest.warns(UserWarning, match="'e3' has been loading") as caught:
        assert len(collect(st.Dataset(Slow([2] * 5, seconds=2.5)), batch_size=1, workers=2)) == 5
    assert len(caught) == 1


def test_a_stuck_load_times_out():
    with pytest.raises(st.StreamtrainError, match="'e3': it was still loading after 1 s"):
        collect(st.Dataset(Slow([2] * 5, seconds=600)), batch_size=2, workers=1, load_timeout=1)


def test_loaders_use_one_blas_thread():
    class Threads(Counting):
        def load(self, key):
            np.ones((300, 300)) @ np.ones((300, 300))
            return {"threads": [psutil.Process().num_threads()]}

    # The main thread, and the one that watches the parent.
    assert collect(st.Dataset(Threads([1])), workers=1)[0][2] == {"threads": [[2]]}


CONSUMER = """
import subprocess, time, numpy as np, streamtrain as st
class Stuck(st.EpisodeLoader):
    def list_episodes(self): return list("abcdefghij")
    def load(self, key):
        subprocess.run(["sleep", "600" if key == "d" else "0"])
        return {"x": np.ones((10, 1000))}
stream = st.EpisodeStream(st.Dataset(Stuck()), 1, workers=2, shuffle=False)
next(stream), next(stream)
print("ready", flush=True)
time.sleep(600)
"""


def two_loaders_and_the_stuck_program(parent):
    """The descendants of CONSUMER once they are exactly these three, and None until then."""
    below = psutil.Process(parent.pid).children(recursive=True)
    with contextlib.suppress(psutil.Error):
        if len(below) == 3 and ["sleep", "600"] in [process.cmdline() for process in below]:
            return below
    return None


@pytest.mark.parametrize("portable", ["0", "1"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_parent(number, portable, tmp_path):
    environment = os.environ | {"STREAMTRAIN_PORTABLE": portable, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", CONSUMER], stdout=subprocess.PIPE, env=environment
    ) as parent:
        try:
            assert parent.stdout.readline() == b"ready\n"
            loaders = wait_until(lambda: two_loaders_and_the_stuck_program(parent))
        finally:
            parent.send_signal(number)
    wait_until(lambda: all(map(is_gone, loaders)))
    assert not list(tmp_path.iterdir())


LARGE_BATCHES = """
import numpy as np, streamtrain as st
class Large(st.EpisodeLoader):
    def list_episodes(self): return list("abcdefgh")
    def load(self, key): return {"x": np.ones((25, 1 << 20), np.uint8)}
print([int(batch["x"].sum()) >> 20 for batch in st.EpisodeStream(st.Dataset(Large()), 4, workers=2)])
"""


def test_batches_may_be_larger_than_dev_shm():
    command = with_small_disk("/dev/shm", "64m", [sys.executable, "-c", LARGE_BATCHES])
    if command is None:
        pytest.skip("mount namespaces are not permitted")
    assert subprocess.check_output(command, text=True) == "[100, 100]\n"
