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


class Camera(st.EpisodeLoader):
    """Episodes of 24 by 32 frames in .npy files. Each frame that any process decodes is logged."""

    cache_version = 1
    FRAMES = 5 + 7 + 9

    def __init__(self, path, seconds=0):
        self.path, self.inverted = path, False
        os.environ["DECODING_SECONDS"] = str(seconds)  # as an attribute, it would be part of the cache's key

    @classmethod
    def written(cls, path):
        path.mkdir()
        for number, length in enumerate((5, 7, 9)):
            frames = np.random.default_rng(number).integers(256, size=(length, 24, 32, 3), dtype=np.uint8)
            np.save(path / f"{number}.npy", frames)
        return cls(path)

    def decoded(self):
        """The number of frames decoded since the last call."""
        with (self.path / "log").open("a+") as file:
            count = file.tell()
            file.truncate(0)
        return count

    def list_episodes(self):
        return ["0", "1", "2"]

    def list_files(self, key):
        return [self.path / f"{key}.npy"]

    def load(self, key):
        log, frames = self.path / "log", np.load(self.path / f"{key}.npy")

        class Frames(ArrayColumn):
            is_plain = False

            def read_into(self, out, start):
                with log.open("a") as file:
                    file.write("x" * len(out))
                time.sleep(float(os.environ["DECODING_SECONDS"]))
                super().read_into(out, start)

        return LazyEpisode({"image": Frames(~frames if self.inverted else frames)})
