import os
import pickle
from collections import OrderedDict, defaultdict, deque

import numpy as np
import pytest

from streamtrain.errors import StreamtrainError
from streamtrain.formats.filetypes.pickles import read_pickle
from streamtrain.storage.files import File
from tests.formats import writers


def read(tmp_path, data):
    (tmp_path / "a.pkl").write_bytes(data)
    return read_pickle(File.at(tmp_path / "a.pkl"))


class Reduces:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_arrays_and_plain_values_survive(tmp_path, protocol):
    grid = np.arange(24.0).reshape(2, 3, 4)
    arrays = {
        "plain": grid,
        "fortran": np.asfortranarray(grid),
        "permuted": grid.transpose(1, 0, 2),
        "flags": grid > 3,
        "text": np.array(["a", "bé"]),
        "empty": np.zeros((0, 2), "i2"),
        "no axes": np.array(1.5),
        "scalar": np.float32(2),
        "objects": np.array([{"a": 1}, None]),
    }
    plain = [1, "two", (3.0, None), {4}, b"\xff", OrderedDict(a=1)]
    found = read(tmp_path, pickle.dumps((arrays, plain, grid.astype(">f4")), protocol))
    writers.assert_same(found[0], arrays)
    assert found[1] == plain
    np.testing.assert_array_equal(found[2], grid)


def test_numpy_1_spelling(tmp_path):
    assert read(tmp_path, pickle.dumps(np.arange(3), 2).replace(b"numpy._core", b"numpy.core")).sum() == 3


def test_other_globals_are_rejected_by_name_and_not_called(tmp_path):
    with pytest.raises(StreamtrainError, match=r"a\.pkl asks for \w+\.mkdir, which is not on the allow-list"):
        read(tmp_path, pickle.dumps(Reduces(os.mkdir, (str(tmp_path / "made"),))))
    assert not (tmp_path / "made").exists()


def test_allowed_names_cannot_make_objects_from_raw_bytes(tmp_path):
    rebuild, arguments, _ = np.zeros(1).__reduce__()
    objects, raw = np.dtype(object), bytes(8)
    for recipe in [
        (np.ndarray, ((1,), objects, raw)),
        (rebuild, arguments, (1, (1,), objects, False, raw)),
        (rebuild, arguments, (1, (5,), objects, False, [])),
        (np.float64(0).__reduce__()[0], (objects, raw)),
    ]:
        with pytest.raises(StreamtrainError, match="cannot be read as a pickle"):
            read(tmp_path, pickle.dumps(Reduces(*recipe)))


def test_a_pickle_cannot_alter_what_later_pickles_use(tmp_path):
    sets_attribute = b"cnumpy\ndtype\n(N(dVbuild\nNstb."
    with pytest.raises(StreamtrainError, match="cannot be read as a pickle"):
        read(tmp_path, sets_attribute)
    assert read(tmp_path, pickle.dumps(np.arange(3))).tolist() == [0, 1, 2]


def test_every_truncation_is_an_error_that_names_the_file(tmp_path):
    data = pickle.dumps([np.arange(3.0)], 3)
    for size in range(len(data)):
        with pytest.raises(StreamtrainError, match=r"a\.pkl"):
            read(tmp_path, data[:size])


def test_containers_that_recorders_use(tmp_path):
    stored = defaultdict(list, steps=deque([np.int64(1), 2], maxlen=5))
    assert read(tmp_path, pickle.dumps(stored)) == {"steps": [1, 2]}


@pytest.mark.parametrize(
    "claim",
    [
        pickle.BINBYTES8 + (2**40).to_bytes(8, "little"),
        pickle.FRAME + (2**40).to_bytes(8, "little"),
        pickle.NONE + pickle.LONG_BINPUT + (2**21).to_bytes(4, "little"),
        pickle.NONE + pickle.PUT + b"2000000\n",
    ],
)
def test_declared_sizes_that_exceed_the_file(tmp_path, claim):
    start = pickle.dumps([np.arange(3), "text", *range(3000)], 2)[:-1]
    with pytest.raises(StreamtrainError, match=r"a\.pkl is truncated or damaged.*it claims"):
        read(tmp_path, start + claim + pickle.STOP)


def test_pickle_above_the_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMTRAIN_MAX_BYTES", "2MiB")
    with pytest.raises(StreamtrainError, match=r"a\.pkl.*above the limit"):
        read(tmp_path, pickle.dumps(bytes(2**22)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_random_damage_gives_a_value_or_names_the_file(tmp_path, protocol):
    rng = np.random.default_rng(protocol)
    data = np.frombuffer(pickle.dumps([writers.plain_episode(2), "text"], protocol), np.uint8)
    for _ in range(300):
        damaged = data.copy()
        damaged[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        try:
            read(tmp_path, damaged.tobytes())
        except StreamtrainError as error:
            assert "a.pkl" in str(error)
