"""Makes every source of randomness in `augment` as repeatable as the generator that it is given."""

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
