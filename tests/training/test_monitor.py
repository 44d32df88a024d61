"""The share of the CPU that loading takes, and the name of the bottleneck."""

import time

import pytest

from streamtrain.stream.pool import Pool
from streamtrain.stream.watch import RamWatch
from streamtrain.training.logs import monitor
from streamtrain.training.logs.monitor import Monitor, bottleneck


@pytest.mark.parametrize(
    ("shares", "wait", "loading_cpu", "busy", "expected"),
    [
        ({"updates": 0.95}, 0, 0.05, 1, "updates"),
        ({"updates": 0.95}, 0, 0.6, 1, "loading"),  # no wait, but the loaders take the cores
        ({"updates": 0.95}, 0, 0.9, 0.3, "updates"),  # on a GPU, with cores to spare
        ({"updates": 0.3}, 0.7, 0.05, 0.2, "loading"),  # from a slow disk
        ({"updates": 0.3, "rollouts": 0.65}, 0, 0.1, 1, "rollouts"),
    ],
)
def test_the_bottleneck(shares, wait, loading_cpu, busy, expected):
    assert bottleneck(shares, wait, loading_cpu, busy) == expected


def test_the_cpu_time_of_loader_processes_is_counted_although_nobody_waits_for_them(monkeypatch):
    def work(seconds):
        end = time.process_time() + seconds
        while time.process_time() < end:
            pass

    monkeypatch.setattr(monitor, "_LEAST_SECONDS", 0)
    with Pool(1) as pool:
        function, watching = pool.register(work), Monitor(pool, RamWatch(1 << 50), {})
        pool.result(pool.submit(function, 0))
        watching.note(0, 0)
        loading = pool.submit(function, 0.9)
        with watching.spending("updates"):
            work(0.3)
            pool.result(loading)
        row = watching.row(1, 1)
        assert row["data_wait"] == 0 and row["loading_cpu"] == pytest.approx(0.75, abs=0.1)
        assert "loading CPU" in watching.status(0.5) and "of the CPU time" in watching.conclusion()
