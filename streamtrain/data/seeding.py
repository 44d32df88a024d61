"""Makes every source of randomness in users' code repeatable, whichever process it runs in."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_legacy: Any = np.random
_MAKERS: dict[type, Callable[[int], object]] = {
    np.random.Generator: np.random.default_rng,
    np.random.RandomState: np.random.RandomState,
    random.Random: random.Random,
}


def episode_generator(key: str, seed: int, epoch: int) -> np.random.Generator:
    name = hashlib.blake2b(key.encode(errors="surrogateescape"), digest_size=8).digest()
    return np.random.default_rng([seed, epoch, *name])


@contextmanager
def generators_seeded(loader: object, rng: np.random.Generator) -> Iterator[None]:
    """Seed the global generators, which libraries draw from, and those that the loader keeps.

    Otherwise each loader process would repeat the draws of the others.
    """
    saved = _legacy.get_state(), random.getstate()
    own = {name: value for name, value in vars(loader).items() if type(value) in _MAKERS}
    seeds = rng.integers(2**32, size=2 + len(own)).tolist()
    _legacy.seed(seeds.pop())
    random.seed(seeds.pop())
    vars(loader).update({name: _MAKERS[type(value)](seeds.pop()) for name, value in own.items()})
    try:
        yield
    finally:
        vars(loader).update(own)
        _legacy.set_state(saved[0])
        random.setstate(saved[1])


class GlobalGenerators:
    """An episode's own copy of NumPy's and Python's global generators, where several share a process."""

    def __init__(self, seed: int) -> None:
        self._numpy = np.random.MT19937([seed, 2])
        self._python = random.Random(seed).getstate()

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        former = _legacy.get_bit_generator(), random.getstate()
        _legacy.set_bit_generator(self._numpy)
        random.setstate(self._python)
        try:
            yield
        finally:
            self._python = random.getstate()
            _legacy.set_bit_generator(former[0])
            random.setstate(former[1])
