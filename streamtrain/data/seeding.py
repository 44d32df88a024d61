"""Seeds the random generators that users' code draws from, so results are the same in any process."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_legacy: Any = np.random
_GENERATOR_FACTORIES: dict[type, Callable[[int], object]] = {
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
    own = {name: value for name, value in vars(loader).items() if type(value) in _GENERATOR_FACTORIES}
    seeds = rng.integers(2**32, size=2 + len(own)).tolist()
    _legacy.seed(seeds.pop())
    random.seed(seeds.pop())
    vars(loader).update({name: _GENERATOR_FACTORIES[type(value)](seeds.pop()) for name, value in own.items()})
    try:
        yield
    finally:
        vars(loader).update(own)
        _legacy.set_state(saved[0])
        random.setstate(saved[1])


class GlobalGenerators:
    """One episode's copy of NumPy's and Python's global generators, for episodes that share a process."""

    def __init__(self, seed: int) -> None:
        self._numpy = np.random.MT19937([seed, 2])
        self._python = random.Random(seed).getstate()

    @contextmanager
    def installed(self) -> Iterator[None]:
        saved = _legacy.get_bit_generator(), random.getstate()
        _legacy.set_bit_generator(self._numpy)
        random.setstate(self._python)
        try:
            yield
        finally:
            self._python = random.getstate()
            _legacy.set_bit_generator(saved[0])
            random.setstate(saved[1])
