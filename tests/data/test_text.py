import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from streamtrain.data.text import TextCoding, TextEncoder, split_words
from streamtrain.data.text_columns import EncodedColumn, TextColumn, likeliest_instruction, read_text

CODING = TextCoding(4, ("go", "left", "right"), 256)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Pick up the RED ball.", "pick up the red ball"),
        ("  pick_up\tthe\nhigh-level cup! ", "pick up the high level cup"),
        ("turn -90°, move +x", "turn - 90 ° move + x"),
        ("Öffne die Straße", "öffne die strasse"),
        ("ferme\u0301 \uff55\uff50", "fermé up"),
        ("拿起cup杯子。", "拿 起 cup 杯 子"),
        ("कप उठाओ", "कप उठाओ"),
        ("?!...", ""),
    ],
)
def test_words(text, words):
    assert split_words(text) == words.split()


@pytest.mark.parametrize(
    ("text", "tokens", "complaint"),
    [
        ("Go left!", [2, 3, 1, 1], None),
        ("", [1, 1, 1, 1], None),
        ("please go right now", [2, 4, 1, 1], "left out: 'please', 'now'"),
        ("идти налево", [1, 1, 1, 1], "no instruction: 'идти', 'налево'"),
        ("go " * 1_000_000, [2, 2, 2, 2], "too long, so at most its first 4"),
    ],
    ids=range(5),
)
def test_tokens(text, tokens, complaint):
    encoded = TextEncoder(CODING)(text)
    assert encoded.values.tolist() == tokens and encoded.values.dtype == np.int32
    assert complaint in encoded.complaint if complaint else encoded.complaint is None


def test_a_sentence_is_encoded_once_also_in_a_copy_of_the_encoder(monkeypatch):
    encoder = TextEncoder(CODING)
    encoder.keep("go left")
    assert encoder("go right") is encoder("go right")
    monkeypatch.delattr(TextEncoder, "_tokens")
    assert pickle.loads(pickle.dumps(encoder))("go left").values.tolist() == [2, 3, 1, 1]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(some.lists(some.sampled_from(["", "go left", "go right"]), min_size=1, max_size=12), some.data())
def test_any_rows_of_a_text_column_are_those_of_the_field(steps, data):
    start = data.draw(some.integers(0, len(steps) - 1))
    stop = data.draw(some.integers(start + 1, len(steps)))
    column, encoder = TextColumn.of("task", steps, len(steps)), TextEncoder(CODING)
    assert column.read(start, stop).tolist() == steps[start:stop]
    expected = [encoder(text).values for text in steps[start:stop]]
    np.testing.assert_array_equal(EncodedColumn(column, encoder).read(start, stop), expected)


@pytest.mark.parametrize(
    "value",
    [
        "gö",
        "gö".encode(),
        ["gö"],
        ["gö"] * 3,
        [["gö"]] * 3,
        np.array(["gö".encode()] * 3),
        np.array(["gö"] * 3, object),
    ],
)
def test_every_way_to_hold_a_text(value):
    assert read_text({"meta": {"task": value}}, "meta/task", 3).read().tolist() == ["gö"] * 3


@pytest.mark.parametrize(
    ("entries", "cause"),
    [({}, "no field"), ({"task": ["a", "b"]}, "shape"), ({"task": [1, 2, 3]}, "not text")],
)
def test_a_field_that_is_no_text_gives_its_cause(entries, cause):
    assert cause in str(read_text(entries, "task", 3))


def test_the_instruction_is_found_by_its_name():
    assert likeliest_instruction(["task", "observation/natural_language_instruction"]).endswith("instruction")
    assert likeliest_instruction(["notes", "Task Description"]) == "Task Description"
    assert likeliest_instruction(["file_path", "language_events", "variation_descriptions"]) is None
