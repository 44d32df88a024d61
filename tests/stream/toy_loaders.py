"""Loaders for the stream tests. Each loader process imports this module, so it must not import pytest."""

import os
import signal
import time

import numpy as np

import streamtrain as st
from streamtrain.data.columns import ArrayColumn, LazyEpisode
from tests.episodes import Counting


class Decoding(st.EpisodeLoader):
    """Appends one character to `log` for each row that any process decodes."""

    def __init__(self, log):
        self.log = log
        log.touch()

    def list_episodes(self):
        return [str(number) for number in range(10)]

    def load(self, key):
        log = self.log

        class Frames(ArrayColumn):
            def read_into(self, out, start):
                with log.open("a") as file:
                    file.write("x" * len(out))
                super().read_into(out, start)

        frames = np.random.default_rng(int(key)).integers(256, size=(8, 2000), dtype=np.uint8)
        return LazyEpisode({"frames": Frames(frames), "gain": 2, "unused": ArrayColumn(np.ones(8, np.uint8))})


class Augmenting(Decoding):
    def augment(self, episode, rng):
        episode["frames"] += episode["unused"][:, None] * episode["gain"] * rng.integers(100, dtype=np.uint8)
        return episode


class Crashing(Counting):
    def load(self, key):
        if key == "e0":
            os.kill(os.getpid(), signal.SIGSEGV)
        return super().load(key)


class Slow(Counting):
    def __init__(self, lengths, seconds):
        super().__init__(lengths)
        self.seconds = seconds

    def load(self, key):
        time.sleep(self.seconds if key == "e3" else 0)
        return super().load(key)
